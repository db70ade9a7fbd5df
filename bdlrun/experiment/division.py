"""One run over the processes of a job: what the first tells the others, and what those do."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bdlrun.backends import processes
from bdlrun.backends.divided import Order, Share
from bdlrun.core.devices import exact_arithmetic, repeatable, thread_limit
from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import assemble
from bdlrun.problem import Problem
from bdlrun.runs.preparation import RunPreparation
from bdlrun.runs.signals import STOPPING, handling
from bdlrun.settings import Config
from bdlrun.settings.schemas import config_from

# Each process needs this many rows of its own, on which it checks a faster route.
_FEWEST_ROWS = 16
# The processes compare their problems on this many rows.
_COMPARED_ROWS = 256


@dataclass(frozen=True)
class _Run:
    """Tells the other processes which problem to build, and how to check that it is the same."""

    settings: dict[str, Any]
    preparation: RunPreparation
    device_type: str
    witness: Tensor


def divide(config: Config, problem: Problem, preparation: RunPreparation) -> None:
    """Divides the problem's gradients among the job's processes from now on."""
    count = processes.count()
    if count == 1:
        return
    remedy = "Start it without torchrun"
    if config.method.kind == "gibbs":
        raise UsageError(
            f"Gibbs takes no gradients, so its rows are not divided among processes. {remedy}. "
            "For more chains, sweep over seeds and use bdlrun pool."
        )
    if problem.is_streamed:
        raise UsageError(f"Rows that are read batch by batch cannot be divided. {remedy}.")
    if problem.rows < count * _FEWEST_ROWS:
        raise UsageError(f"{problem.rows} rows are too few for {count} processes. {remedy}.")
    problem.processes = count
    processes.send(_Run(asdict(config), preparation, problem.device.type, _witness(problem)))


def help_the_first() -> None:
    """Computes shares of gradients until the first process leaves.

    A signal to stop is left to the first process, which needs the others until it has saved.
    """
    logging.disable(logging.WARNING)
    shares: dict[int, Share] = {}
    with handling(STOPPING, lambda *_: None), exact_arithmetic(), ExitStack() as held:
        for message in processes.received():
            if isinstance(message, _Run):
                held.close()
                held.enter_context(thread_limit(message.settings["threads"]))
                problem = _assembled(message)
                held.enter_context(repeatable(problem.device))
                shares.clear()
            elif isinstance(message, Order):
                shares[message.number] = Share(problem, message)
            else:
                number, members, batch_size = message
                shares[number].help_with(members, batch_size)


def _assembled(run: _Run) -> Problem:
    device = processes.own_gpu() if run.device_type == "cuda" else run.device_type
    config = replace(config_from(run.settings), device=device)
    problem = assemble(config, stored=run.preparation).problem
    witness = _witness(problem)
    if witness.shape != run.witness.shape or not witness.allclose(run.witness, 1e-3, 1e-3):
        raise UsageError(
            "This process has other data or another network than the first. Give every machine "
            "the same files, and seed whatever your code draws at random."
        )
    return problem


@torch.no_grad()
def _witness(problem: Problem) -> Tensor:
    """The log-likelihoods of some rows, which tell whether two processes have the same problem."""
    inputs, targets = problem.some_rows(_COMPARED_ROWS)
    outputs = problem.network.outputs(problem.network.trial_draws()[:1], inputs)
    return problem.likelihood.log_prob(outputs, targets).cpu().nan_to_num()
