"""The scores of the `tables` benchmark, which are computed alike for every model."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from bdlrun.likelihoods import recording as recorded_by_bdlrun
from bdlrun.metrics.regression import crps

Arrays = dict[str, np.ndarray]

# CRPS and the predictive mean come from this many samples of each row.
SAMPLES = 1000
# Coverage is that of the central interval of this probability.
INTERVAL = 0.9
# A difference of two CDFs that is a smaller fraction of them is mostly rounding.
LEAST_RELATIVE_MASS = 1e-9
# A target with more decimals than this was not rounded at all.
MAX_DECIMALS = 10


class Recording(NamedTuple):
    """The step to which targets were rounded, or 0, and the least and the largest possible one."""

    step: float
    low: float
    high: float


class Predictive(Protocol):
    """A distribution for each test row, in the target's units."""

    def cdf(self, values: np.ndarray) -> np.ndarray: ...

    def log_prob(self, values: np.ndarray) -> np.ndarray | None:
        """A model without a density gives None."""

    def sample(self, count: int) -> np.ndarray:
        """Independent samples, as `[rows, count]`."""


def recording(train_targets: np.ndarray) -> Recording:
    """The step is the largest of which all differences are multiples, if any targets are tied."""
    values, counts = np.unique(train_targets, return_counts=True)
    # A cap, such as 100%, holds many more rows than the value below it.
    is_capped = counts[-1] >= max(3, 0.02 * counts.sum()) and counts[-1] > 2 * counts[-2]
    step = _common_step(values) if len(values) < len(train_targets) else 0.0
    # bdlrun may put a wider interval's probability on a frequent value. So that this is no
    # advantage, every model is then scored on that wider step.
    if (wider := recorded_by_bdlrun.Recording.of(train_targets).step) > 1.01 * step:
        step = wider
    return Recording(
        step, 0.0 if values[0] >= 0 else -math.inf, values[-1] if is_capped else math.inf
    )


def _common_step(values: np.ndarray) -> float:
    # A table that has passed through float32 has 26.100000381 for 26.1.
    dtype = np.float32 if np.allclose(values.astype(np.float32), values, 1e-14, 0) else np.float64
    for decimals in range(MAX_DECIMALS + 1):
        scaled = values * 10**decimals
        if np.allclose(scaled.round(), scaled, 4 * np.finfo(dtype).eps, 0):
            return np.gcd.reduce(np.diff(scaled.round().astype(np.int64))) / 10**decimals
    return 0.0


def class_scores(probs: np.ndarray, labels: np.ndarray) -> Arrays:
    """Each row's scores."""
    with np.errstate(divide="ignore"):
        nll = -np.log(probs[np.arange(len(labels)), labels])
    return {"nll": nll, "accuracy": probs.argmax(1) == labels}


def value_scores(
    predictive: Predictive, targets: np.ndarray, recorded: Recording, origin: float
) -> Arrays:
    """Each row's scores, for the predictive as it would be recorded: rounded, and within bounds.

    Args:
        predictive: The model's prediction.
        targets: The test targets.
        recorded: How the targets were recorded.
        origin: Any training target, which places the grid of steps.
    """
    step, low, high = recorded
    below, above = predictive.cdf(targets - step / 2), predictive.cdf(targets + step / 2)
    # A target on a bound stands for all that lies beyond it.
    below = np.where(np.abs(targets - low) < step / 2, 0.0, below)
    above = np.where(np.abs(targets - high) < step / 2, 1.0, above)
    mass = above - below
    is_resolved = mass > LEAST_RELATIVE_MASS * above
    mass = np.where(is_resolved, mass, 1.0)

    # A tied target has a stretch of the CDF, and counts by the part of it inside the interval.
    inside = np.diff(np.clip([below, above], 0.5 - INTERVAL / 2, 0.5 + INTERVAL / 2), axis=0)[0]
    scores = {"coverage": np.where(is_resolved, inside / mass, abs(above - 0.5) <= INTERVAL / 2)}

    if (log_density := predictive.log_prob(targets)) is not None:
        scores["nll"] = -np.where(is_resolved, np.log(mass / (step or 1)), log_density)

    samples = predictive.sample(SAMPLES)
    # A step that the targets do not keep to says nothing about where samples should lie.
    if step and np.allclose((places := (targets - origin) / step), places.round(), 0, 0.01):
        samples = origin + step * np.round((samples - origin) / step)
    samples = samples.clip(low, high)
    scores["squared_error"] = np.square(samples.mean(1) - targets)
    rows = zip(samples[:, None], targets[:, None], strict=True)
    return scores | {"crps": np.array([crps(*row) for row in rows])}
