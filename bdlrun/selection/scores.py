"""A model's scores on held-out rows, and how sure the gap between two models is.

A gap has two sources of error. One is the choice of the held-out rows. The other is the luck of a
short run, which shows in how far its two chains' scores lie apart. With many rows and little
noise, the second is by far the larger.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

# A simpler model wins if it is behind the best by less than the error from the held-out rows,
# up to this many nats a row.
_MOST_NATS_FOR_THE_ROWS = 0.03
# A simpler model also wins if it is behind by less than the error from the runs, up to this many.
_MOST_NATS_FOR_THE_RUNS = 0.15
# A gap under this many nats a row is not worth another fold, or a more complex model.
_NEGLIGIBLE = 0.005
# A gap is clear once it exceeds this many standard errors.
_ERRORS_TO_BE_CLEAR = 2.0
# A few rows with huge losses make the error as large as the gap. One of this size is still clear.
_ALWAYS_CLEAR = 1.0
# Two chains show luck only if they are this many standard errors apart. On few rows, some of a
# race's many candidates have a smaller gap by chance, which would excuse a model that is worse.
_ERRORS_TO_SHOW_LUCK = 3.0


class Gap(NamedTuple):
    """How many nats a row one model is behind another, with the two parts of its standard error."""

    nats: float
    error_of_rows: float
    error_of_runs: float = 0.0

    @property
    def error(self) -> float:
        return math.hypot(self.error_of_rows, self.error_of_runs)

    @property
    def is_clear(self) -> bool:
        return self.nats > min(_ERRORS_TO_BE_CLEAR * self.error + _NEGLIGIBLE, _ALWAYS_CLEAR)

    @property
    def is_level(self) -> bool:
        """Whether the gap is too small to be a reason for a more complex model."""
        for_the_rows = min(self.error_of_rows, _MOST_NATS_FOR_THE_ROWS)
        for_the_runs = min(self.error_of_runs, _MOST_NATS_FOR_THE_RUNS)
        return self.nats <= max(_NEGLIGIBLE, for_the_rows, for_the_runs)


@dataclass
class Scores:
    """The log-density of each row that a model has been scored on. Each list is by fold."""

    log_densities: list[np.ndarray] = field(default_factory=list)
    # How much higher those are under the model's first chain than under its second.
    _chain_gaps: list[np.ndarray] = field(default_factory=list)
    _weights: list[np.ndarray] = field(default_factory=list)
    _units: list[np.ndarray] = field(default_factory=list)

    @property
    def folds(self) -> int:
        return len(self.log_densities)

    def add_fold(
        self, by_draw: Tensor, weights: np.ndarray, units: np.ndarray, has_two_chains: bool
    ) -> None:
        """Records the next fold.

        Args:
            by_draw: The log-densities, `[draws, rows]`.
            weights: How much each row counts.
            units: A number for each row, which it shares with the rows that err together with it.
            has_two_chains: Whether two chains take turns in the draws.
        """
        self.log_densities.append(_under_the_mixture(by_draw))
        self._chain_gaps.append(
            _under_the_mixture(by_draw[0::2]) - _under_the_mixture(by_draw[1::2])
            if has_two_chains
            else np.zeros(len(weights))
        )
        self._weights.append(weights)
        self._units.append(units)

    @property
    def loss(self) -> tuple[float, float]:
        """The mean negative log-density, and the standard error that the rows give it."""
        return self._mean_and_error([-values for values in self.log_densities])

    def behind(self, other: "Scores") -> Gap:
        """How far this model is behind the other, on the folds that both have."""
        if other is self:
            return Gap(0.0, 0.0)
        pairs = zip(self.log_densities, other.log_densities, strict=False)
        gaps = [theirs - ours for ours, theirs in pairs]
        of_runs = math.hypot(self._error_of_runs(len(gaps)), other._error_of_runs(len(gaps)))
        return Gap(*self._mean_and_error(gaps), of_runs)

    def _error_of_runs(self, folds: int) -> float:
        """Half of the gap between the chains, less the part that the rows' error already has."""
        gap, of_rows = self._mean_and_error(self._chain_gaps[:folds])
        is_luck = abs(gap) > _ERRORS_TO_SHOW_LUCK * of_rows
        return math.sqrt(gap**2 - of_rows**2) / 2 if is_luck else 0.0

    def _mean_and_error(self, by_fold: list[np.ndarray]) -> tuple[float, float]:
        values, weights, units = (
            np.concatenate(arrays[: len(by_fold)])
            for arrays in (by_fold, self._weights, self._units)
        )
        weights = weights / weights.sum()
        mean = float(weights @ values)
        by_unit = np.bincount(units, weights * (values - mean))
        return mean, float(np.linalg.norm(by_unit))


def _under_the_mixture(by_draw: Tensor) -> np.ndarray:
    """Each row's log-density under the even mixture of the draws."""
    log_densities = by_draw.nan_to_num(-math.inf).logsumexp(0) - math.log(len(by_draw))
    return log_densities.clamp(min=-1e30).numpy()
