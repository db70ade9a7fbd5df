"""What a run adds to the loop of `sample`: it scores and stores the draws, and checkpoints."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bdlrun.core.wording import duration
from bdlrun.errors import NonFiniteError
from bdlrun.methods.base import Draws, Method, Plan, Step
from bdlrun.methods.loop import Tally, first_state, run_steps
from bdlrun.runs.assessment import Assessment
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.evaluator import Evaluation, Evaluator
from bdlrun.runs.serialise import shaped_like
from bdlrun.runs.signals import DeferredSignals
from bdlrun.runs.store import PosteriorWriter, StoreState

log = logging.getLogger(__name__)

# Before the first draw, the current parameters are scored only after this fraction of the work.
_FIRST_SNAPSHOT = 0.02
# Such snapshots are extra work, so they are this many times as far apart as the curve's points.
_SNAPSHOT_SPACING = 4
# The user is warned if the rest of a run will take longer than this.
_LONG_RUN_SECONDS = 3600
# The pace of a run is measured for this long before it is trusted.
_SECONDS_TO_KNOW_THE_PACE = 5


@dataclass
class Progress(Tally):
    """The work done so far, and the scores along the way."""

    curve: list[dict[str, float]] = field(default_factory=list)
    # While a reference is yet to come, this keeps each point's predictions under its number.
    sketches: dict[str, Tensor] = field(default_factory=dict)
    # The work of each finished run that this one lengthens.
    continued_at: list[int] = field(default_factory=list)

    def add_point(self, evaluation: Evaluation, assessment: Assessment) -> None:
        if assessment.awaits_reference:
            self.sketches[str(len(self.curve))] = torch.from_numpy(assessment.sketch(evaluation))
        self.curve.append(self.cost | assessment.running_metrics(evaluation))


@dataclass
class RunState:
    """Everything that a checkpoint holds."""

    method: Any
    evaluation: Evaluation
    store: StoreState
    progress: Progress


def window_starts(plan: Plan, lengths: list[int]) -> dict[int, int]:
    """Returns, for each length that the chains reach, where their last stretch of it begins."""
    starts = {length: plan.draws_per_chain - length // plan.thin for length in lengths}
    return {length: start for length, start in starts.items() if 0 <= start < plan.draws_per_chain}


@dataclass
class Driver:
    """Runs a bound method from a state to its end, and saves that state in the run's folder."""

    method: Method[Any]
    evaluator: Evaluator
    folder: Path
    chain_lengths: list[int]
    max_bytes: int
    checkpoint_seconds: float

    def __post_init__(self) -> None:
        self.plan, self.problem = self.method.plan, self.evaluator.problem
        self._checkpoints = Checkpoints(self.folder)

    def fresh_state(self, draws_before: int = 0, stride_before: int = 1) -> RunState:
        """Returns the first state. The arguments describe a shorter run that it will take over."""
        plan, progress = self.plan, Progress()
        shape = (plan.chains, plan.draws_per_chain)
        starts = window_starts(plan, self.chain_lengths).values()
        starts_to_come = [start for start in starts if start >= draws_before]
        # A linearised draw is stored together with its centre.
        draw_size = self.problem.size * (2 if self.method.is_linearised else 1)
        return RunState(
            method=first_state(self.method, progress),
            evaluation=self.evaluator.init(
                *shape, plan.is_mcmc, starts_to_come, self._checkpoints.folder
            ),
            store=StoreState.fitting(self.max_bytes, draw_size, *shape, stride_before),
            progress=progress,
        )

    def resumed_state(self) -> RunState | None:
        """Returns the state of the last checkpoint, if there is one."""
        saved = self._checkpoints.load()
        if saved is None:
            return None
        state = shaped_like(self.fresh_state(), saved, self.problem.device)
        log.info("Resuming at %s %d of %d.", self.plan.unit, state.progress.work, self.plan.work)
        return state

    def run(self, state: RunState, assessment: Assessment, show: Callable[[Step], None]) -> None:
        """Takes the remaining steps. A stopping signal takes effect once the step is saved."""
        progress, store = state.progress, PosteriorWriter(self.folder, state.store)
        saved_at, forecast = time.monotonic(), _Forecast(self.plan, progress)
        signals = DeferredSignals()

        def save() -> None:
            store.flush()
            self._checkpoints.save(state)

        def after_step(method_state: Any, step: Step) -> None:
            nonlocal saved_at
            state.method = method_state
            if step.draws is not None:
                self._evaluate(state, step.draws, assessment)
                store.add(step.draws)
            elif not progress.draws and assessment.is_cheap:
                self._score_snapshot(state, assessment)
            show(step)
            forecast.update()
            if signals.pending or time.monotonic() - saved_at >= self.checkpoint_seconds:
                save()
                log.debug("Saved at %s %d. %s", self.plan.unit, progress.work, step.status)
                saved_at = time.monotonic()
                signals.deliver()

        with signals.held():
            log.debug("Working from %s %d of %d.", self.plan.unit, progress.work, self.plan.work)
            run_steps(self.method, state.method, progress, after_step)
            save()

    def _evaluate(self, state: RunState, draws: Draws, assessment: Assessment) -> None:
        progress = state.progress
        self.evaluator.add(
            state.evaluation, draws.theta, draws.chains, draws.indices, draws.centres
        )
        draws_at_last_point = progress.curve[-1]["draws"] if progress.curve else 0
        if progress.draws >= assessment.curve_growth * draws_at_last_point:
            progress.add_point(state.evaluation, assessment)

    def _score_snapshot(self, state: RunState, assessment: Assessment) -> None:
        """Adds a point for the current parameters to the curve, while there is no draw yet."""
        progress = state.progress
        passes_at_last_point = progress.curve[-1]["passes"] if progress.curve else 0
        is_due = (
            progress.passes >= assessment.curve_growth**_SNAPSHOT_SPACING * passes_at_last_point
        )
        # A warm start may take many passes before any of the planned work is done.
        is_early = 0 < progress.work < _FIRST_SNAPSHOT * self.plan.work
        if is_early or not is_due:
            return
        if draws := self.method.snapshot(state.method):
            shape = max(draws.chains) + 1, max(draws.indices) + 1
            scratch = self.evaluator.init(*shape, False, [])
            with suppress(NonFiniteError):  # The method may yet recover.
                self.evaluator.add(scratch, draws.theta, draws.chains, draws.indices, draws.centres)
                progress.add_point(scratch, assessment)


class _Forecast:
    """Says once, as soon as the pace is known, that the run will be long."""

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._plan, self._progress = plan, progress
        # The time and the work at which measuring began.
        self._since: tuple[float, int] | None = None
        self._told = False

    def update(self) -> None:
        now, work = time.monotonic(), self._progress.work
        # The first step may include compiling, so the clock starts after it.
        if self._since is None or work == self._since[1]:
            self._since = now, work
        elapsed, done = now - self._since[0], work - self._since[1]
        if self._told or elapsed < _SECONDS_TO_KNOW_THE_PACE:
            return
        remaining = elapsed / done * (self._plan.work - work)
        if remaining > _LONG_RUN_SECONDS:
            self._told = True
            keys = ", ".join(filter(None, [self._plan.shorten_with, "dataset.train_size"]))
            log.warning(
                "This run will take about %s more. These keys shorten it: %s. It can be stopped "
                "with Ctrl-C and resumed with the same command.",
                duration(remaining),
                keys,
            )
