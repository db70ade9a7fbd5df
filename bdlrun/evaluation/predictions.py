"""A predictive distribution for each row. What a source cannot tell is None."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import entr


class _Parts:
    uncertainty: Any
    data_uncertainty: np.ndarray | None

    @property
    def model_uncertainty(self) -> np.ndarray | None:
        """What comes from the draws' disagreement: for classes, the mutual information."""
        if self.data_uncertainty is None:
            return None
        return np.maximum(self.uncertainty - self.data_uncertainty, 0)


@dataclass(frozen=True)
class ClassPredictions(_Parts):
    probs: np.ndarray
    # The mean, over draws, of each draw's own entropy.
    data_uncertainty: np.ndarray | None = None
    samples_suffice = True

    @property
    def values(self) -> np.ndarray:
        return self.probs

    @property
    def uncertainty(self) -> np.ndarray:
        """The predictive entropy, in nats."""
        return entr(self.probs).sum(1)


@dataclass(frozen=True)
class ValuePredictions(_Parts):
    """In standardised units. Uncertainties are variances."""

    mean: np.ndarray
    uncertainty: np.ndarray
    samples: np.ndarray
    data_uncertainty: np.ndarray | None = None
    # The log-density and the distribution function at each row's target.
    log_density: np.ndarray | None = None
    cdf: np.ndarray | None = None
    # False for a short stretch of a long run, of which thinning kept too few draws to sample from.
    samples_suffice: bool = True

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> "ValuePredictions":
        return cls(samples.mean(1), samples.var(1), samples)

    @property
    def values(self) -> np.ndarray:
        return self.samples


Predictions = ClassPredictions | ValuePredictions
