"""What a prior must say, and what follows from that."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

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
    def relative_std(self) -> Tensor | float:
        """Each coordinate's deviation over `std`."""
        return 1.0

    @property
    def is_gaussian(self) -> bool:
        return False

    @property
    def is_bounded(self) -> bool:
        return False

    def variances(self) -> Tensor:
        """By coordinate."""
        return self.variance * self.relative_std**2 * torch.ones_like(self.mean)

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


@dataclass(frozen=True)
class Family(Prior):
    """What `prior=` names. A coordinate is its mean, plus its deviation times a standard draw."""

    # Each coordinate's deviation over `std`. None is 1 for all.
    spread: Tensor | None = None

    @classmethod
    def of(cls, settings: Any, mean: Tensor, given: Any = None) -> "Family":
        return cls(settings.variance, mean)

    @abstractmethod
    def standard_log_prob(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def standard_sample(self, size: int, rng: np.random.Generator) -> np.ndarray: ...

    def standard_slope(self, values: Tensor) -> Tensor:
        return torch.func.grad(lambda at: self.standard_log_prob(at).sum())(values)

    @property
    def relative_std(self) -> Tensor | float:
        return 1.0 if self.spread is None else self.spread

    @cached_property
    def _stds(self) -> Tensor:
        return self.std * self.relative_std * torch.ones_like(self.mean)

    def __post_init__(self) -> None:
        _ = self._stds  # now, and not inside a step that is being recorded

    def log_prob(self, theta: Tensor) -> Tensor:
        return self.standard_log_prob((theta - self.mean) / self._stds) - self._stds.log()

    def sample(self, rng: np.random.Generator) -> Tensor:
        draws = torch.from_numpy(self.standard_sample(len(self.mean), rng)).float()
        return self.mean.cpu() + self._stds.cpu() * draws

    def add_gradient(
        self, total: Tensor, theta: Tensor, weight: float, anchors: Tensor | None
    ) -> None:
        values = (theta - (self.mean if anchors is None else anchors)) / self._stds
        total.addcdiv_(self.standard_slope(values), self._stds, value=weight)

    def of_some(self, count: int) -> Self:
        chosen = np.linspace(0, len(self.mean) - 1, count).astype(int)
        spread = None if self.spread is None else self.spread.cpu()[chosen]
        return replace(self, mean=self.mean.cpu()[chosen], spread=spread)
