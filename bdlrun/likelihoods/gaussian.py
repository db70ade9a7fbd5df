"""A quantity with Gaussian noise."""

from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor, distributions

from bdlrun.core.kernel_layout import LOG_ROOT_TWO_PI
from bdlrun.likelihoods.noise import MeanAndNoise


@final  # a subclass would inherit a kernel form that is not its own
@dataclass(kw_only=True)
class Gaussian(MeanAndNoise):
    """A quantity with Gaussian noise around the first output."""

    kind = "gaussian"

    def from_parameters(self, parameters: Tensor) -> distributions.Normal:
        return distributions.Normal(parameters[0], parameters[1], validate_args=False)

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        mean, std = self.mean_and_std(outputs)
        return -0.5 * ((targets - mean) / std).square() - std.log() - LOG_ROOT_TWO_PI

    def target_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray | None:
        is_known = self.outputs == 1
        return (
            np.float32(self.noise_std) * rng.standard_normal(rows, np.float32) if is_known else None
        )

    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, std = parameters
        return mean + std * rng.standard_normal(mean.shape, np.float32)

    def cdf(self, parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        mean, std = torch.as_tensor(parameters)  # torch's is ten times as fast as SciPy's
        return torch.special.ndtr((torch.tensor(values) - mean).div_(std)).numpy()

    def _around_quantile(
        self, parameters: np.ndarray, level: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """It lies between its components' own quantiles. The margin is for rounding."""
        means, stds = parameters
        own, margin = means + ndtri(level) * stds, 1e-3 * stds.min(1)
        return own.min(1) - margin, own.max(1) + margin
