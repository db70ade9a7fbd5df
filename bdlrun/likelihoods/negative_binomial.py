"""Regression on counts that vary more than a Poisson's do."""

from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from scipy.special import betainc
from torch import Tensor, distributions

from bdlrun.checks import positive, setting
from bdlrun.core.devices import precise
from bdlrun.core.kernel_layout import COUNTS_LOG_STD_LIMIT, KernelForm
from bdlrun.likelihoods.base import ValueLikelihood
from bdlrun.likelihoods.poisson import Poisson

# NumPy refuses to sample at a rate much above this.
_HIGHEST_RATE = 1e18


@final
@dataclass(kw_only=True)
class NegativeBinomial(ValueLikelihood):
    """A Poisson count whose rate is multiplied by a Gamma noise with the mean 1.

    The output is the logarithm of the rate. All rows share the noise's deviation s, which is
    inferred, so a count with the mean m has the variance m + (s m)^2.

    Args:
        usual_rate: As for `Poisson`.
    """

    kind = "negative_binomial"
    usual_rate: float | None = setting(None, positive)
    outputs = 2
    shared_noises = 1
    is_discrete = True
    step = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._poisson = Poisson(usual_rate=self.usual_rate)

    @property
    def offset(self) -> float:
        return self._poisson.offset

    @property
    def kernel_form(self) -> KernelForm | None:
        return None if self.offset else KernelForm("negative_binomial")

    def allows(self, targets: Tensor) -> Tensor:
        return self._poisson.allows(targets)

    def parameters(self, outputs: Tensor) -> Tensor:
        """The mean, and the Gamma's shape."""
        mean = self._poisson.parameters(outputs)[0].clamp(min=torch.finfo(outputs.dtype).tiny)
        log_std = outputs[..., 1].clamp(-COUNTS_LOG_STD_LIMIT, COUNTS_LOG_STD_LIMIT)
        return torch.stack([mean, (-2 * log_std).exp()])

    def from_parameters(self, parameters: Tensor) -> distributions.NegativeBinomial:
        mean, shape = parameters
        return distributions.NegativeBinomial(
            shape, logits=mean.log() - shape.log(), validate_args=False
        )

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """With little noise it is a small difference of large terms, so it is taken in float64."""
        return self.distribution(precise(outputs)).log_prob(precise(targets)).to(outputs.dtype)

    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, shape = parameters.astype(float)
        return rng.poisson(rng.gamma(shape, mean / shape).clip(max=_HIGHEST_RATE)).astype("f4")

    def cdf(self, parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        mean, shape = parameters.astype(float)
        counts = np.floor(np.maximum(values, 0))
        return np.where(values < 0, 0.0, betainc(shape, counts + 1, shape / (shape + mean)))
