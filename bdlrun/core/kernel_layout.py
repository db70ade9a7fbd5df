"""What the kernels can compute, and how a network is described to them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# The kernels branch on plain integers, which both numba and Triton can compile.
RELU, TANH, SIGMOID, SWISH, LEAKY_RELU, ELU, SOFTPLUS, GELU = range(8)  # activations
CATEGORICAL, FIXED_NOISE, LEARNED_NOISE, BERNOULLI, POISSON = range(5)  # likelihoods
SHARED_NOISE, NEGATIVE_BINOMIAL = range(5, 7)  # likelihoods whose noise all rows share
CENTRED_GAUSSIAN, GAUSSIAN, LAPLACE, STUDENT_T = range(4)  # priors

# These map the name of a `KernelForm` to its code. Any other formula is left to autograd.
LIKELIHOODS = {
    "categorical": CATEGORICAL,
    "fixed_noise": FIXED_NOISE,
    "learned_noise": LEARNED_NOISE,
    "shared_noise": SHARED_NOISE,
    "bernoulli": BERNOULLI,
    "poisson": POISSON,
    "negative_binomial": NEGATIVE_BINOMIAL,
}
PRIORS = {
    "centred_gaussian": CENTRED_GAUSSIAN,
    "gaussian": GAUSSIAN,
    "laplace": LAPLACE,
    "student_t": STUDENT_T,
}
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
# A negative binomial's log-deviation is kept within this of 0, where the formulas keep their
# digits. At the lower end, the counts are Poisson for any purpose.
COUNTS_LOG_STD_LIMIT = 7.0
# Over an interval whose half-width is under this many deviations, and in a tail under this many
# times 1 / t, a short series gives a normal density's mean. A difference would lose its digits.
NARROW_INTERVAL = 0.05
# The normal tail beyond x >= 0, over the density at x, is within 1e-7 of a polynomial in
# 3 / (3 + x). These are its coefficients, from the 11th power down to the first.
MILLS_RATIO = (
    *(0.0219425916, -0.160371346, 0.433726284, -0.511994943, 0.204739657, -0.0583830421),
    *(0.14033034, 0.220247712, 0.296412479, 0.33333094, 0.333333336),
)


def student_t_constant(df: float) -> float:
    """The log-density at 0 of the Student's t with variance 1."""
    return math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(math.pi * (df - 2)) / 2


class KernelForm(NamedTuple):
    """How a prior or a likelihood names its formula to a kernel, with the numbers in it."""

    name: str
    # A fixed noise's deviation, the floor of an inferred one, or a centred Gaussian's precision.
    value: float = 1.0
    # The degrees of freedom of a Student's t. With 0, a noise is Gaussian.
    df: float = 0.0
    # How many independent targets a row has.
    targets: int = 1
    # The number of Gaussians of a mixture, whose targets are intervals. It is 0 for all others.
    components: int = 0
    # With several, the lowest and the highest mean of the later ones, and the widest deviation.
    confines: tuple[float, float, float] = (0.0, 0.0, 0.0)
    # Whether a row's one target is followed by its known noise, or by its log-rate's offset.
    has_fact: bool = False


class Mlp(NamedTuple):
    """An MLP with its likelihood. Layer `l` maps `widths[l]` values to `widths[l + 1]`.

    The layer's parameters start at `theta[first_parameter[l]]`: the weights of one unit after
    another, and then the biases. Where the units of all layers are stacked in one array, its units
    start at `first_unit[l]`. A shared noise adds one log-deviation for each target to theta's end.
    """

    widths: np.ndarray
    first_parameter: np.ndarray
    first_unit: np.ndarray
    activation: int
    likelihood: int
    # The deviation of a fixed noise, or the floor of one that is predicted or shared.
    noise_std: float
    # The degrees of freedom of a Student's t noise, or 0 for a Gaussian one.
    df: float = 0.0
    # The noise's log-density at 0, for a deviation of 1.
    log_constant: float = -LOG_ROOT_TWO_PI
    # With several targets, the outputs are the first of each target, and then the second of each.
    targets: int = 1
    components: int = 0
    confines: tuple[float, float, float] = (0.0, 0.0, 0.0)
    has_fact: bool = False

    @property
    def shared_noises(self) -> int:
        """How many log-deviations stand at theta's end."""
        return self.targets if self.likelihood in (SHARED_NOISE, NEGATIVE_BINOMIAL) else 0

    @property
    def columns(self) -> int:
        """How many numbers describe a row's targets. A mixture's are two ends and an offset."""
        return self.targets * (3 if self.components else 1) + self.has_fact


@dataclass(frozen=True)
class Convolution:
    """A convolution of stride 1, which an activation and a 2 x 2 pool follow."""

    input_shape: tuple[int, ...]
    padding: tuple[int, ...]
    weight_shape: tuple[int, ...]
    pooled_shape: tuple[int, ...]
    activation: int
    # Whether the pool takes the largest of its four pixels, and not their mean.
    takes_largest: bool
    weights: slice
    biases: slice


@dataclass(frozen=True)
class ConvolutionalNet:
    """A LeNet-like network: convolutions, and then an MLP as its head."""

    convolutions: list[Convolution]
    head: Mlp
    head_parameters: slice
