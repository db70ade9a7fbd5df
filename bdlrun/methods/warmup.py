"""Tuning HMC's step size and diagonal mass, for each chain on its own."""

import math
from dataclasses import dataclass
from itertools import pairwise

from bdlrun.methods.base import Tensor, torch
from bdlrun.support.devices import precise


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
        return cls(log_step + math.log(2), torch.zeros_like(log_step), log_step, 0)

    def update(self, shortfall: Tensor) -> Tensor:
        """Take the target less the acceptance probability, and return the next step to try."""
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


def mass_windows(first: int, stop: int) -> list[range]:
    """Windows that double in length, with room before to settle and after to tune the step."""
    bounds = [first + round(share * (stop - first)) for share in (0.15, 0.24, 0.42, 0.78)]
    windows = [range(*ends) for ends in pairwise(bounds)]
    return [window for window in windows if len(window) >= 10]
