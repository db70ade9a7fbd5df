"""Running the chosen method until its predictions are stable.

The draws of a burn-in are only watched. If the predictions of their first and their second half
agree, as many draws again are made, and those count. If not, the burn-in doubles.
"""

import copy
import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bdlrun.checks import at_least, positive, setting
from bdlrun.core.remarks import Remark
from bdlrun.core.wording import has_arrived
from bdlrun.likelihoods.elements import Observations
from bdlrun.methods.auto.checks import change_between_halves, shortfall_of
from bdlrun.methods.auto.choice import choose
from bdlrun.methods.base import Draws, Method, Plan, Report, Step
from bdlrun.methods.mcmc.mclmc import MCLMC, MclmcState
from bdlrun.methods.warm_start import mode_is_typical
from bdlrun.methods.wide_start import wide_start

# The predictions are compared on this many training rows.
_WATCHED_ROWS = 128
# If rows have pixels or tokens, this many of those are watched, each as if it were a row.
_WATCHED_ELEMENTS = 1024
# They are chosen from so many rows as have about this many,
_COMPUTED_ELEMENTS = 10_000
# but from no fewer rows than this.
_FEWEST_ROWS = 8
# A chain's first burn-in has at least this many draws, or its halves could not be compared.
_FEWEST_DRAWS = 64
# The draws that count are thinned to this many for each chain, which keeps predicting quick.
_MOST_DRAWS = 128
# The burn-in doubles at most this often, so a run takes at least an eighth of its longest length.
_MOST_DOUBLINGS = 3
# Predictions that still change by more nats than this, and than the tolerance, are not trusted.
_UNTRUSTED_CHANGE = 0.25
# A chain is stuck if it fits a training row worse by so many nats than the best chain does. Where
# rows are few, it must be as far behind the race's winner on an unseen row.
_NATS_OF_A_STUCK_CHAIN = 1.0
# A warning proposes a budget of this many times the passes that were made.
_LONGER = 4


@dataclass
class AutoState:
    # The state of the chosen method, and the work that it has done.
    chosen: Any
    work: int
    # How many of each chain's draws are only watched. With 0, the run has a fixed length.
    burn_in: int
    # How many draws follow those, and may count.
    counting: int
    # For each draw's number and each watched row, its target's density, summed over the chains.
    densities: Tensor
    # Whether the chains have yet to be moved to the wide start, which is the first step's work.
    awaits_wide_start: bool

    @property
    def can_double(self) -> bool:
        return 0 < 4 * self.burn_in <= len(self.densities)


