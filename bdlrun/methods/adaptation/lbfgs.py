"""Limited-memory BFGS (Liu and Nocedal 1989) for a batch of members, one gradient at a time.

It maximises. Each member has its own line search, and `advance` takes one gradient, so the caller
may stop or save at any point. Torch's own takes one member, and loops inside.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bdlrun.core.devices import precise
from bdlrun.methods.adaptation.curvature import along, from_axes

# Gives the log-density and its gradient, at a point for each of the members with these numbers.
Objective = Callable[[Tensor, list[int]], tuple[Tensor, Tensor]]

# The history holds about this many values for each member, which bounds its memory.
_HISTORY_VALUES = 2_000_000
# However large the network, it holds this many pairs (s, y),
_FEWEST_PAIRS = 2
# and however small, no more than this many, beyond which L-BFGS gains little.
_MOST_PAIRS = 20
# Armijo's constant c1: a step must gain this fraction of what the gradient promises.
_SUFFICIENT_GAIN = 1e-4
# A log-density may be off by this many nats through rounding,
_ROUNDING = 1e-2
# and by this fraction of its size besides.
_RELATIVE_ROUNDING = 2e-7
# The first step moves no coordinate by more than this many of its standard deviations.
_FIRST_STEP = 0.1


@dataclass
class Lbfgs:
    """Tensors are `[members, parameters]`, or `[members, 1]` for `log_density` and `step`."""

    theta: Tensor
    log_density: Tensor
    gradient: Tensor
    axes: Tensor | None
    # One over the Hessian's diagonal, as far as it is known: along `axes`, if there are any.
    variances: Tensor
    direction: Tensor
    step: Tensor
    # The pairs s and y, each divided by the root of s'y. They are 0 where a trial taught nothing.
    moves: list[Tensor] = field(default_factory=list)
    changes: list[Tensor] = field(default_factory=list)

    @classmethod
    def at(
        cls,
        theta: Tensor,
        log_density: Tensor,
        gradient: Tensor,
        axes: Tensor | None,
        variances: Tensor,
    ) -> "Lbfgs":
        slope = along(axes, gradient)
        longest = (variances.sqrt() * slope).abs().amax(1, keepdim=True)
        variances = variances * (_FIRST_STEP / longest).clamp(max=1)
        direction, step = from_axes(axes, variances * slope), torch.ones_like(longest)
        return cls(theta.clone(), log_density, gradient, axes, variances, direction, step)

    @classmethod
    def empty(cls) -> "Lbfgs":
        """A placeholder, which gives a checkpoint's tensors their types when it is loaded."""
        nothing = torch.zeros(0)
        return cls(nothing, precise(nothing), nothing, None, nothing, nothing, nothing)

    def advance(self, objective: Objective, members: list[int]) -> Tensor:
        """Tries one step for each of these members, and returns which of all members moved."""
        # The other members fail their trial, and so stay where they are.
        log_density, gradient = torch.full_like(self.log_density, -math.inf), self.gradient.clone()
        log_density[members, 0], gradient[members] = objective(self.trial()[members], members)
        return self.update(log_density, gradient)

    def trial(self) -> Tensor:
        return self.theta.addcmul(self.step, self.direction)

    def update(self, log_density: Tensor, gradient: Tensor) -> Tensor:
        """Takes the values at `trial`, and returns which members moved there."""
        trial, gain = self.trial(), (log_density - self.log_density).float()
        move, change = trial - self.theta, self.gradient - gradient
        expected, curvature = _dot(move, self.gradient), _dot(move, change)
        rounding = _ROUNDING + _RELATIVE_ROUNDING * self.log_density.abs()
        accepted = (gain >= _SUFFICIENT_GAIN * expected - rounding) & (gain + curvature).isfinite()
        is_concave = accepted & (curvature > 0)
        self._learn(move * curvature.rsqrt(), change * curvature.rsqrt(), is_concave)
        self.theta = trial.where(accepted, self.theta)
        self.log_density = log_density.where(accepted, self.log_density)
        self.gradient = gradient.where(accepted, self.gradient)
        self.direction = self._newton_direction().where(accepted, self.direction)
        # A failed step shrinks to the top of its parabola. One that met no curvature grows.
        shrink = (expected / (2 * (expected - gain))).nan_to_num(0).clamp(0.1, 0.5)
        self.step = (self.step * shrink.where(~accepted, 4)).where(~is_concave, 1)
        return accepted[:, 0]

    def _learn(self, s: Tensor, y: Tensor, wanted: Tensor) -> None:
        """The diagonal's update is that of Gilbert and Lemaréchal (1989), for s'y = 1."""
        pairs = min(max(_HISTORY_VALUES // s.shape[1], _FEWEST_PAIRS), _MOST_PAIRS)
        self.moves = [*self.moves, s.where(wanted, 0)][-pairs:]
        self.changes = [*self.changes, y.where(wanted, 0)][-pairs:]
        old, s, y = self.variances, along(self.axes, s), along(self.axes, y)
        stretch, relative = _dot(y, old * y), s.square() / old
        precisions = stretch * (1 - relative / relative.sum(1, keepdim=True)) / old + y.square()
        is_usable = wanted & precisions.isfinite() & (precisions > 0)
        self.variances = (1 / precisions).where(is_usable, old)

    def _newton_direction(self) -> Tensor:
        """The two-loop recursion."""
        pairs = list(zip(self.moves, self.changes, strict=True))
        direction, alphas = self.gradient.clone(), []
        for s, y in reversed(pairs):
            alphas.append(_dot(s, direction))
            direction.addcmul_(alphas[-1], y, value=-1)
        direction = from_axes(self.axes, self.variances * along(self.axes, direction))
        for (s, y), alpha in zip(pairs, reversed(alphas), strict=True):
            direction.addcmul_(alpha - _dot(y, direction), s)
        return direction


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)
