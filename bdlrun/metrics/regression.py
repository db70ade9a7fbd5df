"""Scores of predictive samples, `[rows, samples]`."""

from typing import Any

import numpy as np

from bdlrun.checks import proper_share, require
from bdlrun.core.large_arrays import by_rows
from bdlrun.metrics.shapes import arrays


def rmse(predictions: Any, targets: Any) -> float:
    """The root mean square error of one prediction for each row."""
    predictions, targets = arrays("rows, rows", predictions=predictions, targets=targets)
    return float(np.sqrt(np.mean(np.square(predictions - targets.astype(float)))))


def crps(samples: Any, targets: Any) -> float:
    """E|X - y| - E|X - X'| / 2, the second over distinct pairs so that it is unbiased."""
    samples, targets = arrays("rows samples, rows", samples=samples, targets=targets)
    count = samples.shape[1]
    weights = (2 * np.arange(count) - count + 1) / (count * max(count - 1, 1))

    def of(rows: slice) -> np.ndarray:
        some = samples[rows]
        return np.abs(some - targets[rows, None]).mean(1) - np.sort(some, axis=1) @ weights

    return float(by_rows(len(samples), of).mean())


def ranks(samples: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The share of each row's samples that lie below its target, and that do not lie above it."""

    def of(rows: slice) -> np.ndarray:
        some, own = samples[rows], targets[rows, None]
        return np.c_[(some < own).mean(1), (some <= own).mean(1)]

    return by_rows(len(samples), of)


def random_ranks(samples: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Uniform if calibrated: a target that ties with samples takes a random place among them."""
    return np.random.default_rng(0).uniform(*ranks(samples, targets).T)


def coverage(samples: Any, targets: Any, interval: float = 0.9) -> float:
    """The share of targets inside their samples' central interval of this probability."""
    proper_share("interval", interval)
    samples, targets = arrays("rows samples, rows", samples=samples, targets=targets)
    return coverage_by_cdf(np.clip(0.5, *ranks(samples, targets).T), interval)


def coverage_by_cdf(cdf_at_targets: np.ndarray, interval: float) -> float:
    return float(np.mean(np.abs(cdf_at_targets - 0.5) <= interval / 2))


def wasserstein(a: Any, b: Any, order: int = 1) -> float:
    """The distance W1 or W2 between two sets of samples of each row, averaged over the rows."""
    require(order in (1, 2), "order", order, "1 or 2")
    return w1_and_w2(*arrays("rows samples, rows others", a=a, b=b))[order - 1]


def w1_and_w2(samples: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """The sample counts may differ."""
    ours, theirs = samples.shape[1], reference.shape[1]
    # Both quantile functions are constant between these points, in units of 1 / (ours * theirs).
    edges = np.union1d(np.arange(ours + 1) * theirs, np.arange(theirs + 1) * ours)
    widths, lows = np.diff(edges) / (ours * theirs), edges[:-1]
    gaps = np.sort(samples, axis=1)[:, lows // theirs] - np.sort(reference, axis=1)[:, lows // ours]
    return float(np.mean(np.abs(gaps) @ widths)), float(np.mean(np.sqrt(np.square(gaps) @ widths)))
