"""What a prior must say, and what follows from that."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bdlrun.kernels.layout import KernelForm
from bdlrun.support.devices import precise


@dataclass(frozen=True)
class Prior(ABC):
    """The coordinates are independent. Only `log_prob` and `sample` have to be written."""

    variance: float
    mean: Tensor

    @abstractmethod
    def log_prob(self, theta: Tensor) -> Tensor:
        """By coordinate, so that Gibbs can sum a block."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> Tensor:
        """One float32 vector, on the CPU."""

    @property
    def std(self) -> float:
        return math.sqrt(self.variance)

    @property
    def kernel_form(self) -> KernelForm | None:
        """None keeps away every kernel that would compute the prior itself."""
        return None

    def log_density(self, theta: Tensor) -> Tensor:
        """Summed over the last dimension, up to a constant."""
        return self.log_prob(precise(theta)).sum(-1)

    def log_ratio(self, proposed: Tensor, current: Tensor) -> Tensor:
        """log p(proposed) - log p(current), by coordinate."""
        return self.log_prob(proposed) - self.log_prob(current)

    def add_gradient(
        self, total: Tensor, theta: Tensor, weight: float, anchors: Tensor | None
    ) -> None:
        """Add `weight` times the log-density's gradient. `anchors` take the place of the mean."""
        centred = theta if anchors is None else theta - anchors + self.mean
        total.add_(torch.func.grad(lambda at: self.log_prob(at).sum())(centred), alpha=weight)

    def of_some(self, count: int) -> Self:
        """The prior of `count` evenly spread coordinates, on the CPU."""
        chosen = np.linspace(0, len(self.mean) - 1, count).astype(int)
        return replace(self, mean=self.mean.cpu()[chosen])
