"""What every prior has: its widths, its centre, and the shape of one weight's distribution.

A family, such as those in `families.py`, gives only that shape, at mean 0 and variance 1.
`density.py` shifts and scales it for each parameter of a network.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from bdlrun import checks
from bdlrun.checks import Checked, auto_or_positive, one_of, positive, setting
from bdlrun.core.kernel_layout import KernelForm

# A variance is a number or `auto`. By the time that a prior computes, it is a number.
if TYPE_CHECKING:
    Variance = Any
else:
    Variance = float | str


@dataclass(kw_only=True)
class Prior(Checked, ABC):
    """The weights are independent. Each is its mean, plus its deviation times a standard draw.

    Args:
        variance: The true variance of a weight, in every family. `auto` learns one for each input
            and each layer from the training rows, and then fixes them.
        scaling: `fan_in` divides the variance of a layer's weights by the number of inputs of each
            unit. `none` leaves it.
        layers: A variance for each named layer or parameter, which is neither scaled nor learned.
            A list is broadcast to the parameter's shape.
        mean: `zero`, or `weights` to centre the prior on the module's own weights.
    """

    prefix = "prior."
    kind: str = field(default="custom", init=False, repr=False)
    variance: Variance = setting(1.0, auto_or_positive)
    scaling: str = setting("none", one_of, ("none", "fan_in"))
    layers: dict[str, Any] = field(default_factory=dict)
    mean: str = setting("zero", one_of, ("zero", "weights"))
    # What the distribution itself adds to each weight's mean.
    centre = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.require(isinstance(self.layers, dict), "prior.layers", self.layers, "a mapping")
        self.layers = _plain(self.layers)
        for name, variances in checks.flatten(self.layers):
            key = f"prior.layers.{name}"
            for variance in np.array(variances, object).flat:
                checks.require(checks.is_number(variance), key, variance, "a variance")
                positive(key, variance)

    @abstractmethod
    def standard_log_prob(self, z: Tensor) -> Tensor:
        """The log-density at mean 0 and variance 1."""

    @abstractmethod
    def standard_sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Draws at mean 0 and variance 1."""

    def standard_slope(self, z: Tensor) -> Tensor:
        """The derivative of `standard_log_prob`."""
        return torch.func.grad(lambda at: self.standard_log_prob(at).sum())(z)

    def loaded(self) -> Self:
        """This prior, ready to compute, with any code that it names imported."""
        return self

    def tempered(self, temperature: float) -> "Prior":
        """This density to the power 1 / temperature."""
        return Powered(self, 1 / temperature)

    @property
    def is_bounded(self) -> bool:
        """Whether some values of a weight have the density 0."""
        return False

    @property
    def kernel_form(self) -> KernelForm | None:
        """Names the formula to the kernels that take whole steps. With None, they are not used.

        A class that has one is `final`, since a subclass with another formula would inherit it.
        """
        return None


def _plain(value: Any) -> Any:
    """Arrays, tensors and NumPy's scalars become lists and numbers, which a file can hold."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


class Powered(Prior):
    """A prior's density to a power, up to a constant. Its draws serve only as starting points."""

    def __init__(self, plain: Prior, power: float) -> None:
        self._plain, self._power = plain, power
        self.variance, self.centre = plain.variance, plain.centre

    def standard_log_prob(self, z: Tensor) -> Tensor:
        return self._power * self._plain.standard_log_prob(z)

    def standard_slope(self, z: Tensor) -> Tensor:
        return self._power * self._plain.standard_slope(z)

    def standard_sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return self._plain.standard_sample(size, rng)

    @property
    def is_bounded(self) -> bool:
        return self._plain.is_bounded
