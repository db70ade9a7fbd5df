"""One trajectory of Hamiltonian Monte Carlo, for a batch of chains."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from bdlrun.methods.base import Tensor, torch
from bdlrun.support.devices import precise

if TYPE_CHECKING:
    from bdlrun.bayes.gradients import PosteriorGradients


@dataclass
class Point:
    """Positions of all chains, with the log-posterior and its gradient there."""

    theta: Tensor
    log_density: Tensor
    gradient: Tensor

    def where(self, chosen: Tensor, other: "Point") -> "Point":
        return Point(
            self.theta.where(chosen[:, None], other.theta),
            self.log_density.where(chosen, other.log_density),
            self.gradient.where(chosen[:, None], other.gradient),
        )


def follow(
    gradients: "PosteriorGradients",
    start: Point,
    noise: Tensor,
    step_size: Tensor,
    inverse_mass: Tensor,
    steps: int,
    beta: float = 1.0,
) -> tuple[Point, Tensor]:
    """The end of so many leapfrog steps, and its energy error. `beta` is the likelihood's power."""
    first, position_step = noise / inverse_mass.sqrt(), step_size * inverse_mass
    momentum = first.addcmul(step_size, start.gradient, value=0.5)
    theta = start.theta.addcmul(position_step, momentum)
    gradients.leapfrog(theta, momentum, step_size, position_step, steps - 1, beta)
    end = Point(theta, *gradients(theta, beta=beta))
    momentum.addcmul_(step_size, end.gradient, value=0.5)
    return end, _energy(end, momentum, inverse_mass) - _energy(start, first, inverse_mass)


def _energy(point: Point, momentum: Tensor, inverse_mass: Tensor) -> Tensor:
    return (precise(momentum).square() * inverse_mass).sum(1) / 2 - point.log_density


def acceptance_probability(energy_error: Tensor) -> Tensor:
    """The Metropolis rule. A trajectory that overflowed is rejected."""
    return torch.where(energy_error.isfinite(), (-energy_error).clamp(max=0).exp(), 0)
