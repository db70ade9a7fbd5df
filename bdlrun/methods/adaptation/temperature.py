"""A sampler's temperatures (Wenzel et al. 2020), which show a step that is too long.

Under the posterior to the power 1 / T, each coordinate has E[-(theta - c) d log p / d theta] = T.
That is the configurational one. The kinetic one is the mean square of the momentum, over its mass.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from bdlrun.core.remarks import Remark

# A run warns of a temperature that is off by more than this fraction
_TOLERANCE = 0.2
# plus this many standard errors of its mean.
_STANDARD_ERRORS = 3
# With fewer readings than this, that standard error is itself too uncertain.
_FEWEST_READINGS = 10


def configurational_temperature(theta: Tensor, gradient: Tensor, origin: Tensor) -> Tensor:
    """One reading for each chain. Any fixed `origin` serves, but a far one adds noise."""
    return ((origin - theta) * gradient).mean(1)


@dataclass
class Readings:
    """Running sums over the readings of one temperature."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, values: Iterable[float]) -> None:
        for value in values:
            self.count += 1
            self.total += value
            self.squares += value * value

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else float("nan")

    def warnings(self, name: str, aim: float, key: str) -> list[Remark]:
        """A warning if the mean is far from the `aim`. `key` is the setting that sets the step."""
        if self.count < _FEWEST_READINGS or not aim:
            return []
        error = (max(0.0, self.squares / self.count - self.mean**2) / self.count) ** 0.5
        if abs(self.mean - aim) < _TOLERANCE * aim + _STANDARD_ERRORS * error:
            return []
        cause = (
            f"the step is too long. Lower {key}"
            if self.mean > aim
            else "the chains have not spread out yet. Raise method.budget"
        )
        text = f"The {name} temperature is {self.mean:.2f}, where {aim:g} was aimed at: {cause}."
        return [Remark("off_temperature", text)]
