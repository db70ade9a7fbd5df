"""What the likelihoods share whose first output is a mean, around which there is noise."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bdlrun.bayes.likelihoods.base import ValueLikelihood
from bdlrun.kernels.layout import KernelForm

# Softplus underflows to 0, where a density has no value.
MIN_NOISE_STD = 1e-6


class MeanAndNoise(ValueLikelihood):
    """The deviation is given, or is softplus of the second output, or for a shared one its exp."""

    is_unbounded = True

    def __init__(self, noise_std: Any, df: float = 0.0) -> None:
        self.noise_std, self.df = noise_std, df
        self.outputs = 2 if noise_std in (None, "shared") else 1
        if noise_std == "shared":
            self.shared_noises = 1
        elif noise_std is None:
            self.kernel_form = KernelForm("learned_noise", MIN_NOISE_STD, df)
        else:
            self.kernel_form = KernelForm("fixed_noise", noise_std, df)

    def mean_and_std(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean = outputs[..., 0]
        if self.outputs == 1:
            return mean, torch.full_like(mean, self.noise_std)
        positive = torch.exp if self.shared_noises else functional.softplus
        return mean, positive(outputs[..., 1]) + MIN_NOISE_STD

    def parameters(self, outputs: Tensor) -> Tensor:
        return torch.stack(self.mean_and_std(outputs))
