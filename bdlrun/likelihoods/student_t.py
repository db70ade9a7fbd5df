"""A quantity with Student's t noise. Its scale is sqrt(1 - 2 / df) times its deviation."""

import math
from dataclasses import dataclass
from functools import cache
from typing import final

import numpy as np
import torch
from scipy.special import stdtr
from torch import Tensor, distributions

from bdlrun.checks import has_a_variance, setting
from bdlrun.core.kernel_layout import student_t_constant
from bdlrun.likelihoods.noise import MeanAndNoise

_TABLE_STEPS = 4096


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
        t = (values - parameters[0]) / (self._scale * parameters[1])
        if t.dtype != np.float32:
            return stdtr(self.df, t)
        # A table is as exact as float32, and far faster.
        table = _cdf_table(self.df)
        place = torch.from_numpy(t).atan_().div_(math.pi).add_(0.5).mul_(_TABLE_STEPS)
        step = place.long().clamp_(0, _TABLE_STEPS - 1)
        return table[step].lerp_(table[step + 1], place.sub_(step)).numpy()


@cache
def _cdf_table(df: float) -> Tensor:
    """At even steps of the arctangent."""
    angles = np.linspace(-math.pi / 2, math.pi / 2, _TABLE_STEPS + 1)
    return torch.from_numpy(stdtr(df, np.tan(angles))).float()