@dataclass(kw_only=True)
class Auto(Method[AutoState]):
    """The method that suits the problem's size, for as long as its predictions still change.

    Args:
        seconds: The most time for it, on two ordinary cores. That is estimated by counting
            operations, so every machine gives the same result. The method's shortest useful run is
            made even if it takes longer.
        tolerance: The predictions are stable if a row's log-density differs by less than this, on
            average, between the two halves of the draws.
        budget: Passes over the training rows, summed over the chains. It replaces both keys above.
        temperature: It aims at the posterior to the power 1 / temperature.
    """

    seconds: float = setting(60.0, positive)
    tolerance: float = setting(0.03, positive)
    budget: int | None = setting(None, at_least, 60)
    temperature: float = setting(1.0, positive)

    kind = "auto"
    title = "Automatic method"
    # Raise this with the version of any method that it may choose.
    version = 5
    judges_itself = True
    tempers_problem = True
    takes_bounded_priors = True
    amount_keys = ("seconds", "tolerance", "budget")

    def prepare(self) -> Plan:
        choice = choose(self.problem, self.seconds, self.budget, self.seed)
        self.chosen, self._reason = choice.method.bind(choice.problem, self.seed), choice.reason
        self.problem, plan = self.chosen.problem, self.chosen.plan
        self.is_linearised = self.chosen.is_linearised  # type: ignore[misc]
        self._wide_steps = choice.wide_steps
        self._watched = cache(self._rows_to_watch)
        draws = plan.draws_per_chain
        doublings = min(_MOST_DOUBLINGS, int(math.log2(max(1, draws / (2 * _FEWEST_DRAWS)))))
        may_stop_early = doublings and plan.is_mcmc and not self.budget
        self._first_burn_in = draws // 2 ** (doublings + 1) if may_stop_early else 0
        return replace(
            plan,
            draws_per_chain=min(_MOST_DRAWS, self._first_burn_in) or draws,
            execution=f"{self.chosen.title}, {plan.execution}",
            shorten_with="method.seconds, method.budget",
        )

    def _rows_to_watch(self, count: int) -> tuple[Tensor, Tensor, Observations]:
        """Gives the inputs and targets of some rows, and the observations that are watched."""
        if layout := self.problem.network.layout:
            count = min(_WATCHED_ROWS, max(_FEWEST_ROWS, _COMPUTED_ELEMENTS // layout.count))
        inputs, targets = self.problem.some_rows(count)
        return inputs, targets, Observations.of(self.problem.likelihood, targets, _WATCHED_ELEMENTS)

    def init(self) -> AutoState:
        draws, rows = self.chosen.plan.draws_per_chain, len(self._watched(_WATCHED_ROWS)[2].rows)
        densities = torch.zeros(draws, rows, dtype=torch.float64, device="cpu")
        burn_in = self._first_burn_in
        return AutoState(
            self.chosen.init(), 0, burn_in, burn_in or draws, densities, self._wide_steps > 0
        )

    def step(self, state: AutoState) -> tuple[AutoState, Step]:
        if state.awaits_wide_start:
            state.chosen, state.awaits_wide_start = self._started_wide(), False
            return state, Step(work=0)
        state.chosen, step = self.chosen.step(state.chosen)
        state.work += step.work
        if (draws := step.draws) is None:
            return state, step
        self._watch(state, draws)
        first, made = min(draws.indices), max(draws.indices) + 1
        if first < max(1, state.burn_in) and isinstance(self.chosen, MCLMC):
            self._restart_stuck_chains(self.chosen, state.chosen)
        while first < state.burn_in <= made and self._must_double(state):
            state.burn_in = state.counting = 2 * state.burn_in
        is_over = made >= state.burn_in + state.counting and state.burn_in
        rest = self.plan.work - state.work if is_over else 0
        return state, replace(step, work=step.work + rest, draws=self._counted(state, draws))

    def _started_wide(self) -> Any:
        """The chosen method's first state, with its chains at the wide start."""
        problem, chosen = self.problem, copy.copy(self.chosen)
        starts = wide_start(problem, problem.prior, self.seed, self.plan.chains, self._wide_steps)
        chosen.problem = replace(problem, starts=starts)
        return chosen.init()

    def _restart_stuck_chains(self, chosen: MCLMC, state: MclmcState) -> None:
        """One chain that failed to fit the rows would spoil the mean of all the others."""
        if (least := self.problem.least_fit) is None:
            return
        fits = state.chains.log_likelihood[:, 0] / self.problem.total_weight
        best = fits.max().item()
        # With few rows for each parameter, the best chain may be the one that fits their noise.
        standard = best if mode_is_typical(self.problem) else min(least, best)
        is_stuck = fits < standard - _NATS_OF_A_STUCK_CHAIN
        if is_stuck.any():
            chosen.restart_chains(state, is_stuck, int(fits.argmax()))

    def _must_double(self, state: AutoState) -> bool:
        return (
            state.can_double
            and change_between_halves(state.densities[: state.burn_in]) > self.tolerance
        )

    @torch.no_grad()
    def _watch(self, state: AutoState, draws: Draws) -> None:
        """Adds the draws' densities of the watched rows' targets to the state."""
        inputs, _, seen = self._watched(state.densities.shape[1])
        outputs = seen.outputs(self.problem.network, draws.theta, inputs, draws.centres)
        log_densities = seen.likelihood.unweighted_log_prob(outputs, seen.targets)
        numbers = torch.tensor(draws.indices, device="cpu")
        state.densities.index_add_(0, numbers, log_densities.cpu().double().exp())

    def _counted(self, state: AutoState, draws: Draws) -> Draws | None:
        """Thins the draws after the burn-in evenly, to the planned number."""
        count = self.plan.draws_per_chain
        numbers = {state.burn_in + (n + 1) * state.counting // count - 1: n for n in range(count)}
        kept = draws.take([at for at, index in enumerate(draws.indices) if index in numbers])
        return replace(kept, indices=[numbers[i] for i in kept.indices]) if kept.indices else None

    def snapshot(self, state: AutoState) -> Draws | None:
        return self.chosen.snapshot(state.chosen)

    def report(self, state: AutoState) -> Report:
        report = self.chosen.report(state.chosen)
        counted = state.densities[state.burn_in :][: state.counting]
        change = change_between_halves(counted)
        text = f"method=auto chose {self.chosen.title}, because {self._reason}."
        verdict = (
            f"Between the two halves of the draws, a training row's log-density differs by "
            f"{change:.3f} on average"
        )
        notes, warnings = [Remark("chosen_method", text), *report.notes], []
        key = "method.budget" if self.budget else f"method.seconds, which is {self.seconds:g}"
        steadier = "lower method.tolerance" if state.can_double else f"raise {key}"
        passes = self.budget or getattr(self.chosen, "budget", None)
        longer = f"method.budget={_LONGER * passes}" if passes else "a larger method.budget"
        if change <= self.tolerance:
            notes.append(Remark("stable", f"{verdict}, so the predictions are stable."))
        elif change <= _UNTRUSTED_CHANGE:
            notes.append(Remark("not_stable", f"{verdict}. For steadier predictions, {steadier}."))
        else:
            text = f"{verdict}, so the predictions have not settled. Run longer, with {longer}."
            warnings.append(Remark("not_settled", text))
        _, targets, seen = self._watched(counted.shape[1])
        if shortfall := shortfall_of(self.problem, targets, seen, counted / self.plan.chains):
            text = (
                f"{shortfall}, so the predictions are not to be trusted. Standardise the data, "
                f"check that the prior and the noise suit it, or run longer, with {longer}."
            )
            warnings.append(Remark("poor_fit", text))
        # A method's other warnings are about its exactness, which predictions do not need.
        for code, _ in report.warnings:
            if code == "at_chance" or (code == "not_arrived" and not self.plan.is_mcmc):
                cause = "no better than chance" if code == "at_chance" else "still improving"
                text = f"The training ended with a fit that was {cause}. Run longer, with {longer}."
                warnings.append(Remark(code, text))
        metrics = report.metrics | {"prediction_change": change}
        # A chain goes on improving after its warm start, so only its draws say where it ended.
        if self.plan.is_mcmc and change <= _UNTRUSTED_CHANGE and not has_arrived(metrics):
            del metrics["arrived"]
            text = (
                "The warm start was still improving when the chains took over. Their predictions "
                "then settled, but a longer run may fit the rows more closely."
            )
            notes.append(Remark("short_warm_start", text))
        return replace(report, metrics=metrics, notes=notes, warnings=warnings)
