"""Reaching the posterior's bulk, from which every built-in method but SMC starts.

The bulk (typical set) is 1/2 nat below the mode per parameter that the data determines. Its depth
is at most min(parameters, rows) / 2. A member climbs by L-BFGS on all its rows, and has arrived
when the latter half of the climb gained less than that depth. Neither the climb nor the rule has a
rate or a count of epochs that would have to suit the data's scale.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.checks import one_of, setting
from bdlrun.core.devices import precise, sharing_cores
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.errors import NonFiniteError
from bdlrun.methods.adaptation import curvature
from bdlrun.methods.adaptation.lbfgs import Lbfgs
from bdlrun.methods.base import Method, Report, State
from bdlrun.problem import Problem

# The log-density and its gradient, at a point for each of the members with these numbers.
Objective = Callable[[Tensor, list[int]], tuple[Tensor, Tensor]]

# The fewest passes in which convergence can be detected, and the cap under `arrival=extra`.
_FEWEST_PASSES, _MOST_PASSES = 13, 10_000
_FEWEST_MOVES = 10
# A shorter climb must gain less in proportion, since L-BFGS idles while it learns the curvature.
_MOVES_TO_LEARN = 100


@dataclass(kw_only=True)
class ArrivingMethod(Method[State]):
    """A method that first climbs to the posterior's bulk.

    Args:
        arrival: How the initial L-BFGS climb is paid for. `extra` adds its passes to the run,
            `within` takes them from the run's length, and `none` skips the climb. `auto` is
            `within` if you set the length, and otherwise `extra`.
    """

    arrival: str = setting("auto", one_of, ("auto", "extra", "within", "none"))

    def settle_length(self, **usual: int) -> None:
        """Those of the named keys that were left out take these values."""
        left_out = [key for key in usual if getattr(self, key) is None]
        if self.arrival == "auto":
            self.arrival = "extra" if len(left_out) == len(usual) else "within"
        for key in left_out:
            setattr(self, key, usual[key])


def share_of_warmup(passes: int) -> int:
    """What a sampler allows its climb within a budget. The rest is needed for tuning."""
    return 2 * passes // 3


def mode_is_near_the_bulk(problem: Problem) -> bool:
    """With few rows for each parameter, a network's mode fits their noise, which then collapses."""
    return problem.rows >= 2 * problem.size


def usable_allowance(allowance: int) -> int:
    """The allowance, or 0 if it is too small to detect convergence. Minibatches then use it."""
    return allowance if allowance >= _FEWEST_PASSES else 0


def _no_search() -> Lbfgs:
    nothing = torch.zeros(0)
    return Lbfgs(nothing, precise(nothing), nothing, None, nothing, nothing, nothing)


@dataclass
class Climb:
    """Of a group of members or chains."""

    search: Lbfgs = field(default_factory=_no_search)
    # Each member's log-density after each of its moves.
    log_densities: list[list[float]] = field(default_factory=list)
    # Of the member that has taken the most.
    passes: int = 0
    is_over: bool = False
    # Over all groups so far: the passes, and the members known to have arrived, and not to have.
    total_passes: float = 0.0
    arrived: int = 0
    missed: int = 0
    # Whether any of them began below the bulk.
    was_needed: bool = False

    def of_next_group(self) -> "Climb":
        return replace(self, search=_no_search(), log_densities=[], passes=0, is_over=False)


