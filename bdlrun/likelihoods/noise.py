"""Regression in which the first output is a mean, with Gaussian or Student's t noise around it."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self, final

import numpy as np
import torch
from scipy.special import ndtri, stdtr
from torch import Tensor, distributions
from torch.nn import functional

from bdlrun.checks import has_a_variance, positive, setting
from bdlrun.core.devices import precise
from bdlrun.core.kernel_layout import LOG_ROOT_TWO_PI, KernelForm, student_t_constant
from bdlrun.likelihoods.base import ValueLikelihood

# This is added to an inferred deviation, since softplus underflows to 0, where there is no density.
MIN_NOISE_STD = 1e-6
# With this many steps, interpolating a table of Student's t's CDF is as exact as float32.
_TABLE_STEPS = 4096
# Beyond this many deviations, a short series gives the normal's tail to a part in a million.
_FAR_TAIL = 40.0


def log_normal_cdf(t: Tensor) -> Tensor:
    """Torch's gradient of this is a difference of squares, which loses its digits in the far tail.

    So it is taken in float64, and beyond `_FAR_TAIL` by the leading terms of its series.
    """
    exact = precise(t)
    near, far = exact.clamp(min=-_FAR_TAIL), exact.clamp(max=-_FAR_TAIL)
    by_series = -far.square() / 2 - (-far).log() - LOG_ROOT_TWO_PI - far**-2 + 2.5 * far**-4
    return torch.special.log_ndtr(near).where(exact > -_FAR_TAIL, by_series).to(t.dtype)


@dataclass(kw_only=True)
class MeanAndNoise(ValueLikelihood):
    """The parameters of a row's distribution are its mean and its standard deviation.

    A shared noise comes after the module's outputs, as the logarithm of its deviation. A row's
    known deviation may come after all of them, and its variance is then added to the noise's.

    Args:
        noise_std: The noise's true deviation, for the targets as the network sees them. With None,
            the network has a second output, whose softplus is each row's deviation. `shared`
            infers one deviation for all rows. `auto` is whichever of the two your module has the
            outputs for, and for a built-in network the one that the training rows favour.
        min_std: This is added to each inferred deviation. With None, that is 1e-6. Where rows have
            copies or weights above 1, the race raises it to the noise of the distinct rows.
    """

    min_std: float | None = setting(None, positive)

    is_unbounded = True
    has_noise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.outputs = 2 if self.noise_std in (None, "shared", "auto") else 1
        self.shared_noises = int(self.noise_std == "shared")

    def with_noise(self, noise_std: Any) -> Self:
        return replace(self, noise_std=noise_std)

    @property
    def floor(self) -> float:
        return self.min_std or MIN_NOISE_STD

    def mean_and_std(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean = outputs[..., 0]
        if self.outputs == 1:
            return mean, self.with_known_noise(torch.full_like(mean, self.noise_std), outputs)
        link = torch.exp if self.shared_noises else functional.softplus
        return mean, self.with_known_noise(link(outputs[..., 1]) + self.floor, outputs)

    def with_known_noise(self, std: Tensor, outputs: Tensor) -> Tensor:
        is_known = outputs.shape[-1] > max(2, self.outputs)
        return std.hypot(outputs[..., -1]) if is_known else std

    def parameters(self, outputs: Tensor) -> Tensor:
        return torch.stack(self.mean_and_std(outputs))

    def _kernel_form(self, df: float) -> KernelForm:
        if self.outputs == 1:
            return KernelForm("fixed_noise", self.noise_std, df)
        name = "shared_noise" if self.shared_noises else "learned_noise"
        return KernelForm(name, self.floor, df)


@final
@dataclass(kw_only=True)
class Gaussian(MeanAndNoise):
    """Gaussian noise around the first output."""

    kind = "gaussian"

    @property
    def kernel_form(self) -> KernelForm:
        return self._kernel_form(df=0.0)

    def from_parameters(self, parameters: Tensor) -> distributions.Normal:
        return distributions.Normal(parameters[0], parameters[1], validate_args=False)

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        mean, std = self.mean_and_std(outputs)
        return -0.5 * ((targets - mean) / std).square() - std.log() - LOG_ROOT_TWO_PI

    def log_survival(self, outputs: Tensor, targets: Tensor) -> Tensor:
        mean, std = self.mean_and_std(outputs)
        return log_normal_cdf((mean - targets) / std)

    def target_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray | None:
        if self.outputs != 1:  # the deviation is inferred, so it is not known beforehand
            return None
        return np.float32(self.noise_std) * rng.standard_normal(rows, np.float32)

    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, std = parameters
        return mean + std * rng.standard_normal(mean.shape, np.float32)

    def cdf(self, parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        mean, std = torch.as_tensor(parameters)  # torch's ndtr is ten times as fast as SciPy's
        return torch.special.ndtr((torch.tensor(values) - mean).div_(std)).numpy()

    def _bracket_quantile(
        self, parameters: np.ndarray, level: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A mixture's quantile lies between those of its components. The margin covers rounding."""
        means, stds = parameters
        quantiles = means + ndtri(level) * stds
        margin = 1e-3 * stds.min(1)
        return quantiles.min(1) - margin, quantiles.max(1) + margin


@final
@dataclass(kw_only=True)
class StudentT(MeanAndNoise):
    """Student's t noise around the first output, for data with outliers.

    Args:
        df: The degrees of freedom, above 2.
    """

    kind = "student_t"
    df: float = setting(4.0, has_a_variance)

    @property
    def kernel_form(self) -> KernelForm:
        return self._kernel_form(self.df)

    @property
    def _scale_per_std(self) -> float:
        return math.sqrt(1 - 2 / self.df)

    def from_parameters(self, parameters: Tensor) -> distributions.StudentT:
        mean, std = parameters
        df = torch.full_like(mean, self.df)
        return distributions.StudentT(df, mean, self._scale_per_std * std, validate_args=False)

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        mean, std = self.mean_and_std(outputs)
        spread = (((targets - mean) / std).square() / (self.df - 2)).log1p()
        return student_t_constant(self.df) - std.log() - (self.df + 1) / 2 * spread

    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, std = parameters
        t = rng.standard_t(self.df, mean.shape).astype(np.float32)
        return mean + self._scale_per_std * std * t

    def cdf(self, parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        mean, std = parameters
        t = (values - mean) / (self._scale_per_std * std)
        if t.dtype != np.float32:
            return stdtr(self.df, t)
        table = _cdf_table(self.df)  # far faster than SciPy
        place = torch.from_numpy(t).atan_().div_(math.pi).add_(0.5).mul_(_TABLE_STEPS)
        step = place.long().clamp_(0, _TABLE_STEPS - 1)
        return table[step].lerp_(table[step + 1], place.sub_(step)).numpy()


@cache
def _cdf_table(df: float) -> Tensor:
    """The CDF of Student's t at even steps of its argument's arctangent."""
    angles = np.linspace(-math.pi / 2, math.pi / 2, _TABLE_STEPS + 1)
    return torch.from_numpy(stdtr(df, np.tan(angles))).float()
