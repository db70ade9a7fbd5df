"""One iteration of Hamiltonian Monte Carlo (Neal 2011), by which HMC and SMC both move.

It draws a momentum p ~ N(0, M), follows the energy

    H(theta, p) = -log p(theta | D) + p' M^-1 p / 2

by L leapfrog steps of the size epsilon, and accepts their end by the Metropolis rule.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bdlrun.backends.gradients import Point, PosteriorGradients
from bdlrun.backends.scan import Scan
from bdlrun.core.devices import precise
from bdlrun.methods.adaptation.curvature import along, from_axes
from bdlrun.methods.adaptation.trajectory_length import steps_to_probe


class PhasePoint(NamedTuple):
    theta: Tensor
    p: Tensor


class Integrator(NamedTuple):
    """What stays the same along a trajectory."""

    epsilon: Tensor
    # The diagonal of the inverse mass matrix.
    M_inv: Tensor
    # The power of the likelihood.
    beta: Tensor
    # Each chain's basis, along which p and M are given. None means the coordinate axes.
    axes: Tensor | None = None


def leapfrog(
    gradients: PosteriorGradients, state: PhasePoint, _: None, integrator: Integrator
) -> tuple[PhasePoint, None]:
    """A step within a trajectory, where two half steps of the momentum join into a whole one.

    `Transition` takes the first and the last half step. The gradient g is Neal's -dU/dq.
    """
    (theta, p), (epsilon, M_inv, beta, axes) = state, integrator
    g = gradients.with_likelihood(theta, beta=beta)[1]
    p = p + epsilon * along(axes, g)
    theta = theta + from_axes(axes, epsilon * M_inv * p)
    return PhasePoint(theta, p), None


def hamiltonian(point: Point, p: Tensor, M_inv: Tensor) -> Tensor:
    return -point.log_density + (M_inv * precise(p).square()).sum(1) / 2


def acceptance_probability(delta_H: Tensor) -> Tensor:
    """min(1, exp(-delta H)). A trajectory that overflowed is rejected."""
    return torch.where(delta_H.isfinite(), (-delta_H).clamp(max=0).exp(), 0)


class Transition:
    """One iteration of a batch of chains."""

    def __init__(self, gradients: PosteriorGradients) -> None:
        self._gradients = gradients
        self.leapfrog_steps = Scan(gradients, leapfrog, kernel="leapfrog")

    def __call__(
        self,
        start: Point,
        z: Tensor,
        u: Tensor,
        epsilon: Tensor,
        M_inv: Tensor,
        L: int,
        beta: float = 1.0,
        axes: Tensor | None = None,
        probe: Callable[[Tensor], None] | None = None,
    ) -> tuple[Point, Tensor, Tensor]:
        """For z ~ N(0, I) and a uniform u: the next point, its acceptance probability and delta H.

        The end's momentum is dropped, so it is not negated. `probe` is called with the start, and
        with the position after the trajectory's first part.
        """
        integrator = Integrator(epsilon, M_inv, epsilon.new_full((), beta), axes)
        p_start = z / M_inv.sqrt()
        p = p_start + epsilon / 2 * along(axes, start.gradient)
        state, taken = PhasePoint(start.theta + from_axes(axes, epsilon * M_inv * p), p), 1
        if probe:
            probe(start.theta)
            taken = steps_to_probe(L)
            state, _ = self.leapfrog_steps(state, None, integrator, steps=taken - 1)
            probe(state.theta)
        (theta, p), _ = self.leapfrog_steps(state, None, integrator, steps=L - taken)
        end = Point(theta, *self._gradients(theta, beta=beta))
        p = p + epsilon / 2 * along(axes, end.gradient)

        delta_H = hamiltonian(end, p, M_inv) - hamiltonian(start, p_start, M_inv)
        probability = acceptance_probability(delta_H)
        return end.where(u < probability, start), probability, delta_H
