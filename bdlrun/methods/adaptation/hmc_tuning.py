"""Tuning HMC's step size and diagonal mass matrix, for each chain on its own."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from bdlrun.backends.gradients import Point
from bdlrun.core.devices import precise
from bdlrun.methods.adaptation.curvature import along
from bdlrun.methods.adaptation.trajectory_length import TrajectoryLength

# Once each coordinate has a scale, tuning starts from a step of this many standard deviations.
_STEP_IN_DEVIATIONS = 0.1
# The mass matrix is estimated in windows between these fractions of the warm-up.
_WINDOW_BOUNDS = (0.15, 0.24, 0.42, 0.78)
# A window of fewer iterations gives no usable variances, and is left out.
_SHORTEST_WINDOW = 10


@dataclass
class DualAveraging:
    """Step sizes that bring the mean acceptance to a target (Hoffman and Gelman 2014)."""

    centre: Tensor
    mean_shortfall: Tensor
    log_average: Tensor
    updates: int

    @classmethod
    def around(cls, step_size: Tensor) -> "DualAveraging":
        log_step = step_size.log()
        # The paper shrinks towards 10 times the step, and this towards twice.
        return cls(log_step + math.log(2), torch.zeros_like(log_step), log_step, 0)

    def update(self, shortfall: Tensor) -> Tensor:
        """The next step size to try. `shortfall` is target - acceptance probability."""
        self.updates += 1
        self.mean_shortfall = self.mean_shortfall.lerp(shortfall, 1 / (self.updates + 10))
        # Twice the usual shrinkage: a network's acceptance falls off a cliff, and wide swings
        # around it leave the average step needlessly small.
        log_step = self.centre - math.sqrt(self.updates) / 0.1 * self.mean_shortfall
        self.log_average = self.log_average.lerp(log_step, self.updates**-0.75)
        return log_step.exp()


@dataclass
class MassWindow:
    """Running means and squared deviations of positions (row 0) and gradients (row 1)."""

    count: int
    mean: Tensor
    squares: Tensor

    @classmethod
    def empty(cls, theta: Tensor) -> "MassWindow":
        zeros = precise(theta.new_zeros(2, *theta.shape))
        return cls(0, zeros, zeros.clone())

    def add(self, theta: Tensor, gradient: Tensor) -> None:
        values = precise(torch.stack([theta, gradient]))
        self.count += 1
        deviation = values - self.mean
        self.mean += deviation / self.count
        self.squares += deviation * (values - self.mean)

    def inverse_mass(self, before: Tensor) -> Tensor:
        """sqrt(var(theta) / var(gradient)), as in nutpie.

        For independent Gaussians this is their variance, however short the window. Positions
        alone would give a stiff weight that drifts between modes a mass far too light.
        """
        estimate = (self.squares[0] / self.squares[1]).sqrt().float()
        return torch.where(estimate.isfinite() & (estimate > 0), estimate, before)


@dataclass
class HmcTuning:
    step_size: Tensor
    inverse_mass: Tensor
    averaging: DualAveraging
    window: MassWindow
    # Each chain's basis, in which the mass matrix is diagonal. None means the coordinate axes.
    axes: Tensor | None = None
    length: TrajectoryLength | None = None

    @classmethod
    def at(cls, theta: Tensor, step_size: float) -> "HmcTuning":
        steps = precise(theta.new_full((len(theta),), step_size))
        return cls(
            steps, torch.ones_like(theta), DualAveraging.around(steps), MassWindow.empty(theta)
        )

    def restart_with(self, variances: Tensor) -> None:
        """Starts the tuning again, from these estimates of the coordinates' variances."""
        self.inverse_mass = variances
        self.step_size = torch.full_like(self.step_size, _STEP_IN_DEVIATIONS)
        self.averaging = DualAveraging.around(self.step_size)

    def update(
        self, iteration: int, warmup: range, shortfall: Tensor, point: Point, adapt_mass: bool
    ) -> None:
        """`shortfall` is the target less this iteration's acceptance probability."""
        self.step_size = self.averaging.update(shortfall)
        window = next((w for w in mass_windows(warmup) if iteration in w), None)
        if window is not None and adapt_mass:
            self.window.add(along(self.axes, point.theta), along(self.axes, point.gradient))
            if iteration == window[-1]:
                inverse_mass = self.window.inverse_mass(self.inverse_mass)
                # Carry the step over at the same typical distance per step.
                rescale = (self.inverse_mass / inverse_mass).log().mean(1).mul(0.5).exp()
                self.step_size = self.averaging.log_average.exp() * rescale
                self.inverse_mass, self.window = inverse_mass, MassWindow.empty(inverse_mass)
                self.averaging = DualAveraging.around(self.step_size)
        if iteration == warmup.stop - 1:
            self.step_size = self.averaging.log_average.exp()


def mass_windows(warmup: range) -> list[range]:
    """Doubling windows, with room before for a burn-in and after to tune the step."""
    bounds = [warmup.start + round(fraction * len(warmup)) for fraction in _WINDOW_BOUNDS]
    windows = [range(*ends) for ends in pairwise(bounds)]
    return [window for window in windows if len(window) >= _SHORTEST_WINDOW]
