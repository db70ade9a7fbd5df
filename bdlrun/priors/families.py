"""The built-in priors."""

import math
from dataclasses import dataclass, replace
from typing import final

import numpy as np
from torch import Tensor

from bdlrun.checks import has_a_variance, setting
from bdlrun.core.kernel_layout import LOG_ROOT_TWO_PI, KernelForm, student_t_constant
from bdlrun.priors.base import Prior

# A Laplace distribution has the variance 1 at this rate.
_LAPLACE_RATE = math.sqrt(2)


@final
@dataclass(kw_only=True)
class Gaussian(Prior):
    """Gaussian weights."""

    kind = "gaussian"

    def standard_log_prob(self, z: Tensor) -> Tensor:
        return -z.square() / 2 - LOG_ROOT_TWO_PI

    def standard_sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal(size, np.float32)

    def standard_slope(self, z: Tensor) -> Tensor:
        return -z

    def tempered(self, temperature: float) -> Prior:
        return replace(self, variance=self.variance * temperature)

    @property
    def kernel_form(self) -> KernelForm:
        return KernelForm("gaussian")


@final
@dataclass(kw_only=True)
class Laplace(Prior):
    """Laplace weights, with the density exp(-sqrt(2) |z|) / sqrt(2) at variance 1.

    Args:
        variance: Of each weight. It is twice the square of the usual scale.
    """

    kind = "laplace"

    def standard_log_prob(self, z: Tensor) -> Tensor:
        return -_LAPLACE_RATE * z.abs() - math.log(_LAPLACE_RATE)

    def standard_sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return rng.laplace(0, 1 / _LAPLACE_RATE, size)

    def standard_slope(self, z: Tensor) -> Tensor:
        return -_LAPLACE_RATE * z.sign()

    def tempered(self, temperature: float) -> Prior:
        return replace(self, variance=self.variance * temperature**2)

    @property
    def kernel_form(self) -> KernelForm:
        return KernelForm("laplace")


@final
@dataclass(kw_only=True)
class StudentT(Prior):
    """Student's t weights, with a density in proportion to (1 + z^2 / (df - 2))^-((df + 1) / 2).

    Args:
        variance: The true variance of each weight, which is above the square of the usual scale.
        df: The degrees of freedom, above 2.
    """

    kind = "student_t"
    df: float = setting(4.0, has_a_variance)

    def standard_log_prob(self, z: Tensor) -> Tensor:
        df = self.df
        return student_t_constant(df) - (df + 1) / 2 * (z.square() / (df - 2)).log1p()

    def standard_sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_t(self.df, size) * math.sqrt(1 - 2 / self.df)

    def standard_slope(self, z: Tensor) -> Tensor:
        return -(self.df + 1) * z / (self.df - 2 + z.square())

    def tempered(self, temperature: float) -> Prior:
        """A power of a Student's t is another Student's t, which may have no variance."""
        df = (self.df + 1) / temperature - 1
        if df <= 2:
            return super().tempered(temperature)
        return replace(self, df=df, variance=self.variance * (self.df - 2) / (df - 2))

    @property
    def kernel_form(self) -> KernelForm:
        return KernelForm("student_t", df=self.df)
