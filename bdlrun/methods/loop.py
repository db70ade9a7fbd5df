"""The one loop over a method's steps, which `sample` and the command share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from tqdm.auto import tqdm

from bdlrun.backends.kernels.timing import compiling_uncounted
from bdlrun.core import devices
from bdlrun.core.devices import collecting_uncounted
from bdlrun.core.network.held_values import HeldValues
from bdlrun.methods.base import Method, Plan, Step


@dataclass
class Tally:
    """What a run has done so far, and what that cost."""

    work: int = 0
    draws: int = 0
    # The seconds of inference alone, without compiling, scoring or storing.
    seconds: float = 0.0
    passes: float = 0.0

    @property
    def cost(self) -> dict[str, float]:
        return {"draws": self.draws, "seconds": self.seconds, "passes": self.passes}


def first_state(method: Method[Any], tally: Tally) -> Any:
    method.problem.draw_augmentation(method.seed)
    with _timed(tally, method.problem.device):
        return method.init()


def run_steps(
    method: Method[Any], state: Any, tally: Tally, callback: Callable[[Any, Step], object]
) -> Any:
    """Takes steps until the plan's work is done. `callback` gets each new state and its step."""
    problem = method.problem
    while tally.work < method.plan.work:
        rows_before = problem.rows_seen
        problem.draw_augmentation(method.seed, tally.work)
        with _timed(tally, problem.device):
            state, step = method.step(state)
        tally.work += step.work
        tally.passes += (problem.rows_seen - rows_before) / problem.rows
        tally.draws += 0 if step.draws is None else len(step.draws.theta)
        callback(state, _with_held_values(step, problem.network.held))
    return state


def _with_held_values(step: Step, held: HeldValues) -> Step:
    """Makes the draws the weights that the network computed with, also where it holds values."""
    if step.draws is None or not held.count:
        return step
    theta, centres = step.draws.theta, step.draws.centres
    draws = replace(
        step.draws, theta=held(theta), centres=None if centres is None else held(centres)
    )
    return replace(step, draws=draws)


@contextmanager
def _timed(tally: Tally, device: torch.device) -> Iterator[None]:
    # Whichever run of a sweep came first would otherwise be charged for building the kernels.
    left_out: list[float] = []
    with compiling_uncounted(), collecting_uncounted(left_out):
        started = time.perf_counter()
        yield
        devices.wait_for(device)
        elapsed = time.perf_counter() - started
    tally.seconds += elapsed - sum(left_out)


@contextmanager
def showing_progress(
    label: str, plan: Plan, done: int, wanted: bool | None = None, delay: float = 0.0
) -> Iterator[Callable[[Step], None]]:
    """Shows a progress bar, and yields the function that advances it."""
    with tqdm(
        desc=label,
        total=plan.work,
        initial=done,
        unit=plan.unit,
        disable=None if wanted is None else not wanted,
        delay=0 if wanted else delay,
        dynamic_ncols=True,
        smoothing=0.05,
    ) as bar:

        def show(step: Step) -> None:
            bar.set_postfix(step.status, refresh=False)
            bar.update(step.work)

        yield show
