"""The weights' prior, followed by that of a noise which all rows share."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun.bayes.priors.base import Prior


@dataclass(frozen=True)
class WithNoise(Prior):
    weights: Prior
    noise: Prior

    @classmethod
    def of(cls, weights: Prior, noise: Prior) -> "WithNoise":
        return cls(weights.variance, torch.cat([weights.mean, noise.mean]), weights, noise)

    def _parts(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.tensor_split([len(self.weights.mean)], -1)

    def log_prob(self, theta: Tensor) -> Tensor:
        weights, noise = self._parts(theta)
        return torch.cat([self.weights.log_prob(weights), self.noise.log_prob(noise)], -1)

    def sample(self, rng: np.random.Generator) -> Tensor:
        return torch.cat([self.weights.sample(rng), self.noise.sample(rng)])

    def add_gradient(
        self, total: Tensor, theta: Tensor, weight: float, anchors: Tensor | None
    ) -> None:
        centres = (None, None) if anchors is None else self._parts(anchors)
        parts = (self.weights, self.noise), self._parts(total), self._parts(theta), centres
        for prior, own_total, own_theta, centre in zip(*parts, strict=True):
            prior.add_gradient(own_total, own_theta, weight, centre)

    @property
    def relative_std(self) -> Tensor:
        return (
            torch.cat([self.weights.variances(), self.noise.variances()]) / self.variance
        ).sqrt()

    @property
    def is_gaussian(self) -> bool:
        return self.weights.is_gaussian

    @property
    def is_bounded(self) -> bool:
        return self.weights.is_bounded

    def of_some(self, count: int) -> Any:
        if count < len(self.mean):
            return self.weights.of_some(count)
        weights = self.weights.of_some(count - len(self.noise.mean))
        return WithNoise.of(weights, self.noise.of_some(len(self.noise.mean)))
