"""How a network's outputs, `[..., rows, outputs]`, give a distribution over the target."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
# Softplus underflows to 0, where a density has no value.
MIN_NOISE_STD = 1e-6


@dataclass(frozen=True)
class Categorical:
    """The outputs are logits."""

    classes: int

    @property
    def outputs(self) -> int:
        return self.classes

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        chosen = targets.expand(outputs.shape[:-1]).unsqueeze(-1)
        return outputs.log_softmax(-1).gather(-1, chosen).squeeze(-1)


@dataclass(frozen=True)
class Gaussian:
    """The first output is the mean. Without a fixed noise, softplus of the second is its std."""

    noise_std: float | None

    @property
    def outputs(self) -> int:
        return 2 if self.noise_std is None else 1

    def mean_and_std(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean = outputs[..., 0]
        if self.noise_std is None:
            return mean, functional.softplus(outputs[..., 1]) + MIN_NOISE_STD
        return mean, torch.full_like(mean, self.noise_std)

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        mean, std = self.mean_and_std(outputs)
        return -0.5 * ((targets - mean) / std).square() - std.log() - LOG_ROOT_TWO_PI


Likelihood = Categorical | Gaussian
