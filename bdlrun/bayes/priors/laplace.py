"""Laplace weights, with the density exp(-sqrt(2) |z|) / sqrt(2) at variance 1."""

import math
from typing import final

import numpy as np
from torch import Tensor

from bdlrun.bayes.priors.base import Family
from bdlrun.kernels.layout import KernelForm

_RATE = math.sqrt(2)


@final
class LaplacePrior(Family):
    def standard_log_prob(self, values: Tensor) -> Tensor:
        return -_RATE * values.abs() - math.log(_RATE)

    def standard_sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return rng.laplace(0, 1 / _RATE, size)

    def standard_slope(self, values: Tensor) -> Tensor:
        return -_RATE * values.sign()

    @property
    def kernel_form(self) -> KernelForm:
        return KernelForm("laplace")
