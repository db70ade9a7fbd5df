"""Student's t weights, with a density in proportion to (1 + z^2 / (df - 2))^-((df + 1) / 2)."""

import math
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from torch import Tensor

from bdlrun.bayes.priors.base import Family
from bdlrun.kernels.layout import KernelForm, student_t_constant


@final
@dataclass(frozen=True)
class StudentTPrior(Family):
    df: float = 4.0

    @classmethod
    def of(cls, settings: Any, mean: Tensor, given: Any = None) -> Family:
        return cls(settings.variance, mean, df=settings.df)

    def standard_log_prob(self, values: Tensor) -> Tensor:
        df = self.df
        return student_t_constant(df) - (df + 1) / 2 * (values.square() / (df - 2)).log1p()

    def standard_sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_t(self.df, size) * math.sqrt(1 - 2 / self.df)

    def standard_slope(self, values: Tensor) -> Tensor:
        return -(self.df + 1) * values / (self.df - 2 + values.square())

    @property
    def kernel_form(self) -> KernelForm:
        return KernelForm("student_t", df=self.df)
