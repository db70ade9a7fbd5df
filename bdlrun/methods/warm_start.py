"""The warm start by L-BFGS, which brings a method to the posterior's typical set.

The key `method.arrival` says how it is paid for, and a member that gets there has "arrived".

The typical set lies 1/2 nat below the mode for each parameter that the data determines, so its
depth is at most min(parameters, rows) / 2. A member is optimised on all its rows, and has arrived
when the latter half of its moves gained less than that depth. Neither the optimiser nor this rule
has a learning rate or a count of epochs that would have to suit the data's scale.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.checks import one_of, setting
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.errors import NonFiniteError
from bdlrun.methods.adaptation import curvature
from bdlrun.methods.adaptation.lbfgs import Lbfgs, Objective
from bdlrun.methods.base import Method, Phase, Report, State, Step
from bdlrun.problem import Problem

# With fewer passes than this, convergence cannot be detected.
_FEWEST_PASSES = 13
# Under `arrival=extra`, a member gives up after this many passes.
_MOST_PASSES = 10_000
# Before this many moves, a small gain does not show that a member has arrived.
_FEWEST_MOVES = 10
# L-BFGS idles while it learns the curvature. Before this many moves, the tolerance is smaller.
_MOVES_TO_LEARN = 100


@dataclass(kw_only=True)
class WarmStartedMethod(Method[State]):
    """A method that first optimises its way to the posterior's typical set.

    Args:
        arrival: How the warm start by L-BFGS is paid for. `extra` adds its passes to the run,
            `within` takes them from the run's length, and `none` skips it. `auto` is `within` if
            you set the length, and otherwise `extra`.
    """

    arrival: str = setting("auto", one_of, ("auto", "extra", "within", "none"))

    tempers_problem = True

    def settle_length(self, **usual: int) -> None:
        """Gives these values to the keys that were left out, and resolves `arrival=auto`."""
        left_out = [key for key in usual if getattr(self, key) is None]
        if self.arrival == "auto":
            self.arrival = "extra" if len(left_out) == len(usual) else "within"
        for key in left_out:
            setattr(self, key, usual[key])

    def plan_warm_start(self, allowance: int, is_wanted: bool = True) -> "WarmStart":
        """Under `arrival=within`, each member may take `allowance` passes for it."""
        # A gradient does not show the bounds of a prior.
        is_wanted &= not self.problem.prior.family.is_bounded
        return WarmStart(self.problem, self.arrival if is_wanted else "none", allowance)

    def epochs_kept_for_warm_start(self, epochs: int) -> int:
        """How many of a training's epochs Adam leaves to L-BFGS."""
        is_within = self.arrival == "within" and not self.problem.source.are_augmented
        return usable_allowance(epochs // 4) if is_within else 0


def part_of_warmup(passes: int) -> int:
    """How much of its warm-up a sampler allows the warm start. The rest is needed for tuning."""
    return 2 * passes // 3


def usable_allowance(allowance: int) -> int:
    """The allowance, or 0 if it is too small to detect convergence. Minibatches then use it."""
    return allowance if allowance >= _FEWEST_PASSES else 0


def mode_is_typical(problem: Problem) -> bool:
    """Whether the mode lies near the typical set.

    With few rows for each parameter, a network's mode fits their noise, which then collapses.
    """
    return problem.observations >= 2 * problem.size


@dataclass
class WarmStartState:
    """The warm start of one group of members or chains, with totals over all groups so far."""

    search: Lbfgs = field(default_factory=Lbfgs.empty)
    # Each member's log-density after each of its moves.
    log_densities: list[list[float]] = field(default_factory=list)
    # The passes of the member that has taken the most.
    passes: int = 0
    # Each member's passes in the search for a way off a plateau, which come out of the same limit.
    passes_before: list[int] = field(default_factory=list)
    is_over: bool = False
    # The passes of all members of all groups.
    total_passes: float = 0.0
    # How many members are known to have arrived, and how many are known not to have.
    arrived: int = 0
    missed: int = 0
    # Whether any member began below the typical set.
    was_needed: bool = False

    def for_next_group(self) -> "WarmStartState":
        return replace(
            self, search=Lbfgs.empty(), log_densities=[], passes=0, passes_before=[], is_over=False
        )


class WarmStart:
    """Advances a `WarmStartState`, and judges whether its members have arrived."""

    def __init__(self, problem: Problem, mode: str, allowance: int) -> None:
        """`mode` is `method.arrival`. Under `within`, a member has `allowance` passes."""
        if problem.source.are_augmented and mode != "none":  # it would fit one draw of the rows
            mode, allowance = "within", 0
        self._problem, self._mode = problem, mode
        self.limit = {"extra": _MOST_PASSES, "within": allowance, "none": 0}[mode]
        self._depth = min(problem.size, problem.observations) / 2
        # A network can idle where it predicts a constant. Outlast that, where it costs little.
        is_patient = mode_is_typical(problem) and self.limit >= 10 * _MOVES_TO_LEARN
        is_patient &= not curvature.is_small_linear_model(problem)
        self._fewest_moves = _MOVES_TO_LEARN if is_patient else _FEWEST_MOVES

    def phase(
        self, gradients: PosteriorGradients | None, finish: Callable[[Any], None] | None = None
    ) -> Phase[Any]:
        """The phase for a method whose state has a `theta` and a `warm_start`.

        A method whose warm start has the `limit` 0 needs no gradients for it.
        """

        def take_pass(state: Any) -> Step:
            assert gradients is not None
            self.advance(state.warm_start, state.theta, gradients)
            return Step()

        return Phase("warm start", take_pass, lambda state: self.is_done(state.warm_start), finish)

    def run(self, theta: Tensor, gradients: PosteriorGradients) -> WarmStartState:
        """The whole warm start at once, outside a method. It moves `theta` in place."""
        state = WarmStartState()
        while not self.is_done(state):
            self.advance(state, theta, gradients)
        return state

    def is_done(self, state: WarmStartState) -> bool:
        return self.limit == 0 or state.is_over

    def charged(self, state: WarmStartState) -> int:
        """The passes that count against each chain's budget."""
        passes = min(self.limit, max(state.passes_before, default=0) + state.passes)
        return passes if self._mode == "within" else 0

    def advance(
        self,
        state: WarmStartState,
        theta: Tensor,
        gradients: PosteriorGradients,
        objective: Objective | None = None,
    ) -> None:
        """Takes one pass for each member that has not arrived, and moves `theta` in place.

        An `objective` replaces the log-posterior.
        """
        rows_before = self._problem.rows_seen
        objective = self._holding_the_noise(objective or (lambda at, _: gradients(at)))
        with gradients.sharing_cores():
            if state.passes:
                self._move(state, objective)
            else:
                self._begin(state, theta, gradients, objective)
        theta.copy_(state.search.theta)
        state.passes += 1
        state.total_passes += (self._problem.rows_seen - rows_before) / self._problem.rows
        if not self._moving(state):
            self._conclude(state)

    def judge_adam(self, state: WarmStartState, gains: list[float]) -> None:
        """If no L-BFGS follows Adam, counts the members that still rose in its second half.

        The others do not count as arrived, since a small gain may only be a stall.
        """
        if self.limit == 0 and self._mode != "none":
            state.missed += sum(gain > self._depth for gain in gains)

    def variances(self, state: WarmStartState) -> Tensor:
        """Each coordinate's conditional variance, roughly, for a sampler's tuning to start from."""
        prior = self._problem.prior.variances()
        return state.search.variances.minimum(prior) if state.is_over else prior

    def reported(self, state: WarmStartState, report: Report, length_keys: str) -> Report:
        """The method's report, with the warm start's metrics and its warning added."""
        metrics, warnings = dict(report.metrics), list(report.warnings)
        if state.total_passes:
            metrics["arrival_passes"] = state.total_passes
        if state.arrived or state.missed:
            metrics["arrived"] = int(not state.missed)
        if state.missed:
            within = f"its budget. Raise {length_keys}, or use method.arrival=extra"
            extra = f"{_MOST_PASSES:,} passes. Standardise the data, or allow it more noise"
            text = (
                "The fit was still improving, so these scores do not describe the method. It did "
                f"not arrive at the posterior within {within if self._mode == 'within' else extra}."
            )
            warnings.insert(0, Remark("not_arrived", text))
        return replace(report, metrics=metrics, warnings=warnings)

    def _holding_the_noise(self, objective: Objective) -> Objective:
        """Keeps a shared noise at its starting value, if at the mode it could be 0."""
        noises = self._problem.likelihood.shared_noises
        if not noises or mode_is_typical(self._problem):
            return objective

        def held(theta: Tensor, members: list[int]) -> tuple[Tensor, Tensor]:
            log_density, gradient = objective(theta, members)
            return log_density, functional.pad(gradient[:, :-noises], (0, noises))

        return held

    def _begin(
        self,
        state: WarmStartState,
        theta: Tensor,
        gradients: PosteriorGradients,
        objective: Objective,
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
            measured = curvature.measure(gradients, theta, derive(0, "axes"), find_axes=True)
            axes, variances = measured.axes, measured.variances
            state.passes += curvature.PASSES
        state.search = Lbfgs.at(theta, log_density[:, None], gradient, axes, variances)
        state.log_densities = [[first] for first in log_density.tolist()]

    def _move(self, state: WarmStartState, objective: Objective) -> None:
        search, histories = state.search, state.log_densities
        moved = search.advance(objective, self._moving(state)).tolist()
        reached = search.log_density[:, 0].tolist()
        for history, has_moved, value in zip(histories, moved, reached, strict=True):
            if has_moved:
                history.append(value)

    def _moving(self, state: WarmStartState) -> list[int]:
        """The members that have not arrived, and have passes left."""
        before = state.passes_before or [0] * len(state.log_densities)
        return [
            member
            for member, history in enumerate(state.log_densities)
            if before[member] + state.passes < self.limit and not self._has_arrived(history)
        ]

    def _has_arrived(self, log_densities: list[float]) -> bool:
        moves = len(log_densities) - 1
        tolerance = self._depth * min(1, moves / _MOVES_TO_LEARN)
        gain = log_densities[-1] - log_densities[moves // 2]
        return moves >= self._fewest_moves and gain < tolerance

    def _conclude(self, state: WarmStartState) -> None:
        """Counts who has arrived, and drops all of the search but its variances."""
        for log_densities in state.log_densities:
            moves = len(log_densities) - 1
            # The budget may have cut it short, so test its last quarter, and not its last half.
            if log_densities[-1] - log_densities[3 * moves // 4] > self._depth:
                state.missed += 1
            elif moves >= _FEWEST_MOVES:
                state.arrived += 1
            state.was_needed |= log_densities[-1] - log_densities[0] > self._depth
        axes, variances = state.search.axes, state.search.variances
        if axes is not None:
            variances = 1 / curvature.from_axes(axes.square(), 1 / variances)
        state.search = replace(Lbfgs.empty(), variances=variances)
        state.log_densities, state.is_over = [], True
