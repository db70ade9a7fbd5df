"""The built-in priors, for the kernels that take whole steps."""

import math
from typing import NamedTuple

import numpy as np

from bdlrun.backends.kernels.simd.jit import kernel
from bdlrun.core.kernel_layout import CENTRED_GAUSSIAN, LAPLACE, STUDENT_T


class KernelPrior(NamedTuple):
    family: int
    # Only the centred Gaussian uses this. The others use each coordinate's mean and deviation.
    precision: np.float32
    df: np.float32
    mean: np.ndarray
    inverse_std: np.ndarray


@kernel
def set_gradient(prior: KernelPrior, theta: np.ndarray, gradient: np.ndarray) -> None:
    if prior.family == CENTRED_GAUSSIAN:
        for i in range(len(theta)):
            gradient[i] = -prior.precision * theta[i]
        return
    for i in range(len(theta)):
        slope = value = (theta[i] - prior.mean[i]) * prior.inverse_std[i]
        if prior.family == LAPLACE:
            slope = np.float32(math.sqrt(2)) * np.sign(value)
        elif prior.family == STUDENT_T:
            slope = (prior.df + 1) * value / (prior.df - 2 + value * value)
        gradient[i] = -slope * prior.inverse_std[i]


@kernel
def log_density(prior: KernelPrior, theta: np.ndarray) -> float:
    """The log-density of all of theta, up to a constant."""
    total = np.float64(0)
    for i in range(len(theta)):
        value = np.float64((theta[i] - prior.mean[i]) * prior.inverse_std[i])
        if prior.family == LAPLACE:
            total -= math.sqrt(2) * abs(value)
        elif prior.family == STUDENT_T:
            total -= np.float64(prior.df + 1) / 2 * math.log1p(value * value / (prior.df - 2))
        else:
            total -= value * value / 2
    return total
