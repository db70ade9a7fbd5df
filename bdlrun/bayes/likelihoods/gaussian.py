"""The first output is the mean. Without a fixed noise, softplus of the second is its deviation."""

from typing import final

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor, distributions
from torch.nn import functional

from bdlrun.bayes.likelihoods.base import ValueLikelihood
from bdlrun.kernels.layout import LOG_ROOT_TWO_PI, KernelForm

# Softplus underflows to 0, where a density has no value.
MIN_NOISE_STD = 1e-6
_PROBABILITY_TOLERANCE = 1e-10


@final  # a subclass would inherit a kernel form that is not its own
class Gaussian(ValueLikelihood):
    def __init__(self, noise_std: float | None) -> None:
        self.noise_std = noise_std
        if noise_std is None:
            self.outputs, self.kernel_form = 2, KernelForm("learned_noise", MIN_NOISE_STD)
        else:
            self.outputs, self.kernel_form = 1, KernelForm("fixed_noise", noise_std)

    def mean_and_std(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean = outputs[..., 0]
        if self.noise_std is None:
            return mean, functional.softplus(outputs[..., 1]) + MIN_NOISE_STD
        return mean, torch.full_like(mean, self.noise_std)

    def distribution(self, outputs: Tensor) -> distributions.Normal:
        return distributions.Normal(*self.mean_and_std(outputs), validate_args=False)

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        mean, std = self.mean_and_std(outputs)
        return -0.5 * ((targets - mean) / std).square() - std.log() - LOG_ROOT_TWO_PI

    def target_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray | None:
        std = self.noise_std
        return None if std is None else np.float32(std) * rng.standard_normal(rows, np.float32)

    def parameters(self, outputs: Tensor) -> Tensor:
        return torch.stack(self.mean_and_std(outputs))

    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, std = parameters
        return mean + std * rng.standard_normal(mean.shape, np.float32)

    def mixture_quantile(self, parameters: np.ndarray, level: float) -> np.ndarray:
        from scipy.optimize.elementwise import find_root

        def excess(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return ndtr((points[:, None] - means[rows]) / stds[rows]).mean(1) - level

        means, stds = parameters
        # It lies between its components' own quantiles. The margin is for rounding.
        own, margin = means + ndtri(level) * stds, 1e-3 * stds.min(1)
        bracket, rows = (own.min(1) - margin, own.max(1) + margin), np.arange(len(means))
        tolerances = {"fatol": _PROBABILITY_TOLERANCE}
        return find_root(excess, bracket, args=(rows,), tolerances=tolerances).x
