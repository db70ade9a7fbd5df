"""Every parameter is N(0, variance)."""

import math
from typing import final

import numpy as np
import torch
from torch import Tensor

from bdlrun.bayes.priors.base import Prior
from bdlrun.kernels.layout import KernelForm
from bdlrun.support.devices import precise


@final  # a subclass would inherit closed forms that are not its own
class GaussianPrior(Prior):
    def log_prob(self, theta: Tensor) -> Tensor:
        return -(theta.square() / self.variance + math.log(2 * math.pi * self.variance)) / 2

    def sample(self, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(rng.standard_normal(len(self.mean), np.float32)) * self.std

    @property
    def kernel_form(self) -> KernelForm:
        return KernelForm("centred_gaussian", 1 / self.variance)

    def log_density(self, theta: Tensor) -> Tensor:
        # Checkpoints hold such values, so the constant has to stay out.
        return precise(theta).square().sum(-1) / (-2 * self.variance)

    def log_ratio(self, proposed: Tensor, current: Tensor) -> Tensor:
        return (current - proposed) * (current + proposed) / (2 * self.variance)

    def add_gradient(
        self, total: Tensor, theta: Tensor, weight: float, anchors: Tensor | None
    ) -> None:
        total.sub_(theta, alpha=weight / self.variance)
        if anchors is not None:
            total.add_(anchors, alpha=weight / self.variance)
