"""`sample`, and the one loop over a method's steps, which the command uses too."""

import copy
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from bdlrun import checks, priors
from bdlrun.compute import devices
from bdlrun.compute.clock import collecting_uncounted
from bdlrun.core import assembly
from bdlrun.core.problem import Problem
from bdlrun.core.rows import Rows
from bdlrun.errors import InferenceWarning, UsageError
from bdlrun.kernels.timing import compiling_uncounted
from bdlrun.methods import Auto, Method, Plan, Step, empirical_bayes
from bdlrun.methods.kept_draws import KeptDraws
from bdlrun.methods.tempering import tempering_notes
from bdlrun.metrics.diagnostics import convergence_warnings
from bdlrun.network.drawn import DrawnNetworks, dtype_of
from bdlrun.network.probe import describe_rows
from bdlrun.network.weights import inferred
from bdlrun.posterior import Origin, Posterior
from bdlrun.text.remarks import Remark

_SECONDS_BEFORE_A_BAR = 2.0


@dataclass
class Tally:
    """What a run has done so far, and what that cost."""

    work: int = 0
    draws: int = 0
    # Of inference alone: no compiling, scoring or storing.
    seconds: float = 0.0
    passes: float = 0.0

    @property
    def cost(self) -> dict[str, float]:
        return {"draws": self.draws, "seconds": self.seconds, "passes": self.passes}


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


def first_state(method: Method[Any], tally: Tally) -> Any:
    method.problem.draw_augmentation(method.seed)
    with _timed(tally, method.problem.device):
        return method.init()


def run_steps(
    method: Method[Any], state: Any, tally: Tally, callback: Callable[[Any, Step], object]
) -> Any:
    """Steps until the plan's work is done. `callback` gets the new state and the step."""
    problem = method.problem
    while tally.work < method.plan.work:
        rows_before = problem.rows_seen
        problem.draw_augmentation(method.seed, tally.work)
        with _timed(tally, problem.device):
            state, step = method.step(state)
        tally.work += step.work
        tally.passes += (problem.rows_seen - rows_before) / problem.rows
        tally.draws += 0 if step.draws is None else len(step.draws.theta)
        callback(state, step)
    return state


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
    """A progress bar, and the function that advances it."""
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


def slower_routes(problem: Problem) -> list[Remark]:
    return [
        Remark("slower_route", f"{name} is not used, because {reason}.")
        for name, reason in problem.network.declined.items()
    ]


def learned_for(
    problem: Problem, origin: Origin, progress_bar: bool | None = None
) -> empirical_bayes.Learned | None:
    assert origin.prior is not None
    if not empirical_bayes.is_open(problem, origin.prior):
        return None
    is_noise_open = origin.likelihood.noise_std == "auto"
    return empirical_bayes.learn(problem, origin.prior, is_noise_open, progress_bar)


def problem_of(
    given: nn.Module, rows: Rows, prior: Any, likelihood: Any, start: Any, device: Any
) -> tuple[Problem, Origin]:
    earlier = start if isinstance(start, Posterior) else None
    if earlier is None:
        is_known = start is None or (
            isinstance(start, str) and start in ("auto", "fresh", "weights")
        )
        checks.require(is_known, "start", start, "fresh, weights or an earlier Posterior")
    else:
        prior, likelihood = _as_before(earlier, prior, likelihood)
    prior = priors.Gaussian(variance="auto") if prior is None else priors.Custom.of_any(prior)

    module, outputs = assembly.adopted(given, rows)
    rows = assembly.with_class_numbers(rows, outputs, likelihood)
    chosen, classes = assembly.likelihood_for(rows, outputs, likelihood)
    # The posterior keeps them, and the caller may go on to change theirs.
    prior, chosen = copy.copy(prior), copy.copy(chosen)
    bound = chosen.for_targets(classes, rows.target_count, outputs)
    rows = replace(rows, targets=assembly.checked_targets(rows, bound, classes, outputs))
    assembly.check_outputs(module, rows, bound)
    if start in (None, "auto"):
        start = "weights" if assembly.is_trained(module, rows, bound, classes) else "fresh"

    place = devices.resolve_device(next(given.parameters()).device if device is None else device)
    kept = frozenset(inferred(module) if start == "weights" else ())
    problem = Problem.build(rows, module, prior, bound, place, kept)
    if earlier is not None:
        problem.starts = _starts_from(earlier, problem)
    some = rows.scaled(rows.inputs[:: max(1, rows.inputs.size // 2_000_000)])
    described = describe_rows(some, parts=rows.parts) | {"dtype": some.dtype.name}
    origin = Origin(
        prior=prior, likelihood=chosen, classes=classes, targets=rows.target_count, rows=described
    )
    return problem, origin


def _as_before(earlier: Posterior, prior: Any, likelihood: Any) -> tuple[Any, Any]:
    if earlier.origin is None:
        raise UsageError(
            "start is a run's posterior, whose network saw standardised data. Give a posterior of "
            "bdlrun.sample, or lengthen the run with continue_from."
        )
    if prior is None and earlier.origin.prior is None:
        raise UsageError("The earlier posterior had a prior of your own. Give it as prior=.")
    return (
        earlier.origin.prior if prior is None else prior,
        earlier.origin.likelihood if likelihood is None else likelihood,
    )


def _starts_from(earlier: Posterior, problem: Problem) -> Tensor:
    """Each chain's last draw, and then the others in a fixed random order."""
    networks = earlier.networks
    if networks.slots != problem.network.slots:
        raise UsageError(
            "The earlier posterior has other parameters than this module and likelihood. Give the "
            "same module, with the same layers frozen, or leave start out."
        )
    last = list({chain: position for position, chain in enumerate(earlier.chains)}.values())
    others = np.random.default_rng(0).permutation(np.setdiff1d(range(len(earlier)), last))
    # Laplace's draws fit only through the linearised network, and its centres through the module.
    theta = networks.theta if networks.centres is None else networks.centres
    return theta[[*last, *others[:1000].tolist()]].to(problem.device, torch.float32)
