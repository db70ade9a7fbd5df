"""Gaussian weights."""

from functools import cached_property
from typing import final

import numpy as np
import torch
from torch import Tensor

from bdlrun.bayes.priors.base import Family
from bdlrun.kernels.layout import LOG_ROOT_TWO_PI, KernelForm
from bdlrun.support.devices import precise


@final  # a subclass would inherit closed forms that are not its own
class GaussianPrior(Family):
    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self._is_plain  # now, since a step may not read a value back

    @cached_property
    def _is_plain(self) -> bool:
        """With one variance and no mean, fewer operations do."""
        return self.spread is None and (self.mean.is_meta or not self.mean.any())

    @property
    def is_gaussian(self) -> bool:
        return True

    def standard_log_prob(self, values: Tensor) -> Tensor:
        return -values.square() / 2 - LOG_ROOT_TWO_PI

    def standard_sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal(size, np.float32)

    def standard_slope(self, values: Tensor) -> Tensor:
        return -values

    def sample(self, rng: np.random.Generator) -> Tensor:
        if not self._is_plain:
            return super().sample(rng)
        return torch.from_numpy(self.standard_sample(len(self.mean), rng)) * self.std

    @property
    def kernel_form(self) -> KernelForm:
        return (
            KernelForm("centred_gaussian", 1 / self.variance)
            if self._is_plain
            else KernelForm("gaussian")
        )

    def log_density(self, theta: Tensor) -> Tensor:
        if not self._is_plain:
            return super().log_density(theta)
        # Checkpoints hold such values, so the constant has to stay out.
        return precise(theta).square().sum(-1) / (-2 * self.variance)

    def log_ratio(self, proposed: Tensor, current: Tensor) -> Tensor:
        if not self._is_plain:
            return super().log_ratio(proposed, current)
        return (current - proposed) * (current + proposed) / (2 * self.variance)

    def add_gradient(
        self, total: Tensor, theta: Tensor, weight: float, anchors: Tensor | None
    ) -> None:
        if not self._is_plain:
            return super().add_gradient(total, theta, weight, anchors)
        total.sub_(theta, alpha=weight / self.variance)
        if anchors is not None:
            total.add_(anchors, alpha=weight / self.variance)
