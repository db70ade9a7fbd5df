"""The prior: every parameter is independently N(0, variance)."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from bdlrun.devices import precise

Values = TypeVar("Values", Tensor, np.ndarray)


@dataclass(frozen=True)
class GaussianPrior:
    variance: float

    @property
    def std(self) -> float:
        return math.sqrt(self.variance)

    def log_density(self, theta: Tensor) -> Tensor:
        """Summed over the last dimension, up to a constant."""
        return precise(theta).square().sum(-1) / (-2 * self.variance)

    def log_ratio(self, proposed: Values, current: Values) -> Values:
        """log p(proposed) - log p(current) for each coordinate, free of cancellation."""
        return (current - proposed) * (current + proposed) / (2 * self.variance)

    def sample(self, size: int, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(rng.standard_normal(size, np.float32)) * self.std