class Climber:
    """Advances a `Climb`, and judges whether it has arrived."""

    def __init__(self, problem: Problem, mode: str, allowance: int) -> None:
        """`mode` is `method.arrival`. `within` a budget, a member has `allowance` passes."""
        if problem.source.are_augmented and mode != "none":  # it would fit one draw of the rows
            mode, allowance = "within", 0
        self._problem, self._mode = problem, mode
        self.limit = {"extra": _MOST_PASSES, "within": allowance, "none": 0}[mode]
        self.depth = min(problem.size, problem.rows) / 2
        # A network can idle where it predicts a constant. Outlast that, where it costs little.
        is_patient = mode_is_near_the_bulk(problem) and self.limit >= 10 * _MOVES_TO_LEARN
        is_patient &= not curvature.is_small_linear_model(problem)
        self._fewest_moves = _MOVES_TO_LEARN if is_patient else _FEWEST_MOVES

    def is_due(self, climb: Climb) -> bool:
        return self.limit > 0 and not climb.is_over

    def charged(self, climb: Climb) -> int:
        """The climb's passes that count against each chain's budget."""
        return climb.passes if self._mode == "within" else 0

    def advance(
        self,
        climb: Climb,
        theta: Tensor,
        gradients: PosteriorGradients,
        objective: Objective | None = None,
    ) -> None:
        """One pass of each member that is still on its way. `theta` follows, in place.

        `objective` replaces the log-posterior.
        """
        rows_before = self._problem.rows_seen
        objective = self._holding_the_noise(objective or (lambda at, _: gradients(at)))
        with sharing_cores(gradients.route.has_own_threads):
            if climb.passes:
                self._move(climb, objective)
            else:
                self._begin(climb, theta, gradients, objective)
        theta.copy_(climb.search.theta)
        climb.passes += 1
        climb.total_passes += (self._problem.rows_seen - rows_before) / self._problem.rows
        if climb.passes == self.limit or all(map(self._has_arrived, climb.log_densities)):
            self._conclude(climb)

    def judge_without_climb(self, climb: Climb, gains: list[float]) -> None:
        """Count members still rising in Adam's second half. A small gain may only be a stall."""
        if self._mode != "none":
            climb.missed += sum(gain > self.depth for gain in gains)

    def variances(self, climb: Climb) -> Tensor:
        """Each coordinate's conditional variance, roughly, for tuning to start from."""
        prior = self._problem.prior.variances()
        return climb.search.variances.minimum(prior) if climb.is_over else prior

    def reported(self, climb: Climb, report: Report, length_keys: str) -> Report:
        metrics, warnings = dict(report.metrics), list(report.warnings)
        if climb.total_passes:
            metrics["arrival_passes"] = climb.total_passes
        if climb.arrived or climb.missed:
            metrics["arrived"] = int(not climb.missed)
        if climb.missed:
            within = f"its budget. Raise {length_keys}, or use method.arrival=extra"
            extra = f"{_MOST_PASSES:,} passes. Standardise the data, or allow it more noise"
            text = (
                "The fit was still rising, so these scores do not describe the method. It did not "
                f"arrive at the posterior within {within if self._mode == 'within' else extra}."
            )
            warnings.insert(0, Remark("not_arrived", text))
        return replace(report, metrics=metrics, warnings=warnings)

    def _holding_the_noise(self, objective: Objective) -> Objective:
        """A shared noise stays as it is, if at the mode it could be 0."""
        noises = self._problem.likelihood.shared_noises
        if not noises or mode_is_near_the_bulk(self._problem):
            return objective

        def held(theta: Tensor, members: list[int]) -> tuple[Tensor, Tensor]:
            log_density, gradient = objective(theta, members)
            return log_density, functional.pad(gradient[:, :-noises], (0, noises))

        return held

    def _begin(
        self, climb: Climb, theta: Tensor, gradients: PosteriorGradients, objective: Objective
    ) -> None:
        log_density, gradient = objective(theta, list(range(len(theta))))
        if not (log_density + gradient.sum(1)).isfinite().all():
            raise NonFiniteError(
                "The log-posterior is not finite at the start. Standardise the data, or lower "
                "prior.variance."
            )
        axes, variances = None, self._problem.prior.variances()
        # In float32, L-BFGS alone never finds a direction that is millions of times flatter.
        if curvature.is_small_linear_model(self._problem) and self.limit >= _FEWEST_PASSES:
            found = curvature.measure(gradients, theta, derive(0, "axes"), find_axes=True)
            axes, variances = found.axes, found.variances
            climb.passes += curvature.PASSES
        climb.search = Lbfgs.at(theta, log_density[:, None], gradient, axes, variances)
        climb.log_densities = [[each] for each in log_density.tolist()]

    def _move(self, climb: Climb, objective: Objective) -> None:
        search = climb.search
        members = [
            m
            for m, log_densities in enumerate(climb.log_densities)
            if not self._has_arrived(log_densities)
        ]
        # The others fail their trial, and so stay where they are.
        log_density, gradient = (
            torch.full_like(search.log_density, -math.inf),
            search.gradient.clone(),
        )
        log_density[members, 0], gradient[members] = objective(search.trial()[members], members)
        moved = search.update(log_density, gradient).tolist()
        for log_densities, has_moved, new in zip(
            climb.log_densities, moved, log_density[:, 0].tolist(), strict=True
        ):
            if has_moved:
                log_densities.append(new)

    def _has_arrived(self, log_densities: list[float]) -> bool:
        moves = len(log_densities) - 1
        tolerance = self.depth * min(1, moves / _MOVES_TO_LEARN)
        gain = log_densities[-1] - log_densities[moves // 2]
        return moves >= self._fewest_moves and gain < tolerance

    def _conclude(self, climb: Climb) -> None:
        for log_densities in climb.log_densities:
            moves = len(log_densities) - 1
            # The budget may have cut the climb short, so test its last quarter, not its last half.
            if log_densities[-1] - log_densities[3 * moves // 4] > self.depth:
                climb.missed += 1
            elif moves >= _FEWEST_MOVES:
                climb.arrived += 1
            climb.was_needed |= log_densities[-1] - log_densities[0] > self.depth
        axes, variances = climb.search.axes, climb.search.variances
        if axes is not None:
            variances = 1 / curvature.from_axes(axes.square(), 1 / variances)
        climb.search = replace(_no_search(), variances=variances)
        climb.log_densities, climb.is_over = [], True
