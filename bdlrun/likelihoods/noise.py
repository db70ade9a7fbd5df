"""What the likelihoods share whose first output is a mean, around which there is noise."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from bdlrun.core.kernel_layout import KernelForm
from bdlrun.likelihoods.base import ValueLikelihood

# Softplus underflows to 0, where a density has no value.
MIN_NOISE_STD = 1e-6


class MeanAndNoise(ValueLikelihood):
    """A shared noise follows the module's outputs, as the logarithm of its deviation.

    Args:
        noise_std: The noise's true deviation, for the targets as the network sees them. With None,
            the network has a second output, whose softplus is each row's deviation. `shared`
            infers one deviation for all rows. `auto` is whichever of the two your module has the
            outputs for, and for a built-in network the one that the training rows favour.
    """

    is_unbounded = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.outputs = 2 if self.noise_std in (None, "shared", "auto") else 1
        self.shared_noises = int(self.noise_std == "shared")

    def with_noise(self, noise_std: Any) -> Self:
        return replace(self, noise_std=noise_std)

    @property
    def has_noise(self) -> bool:
        return True

    @property
    def kernel_form(self) -> KernelForm | None:
        df = getattr(self, "df", 0.0)
        if self.outputs == 1:
            return KernelForm("fixed_noise", self.noise_std, df)
        name = "shared_noise" if self.shared_noises else "learned_noise"
        return KernelForm(name, MIN_NOISE_STD, df)

    def mean_and_std(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean = outputs[..., 0]
        if self.outputs == 1:
            return mean, torch.full_like(mean, self.noise_std)
        positive = torch.exp if self.shared_noises else functional.softplus
        return mean, positive(outputs[..., 1]) + MIN_NOISE_STD

    def parameters(self, outputs: Tensor) -> Tensor:
        return torch.stack(self.mean_and_std(outputs))
