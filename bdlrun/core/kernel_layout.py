"""What the kernels can compute, and how a network is described to them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

RELU, TANH, SIGMOID, SWISH, LEAKY_RELU, ELU, SOFTPLUS, GELU = range(8)
CATEGORICAL, FIXED_NOISE, LEARNED_NOISE, BERNOULLI, POISSON, SHARED_NOISE = range(6)
CENTRED_GAUSSIAN, GAUSSIAN, LAPLACE, STUDENT_T = range(4)

# By the name of their `KernelForm`. Any other likelihood is left to autograd.
LIKELIHOODS = {
    "categorical": CATEGORICAL,
    "fixed_noise": FIXED_NOISE,
    "learned_noise": LEARNED_NOISE,
    "shared_noise": SHARED_NOISE,
    "bernoulli": BERNOULLI,
    "poisson": POISSON,
}
PRIORS = {
    "centred_gaussian": CENTRED_GAUSSIAN,
    "gaussian": GAUSSIAN,
    "laplace": LAPLACE,
    "student_t": STUDENT_T,
}
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def student_t_constant(df: float) -> float:
    """The log-density at 0 of the Student's t with variance 1."""
    return math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(math.pi * (df - 2)) / 2


class KernelForm(NamedTuple):
    """How a prior or a likelihood names its formula to a kernel, with the numbers in it."""

    name: str
    value: float = 1.0
    # Of a Student's t. A noise with 0 is Gaussian.
    df: float = 0.0
    targets: int = 1


class Mlp(NamedTuple):
    """Layer `l` maps `widths[l]` values to `widths[l + 1]`.

    Its weights, a unit after another, and then its biases start at `theta[first_parameter[l]]`.
    The logarithms of a shared noise's deviations, one for each target, are the last of theta.
    Where all units are stacked in one array, its own start at `first_unit[l]`.
    """

    widths: np.ndarray
    first_parameter: np.ndarray
    first_unit: np.ndarray
    activation: int
    likelihood: int
    # Of a fixed noise, or the least that a learned one may be.
    noise_std: float
    df: float = 0.0
    # The noise's log-density at 0, for a deviation of 1.
    log_constant: float = -LOG_ROOT_TWO_PI
    # The outputs are the first of each target, and then the second of each.
    targets: int = 1


@dataclass(frozen=True)
class Convolution:
    """With stride 1, and followed by an activation and a 2 x 2 average pool."""

    input_shape: tuple[int, ...]
    padding: tuple[int, ...]
    weight_shape: tuple[int, ...]
    pooled_shape: tuple[int, ...]
    activation: int
    weights: slice
    biases: slice


@dataclass(frozen=True)
class ConvolutionalNet:
    convolutions: list[Convolution]
    head: Mlp
    head_parameters: slice
