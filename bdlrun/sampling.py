"""`sample`: from a module and its data to a posterior."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from bdlrun import assembly, checks
from bdlrun.assembly import learned_for, problem_of
from bdlrun.core import devices
from bdlrun.core.network.drawn import DrawnNetworks, dtype_of
from bdlrun.core.remarks import Remark
from bdlrun.errors import InferenceWarning
from bdlrun.methods import Auto, Method, Step
from bdlrun.methods.kept_draws import KeptDraws
from bdlrun.methods.loop import Tally, first_state, run_steps, showing_progress
from bdlrun.methods.tempering import tempering_notes
from bdlrun.metrics.diagnostics import convergence_warnings
from bdlrun.posterior import Posterior
from bdlrun.problem import Problem

_SECONDS_BEFORE_A_BAR = 2.0


@dataclass(kw_only=True)
class Progress(Tally):
    """What the `callback` of `sample` gets after each step.

    Attributes:
        work: How much of the `total` is done.
        total: The method's whole work.
        unit: What those two count, such as `epoch`.
        draws: How many have been made.
        seconds: Spent on inference.
        passes: Over the training rows.
        status: A figure or two of the last step, such as its acceptance rate.
    """

    total: int
    unit: str
    status: dict[str, float] = field(default_factory=dict)


def sample(
    module: nn.Module,
    data: Any,
    method: Method[Any] | None = None,
    prior: Any = None,
    likelihood: Any = None,
    *,
    seed: int = 0,
    start: str | Posterior | None = None,
    row_weights: Any = None,
    callback: Callable[[Progress], object] | None = None,
    device: str | torch.device | None = None,
    max_bytes: int = 500_000_000,
    progress_bar: bool | None = None,
) -> Posterior:
    """Draw from the posterior of a module's weights.

    Nothing is rescaled, so standardise the data, or choose the prior and the noise for its scale.

    Args:
        module: Any network. Its parameters that require a gradient are inferred. It is copied, and
            left as it is.
        data: A pair of inputs and targets, a `Dataset` or a `DataLoader`. The inputs are a tensor
            or an array, or several of them in a tuple or a dict. Classes are numbered from 0.
        method: An object of `bdlrun.methods`, or of your own subclass. None is `Auto()`.
        prior: An object of `bdlrun.priors`, or the `torch.distributions` object of one weight.
            None is `Gaussian(variance="auto")`, which is learned from the rows.
        likelihood: An object of `bdlrun.likelihoods`, or a function from the outputs to the
            target's distribution. None is categorical or Bernoulli for class numbers. For
            quantities it is Gaussian, with a predicted noise if there are two outputs for each,
            and else with a shared one.
        seed: Of all that is random.
        start: `fresh` initialises the weights anew, and `weights` starts from the module's. None
            keeps them if they have been trained. With an earlier `Posterior`, the chains start from
            its draws, and a prior or likelihood that is left out is its own. Give all the rows
            then, both the earlier and the new.
        row_weights: Each row's factor in the log-likelihood, so that 2 is as good as a repeated
            row, and 0 leaves the row out.
        callback: Gets the `Progress` after each step.
        device: Where to compute. None is where the module's parameters are.
        max_bytes: The draws are thinned evenly to fit in so much memory.
        progress_bar: Whether to show one. None shows it on a terminal or in a notebook, once the
            work has taken two seconds.

    Returns:
        The posterior.

    Raises:
        UsageError: For a mistake in the arguments. The message has the remedy.
    """
    method = Auto() if method is None else method
    expected = "an object, made with brackets as in bdlrun.methods.HMC()"
    checks.require(isinstance(method, Method), "method", repr(method), expected)
    checks.require(
        isinstance(seed, int | np.integer) and seed >= 0, "seed", seed, "a whole number from 0"
    )
    with devices.exact_arithmetic(), devices.explained_memory_errors(method), ExitStack() as held:
        rows = assembly.rows_from(data, row_weights)
        problem, origin = problem_of(module, rows, prior, likelihood, start, device)
        held.enter_context(devices.repeatable(problem.device))
        if learned := learned_for(problem, origin, progress_bar):
            origin = replace(origin, prior=learned.fixed(origin.prior))  # type: ignore[arg-type]
            problem = problem.under(origin.prior)  # type: ignore[arg-type]
        bound, tally = method.bind(problem, int(seed)), Tally()
        plan, kept = bound.plan, KeptDraws(bound, max_bytes)

        with showing_progress(method.kind, plan, 0, progress_bar, _SECONDS_BEFORE_A_BAR) as show:

            def after_step(state: Any, step: Step) -> None:
                if step.draws is not None:
                    kept.add(step.draws)
                show(step)
                if callback:
                    callback(
                        Progress(
                            **asdict(tally), total=plan.work, unit=plan.unit, status=step.status
                        )
                    )

            state = run_steps(bound, first_state(bound, tally), tally, after_step)

        report, draws = bound.report(state), kept.all()
        diagnostics, doubts = tally.cost | report.metrics, list(report.warnings)
        diagnostics |= learned.cost if learned else {}
        if plan.is_mcmc:
            diagnostics |= kept.chain_diagnostics()
            doubts += convergence_warnings(diagnostics, plan.chains)
        networks = DrawnNetworks(problem.network, draws.theta, draws.centres, dtype_of(module))
    for doubt in doubts:
        warnings.warn(doubt.text, InferenceWarning, stacklevel=2)
    notes = [*tempering_notes(method), *report.notes, *slower_routes(problem)]
    notes += [learned.note] if learned else []
    likelihood = problem.likelihood.unweighted
    return Posterior(
        networks, likelihood, draws.chains, diagnostics, doubts, notes, origin, parts=rows.parts
    )


def slower_routes(problem: Problem) -> list[Remark]:
    return [
        Remark("slower_route", f"{name} is not used, because {reason}.")
        for name, reason in problem.network.declined.items()
    ]
