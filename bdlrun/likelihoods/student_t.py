"""A quantity with Student's t noise. Its scale is sqrt(1 - 2 / df) times its deviation."""

import math
from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from scipy.special import stdtr
from torch import Tensor, distributions

from bdlrun.checks import has_a_variance, setting
from bdlrun.kernels.layout import student_t_constant
from bdlrun.likelihoods.noise import MeanAndNoise


@final  # a subclass would inherit a kernel form that is not its own
@dataclass(kw_only=True)
class StudentT(MeanAndNoise):
    """A quantity with Student's t noise around the first output, for data with outliers.

    Args:
        df: The degrees of freedom, above 2.
    """

    kind = "student_t"
    df: float = setting(4.0, has_a_variance)

    @property
    def _scale(self) -> float:
        return math.sqrt(1 - 2 / self.df)

    def from_parameters(self, parameters: Tensor) -> distributions.StudentT:
        mean, std = parameters
        df = torch.full_like(mean, self.df)
        return distributions.StudentT(df, mean, self._scale * std, validate_args=False)

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        (mean, std), df = self.mean_and_std(outputs), self.df
        spread = (((targets - mean) / std).square() / (df - 2)).log1p()
        return student_t_constant(df) - std.log() - (df + 1) / 2 * spread

    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, std = parameters
        return mean + self._scale * std * rng.standard_t(self.df, mean.shape).astype(np.float32)

    def cdf(self, parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        return stdtr(self.df, (values - parameters[0]) / (self._scale * parameters[1]))
