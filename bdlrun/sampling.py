"""`sample`: from a module and its data to a posterior."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun import checks
from bdlrun.core import devices
from bdlrun.core.network.factor import Factor
from bdlrun.core.network.probe import describe_rows
from bdlrun.core.network.weights import inferred
from bdlrun.core.remarks import Remark
from bdlrun.errors import InferenceWarning, UsageError
from bdlrun.given_data import builder_for, copy_as_given, read_rows
from bdlrun.likelihoods.elements import for_prediction
from bdlrun.methods import Auto, Method, Step
from bdlrun.methods.base import tempering_notes
from bdlrun.methods.kept_draws import KeptDraws
from bdlrun.methods.loop import Tally, first_state, run_steps, showing_progress
from bdlrun.metrics.diagnostics import convergence_warnings, notes_on_unmixed_chains
from bdlrun.metrics.traces import TRACE_LENGTH, Tracer, diagnostics_of
from bdlrun.posterior import ModelSpec, Posterior, dtype_of
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.problem import Problem
from bdlrun.problem_builder import UNUSED, ProblemBuilder, note_on_inferred
from bdlrun.python_remedies import PythonRemedies
from bdlrun.scale_check import require_workable_scale

log = logging.getLogger(__name__)

# Work that ends sooner than this shows no progress bar.
_SECONDS_BEFORE_A_BAR = 2.0
# By default, the draws are thinned to fit in this much memory.
_MAX_BYTES = 500_000_000
# R-hat is taken of the predictions for this many rows. More would slow a small problem down.
_TRACED_ROWS = 32
# The log-likelihood is traced on few enough rows to add this fraction to the method's passes,
_TRACING_FRACTION = 0.05
# but on at least this many.
_FEWEST_FITTED_ROWS = 200
# Besides each chain's last draw, an earlier posterior gives this many starts to further chains.
_OTHER_STARTS = 1000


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
    factor: Callable[[nn.Module], Tensor] | None = None,
    callback: Callable[[Progress], object] | None = None,
    device: str | torch.device | None = None,
    max_bytes: int = _MAX_BYTES,
    progress_bar: bool | None = None,
) -> Posterior:
    """Draw from the posterior of a module's weights.

    Nothing is rescaled. If the prior is left to bdlrun and the scale of the data keeps the module
    from fitting it, the call stops and says what to standardise.

    Args:
        module: Any network. Its parameters that require a gradient are inferred. It is copied, and
            left as it is.
        data: A pair of inputs and targets, a `Dataset` or a `DataLoader`. The inputs are a tensor
            or an array, or several of them in a tuple or a dict. Classes are numbered from 0.
            The targets may have a class or a quantity for each pixel, token or step, in the shapes
            of torch's losses. The class -100 and the quantity NaN are then left out.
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
            its draws, and a prior or likelihood that is left out is as that call gave it, so a
            prior that it learned is learned again. If held-out rows then prefer a start from wide
            weights, the chains take that instead. Give all the rows, both the earlier and the new.
        row_weights: Each row's factor in the log-likelihood, so that 2 is as good as a repeated
            row, and 0 leaves the row out.
        factor: A function of the module, whose value is added to the log-posterior, such as minus
            the squared residual of a differential equation. It gets a copy of the module with one
            chain's weights, which it may differentiate with `create_graph=True`.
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
    earlier = start if isinstance(start, Posterior) else None
    if earlier is None:
        is_known = isinstance(start, str | None) and start in (None, "auto", "fresh", "weights")
        checks.require(is_known, "start", start, "fresh, weights or an earlier Posterior")
    else:
        prior, likelihood = _model_as_before(earlier, prior, likelihood)
        if factor is None and earlier.origin and earlier.origin.has_factor:
            raise UsageError(
                "The earlier posterior had a factor. Give it as factor=. To go on without it, load "
                "a draw's weights into the module and give start='weights'."
            )
    with (
        PythonRemedies(method, prior, likelihood).rewording_errors(),
        devices.exact_arithmetic(),
        devices.explained_memory_errors(method or Auto()),
    ):
        rows, preprocessor = read_rows(data, row_weights)
        weights = "fresh" if isinstance(start, Posterior) else start or "auto"
        builder = builder_for(module, rows, prior, likelihood, weights, device)
        if factor is not None:
            as_given = copy_as_given(module, rows, dtype_of(module))
            builder.add_factor(Factor.of(factor, as_given, builder.draft.network))
    model = builder.model
    if len(inferred(model.module)) < len(inferred(module)):  # as for layers under no_grad
        builder.model = replace(model, notes=[note_on_inferred(model.module), *model.notes])
    for note in model.notes:
        # Other notes wait in the posterior, but this one may tell of a slip in the module.
        if note.code == UNUSED:
            log.warning("%s", note.text)
    starts = None if earlier is None else _starts_from(earlier, builder.draft)
    if earlier is not None and not (preprocessor.feature_names or preprocessor.part_columns):
        # Rows without names have the columns that the earlier rows had.
        names, columns = earlier.preprocessor.feature_names, earlier.preprocessor.part_columns
        preprocessor = replace(preprocessor, feature_names=names, part_columns=columns)
    return sample_problem(
        builder,
        preprocessor,
        method,
        seed,
        dtype_of(module),
        callback,
        max_bytes,
        progress_bar,
        starts,
    )


def sample_problem(
    builder: ProblemBuilder,
    preprocessor: Preprocessor,
    method: Method[Any] | None,
    seed: int,
    dtype: torch.dtype,
    callback: Callable[[Progress], object] | None = None,
    max_bytes: int = _MAX_BYTES,
    progress_bar: bool | None = None,
    starts: Tensor | None = None,
) -> Posterior:
    """Learns what the problem leaves open, and runs the method. The posterior gets this `dtype`."""
    method = Auto() if method is None else method
    expected = "an object, made with brackets as in bdlrun.methods.HMC()"
    checks.require(isinstance(method, Method), "method", repr(method), expected)
    checks.require(
        isinstance(seed, int | np.integer) and seed >= 0, "seed", seed, "a whole number from 0"
    )
    remedies = PythonRemedies(method, builder.prior, builder.model.likelihood.of_one_target)
    with (
        remedies.rewording_errors(),
        devices.exact_arithmetic(),
        devices.explained_memory_errors(method),
        devices.repeatable(builder.device),
    ):
        builder.require_gradient_for(method.kind)
        choices = builder.learn(progress_bar)
        require_workable_scale(builder, choices)
        problem = builder.build(choices)
        # If only a wide start fits these rows, an earlier posterior's draws may be stuck too.
        if starts is not None and not problem.starts_wide:
            problem = replace(problem, starts=starts)
        bound = method.bind(problem, int(seed))
        kept = KeptDraws(bound, max_bytes)
        state, tally = _run(bound, kept, callback, progress_bar)
        report, draws = bound.report(state), kept.all()

        diagnostics = tally.cost | report.metrics | choices.cost
        doubts = [*choices.warnings, *report.warnings]
        notes = [*tempering_notes(method), *report.notes, *slower_routes(problem), *choices.notes]
        notes += builder.model.notes
        if bound.plan.is_mcmc:
            chains = bound.plan.chains
            diagnostics |= _chain_diagnostics(problem, kept, tally.passes)
            if method.judges_itself:
                notes += notes_on_unmixed_chains(diagnostics, chains)
            else:
                doubts += convergence_warnings(diagnostics, chains, method.key_to_run_longer)
        rows = builder.rows
        example = rows.example_for_a_probe()
        origin = ModelSpec(
            prior=builder.fixed_prior(choices),
            likelihood=builder.chosen_likelihood(choices),
            given_prior=builder.prior,
            given_likelihood=builder.model.chosen_likelihood,
            classes=builder.model.classes,
            targets=rows.target_count,
            has_factor=problem.factor is not None,
            rows=describe_rows(example, parts=rows.parts) | {"dtype": example.dtype.name},
        )
        posterior = Posterior(
            problem.network.for_prediction(draws.centres is not None, dtype),
            draws,
            for_prediction(problem.likelihood),
            preprocessor,
            diagnostics=diagnostics,
            warnings=remedies.reworded(doubts),
            notes=remedies.reworded(notes),
            candidates=choices.candidates,
            origin=origin,
        )
    for doubt in posterior.warnings:
        warnings.warn(doubt.text, InferenceWarning, stacklevel=3)
    return posterior


def _run(
    method: Method[Any],
    kept: KeptDraws,
    callback: Callable[[Progress], object] | None,
    progress_bar: bool | None,
) -> tuple[Any, Tally]:
    """Takes all the method's steps, and gives its last state and what it has cost."""
    plan, tally = method.plan, Tally()
    with showing_progress(method.kind, plan, 0, progress_bar, _SECONDS_BEFORE_A_BAR) as show:

        def after_step(state: Any, step: Step) -> None:
            if step.draws is not None:
                kept.add(step.draws)
            show(step)
            if callback:
                done = asdict(tally)
                callback(Progress(**done, total=plan.work, unit=plan.unit, status=step.status))

        return run_steps(method, first_state(method, tally), tally, after_step), tally


def _chain_diagnostics(problem: Problem, kept: KeptDraws, passes: float) -> dict[str, float]:
    """Gives R-hat and ESS. There are no test rows, so the predictions are for training rows."""
    chains = kept.side_by_side(TRACE_LENGTH)
    if not chains.numel():
        return {}
    affordable = _TRACING_FRACTION * passes * problem.rows / (len(chains) * chains.shape[1])
    tracer = Tracer(
        problem,
        problem.inputs,
        _TRACED_ROWS,
        targets=problem.likelihood.without_weights(problem.targets),
        most_fitted_rows=max(_FEWEST_FITTED_ROWS, int(affordable)),
    )
    by_chain = [tracer.values(theta) for theta in chains]
    traces = {name: np.stack([values[name] for values in by_chain]) for name in tracer.shapes}
    return diagnostics_of(problem.likelihood, traces)


def slower_routes(problem: Problem) -> list[Remark]:
    return [
        Remark("slower_route", f"{name} is not used, because {reason}.")
        for name, reason in problem.network.declined.items()
    ]


def _model_as_before(earlier: Posterior, prior: Any, likelihood: Any) -> tuple[Any, Any]:
    """Fills in a prior or a likelihood that was left out as the earlier call gave it.

    So whatever that call left open is settled again, for the rows that there are now.
    """
    if earlier.origin is None:
        raise UsageError(
            "start is a run's posterior, whose network saw standardised data. Give a posterior of "
            "bdlrun.sample, or lengthen the run with continue_from."
        )
    if prior is None and earlier.origin.prior is None:
        raise UsageError("The earlier posterior had a prior of your own. Give it as prior=.")
    return (
        earlier.origin.given_prior if prior is None else prior,
        earlier.origin.given_likelihood if likelihood is None else likelihood,
    )


def _starts_from(earlier: Posterior, problem: Problem) -> Tensor:
    """Gives each chain's last draw, and then the others in a fixed random order."""
    if earlier.network.slots != problem.network.slots:
        raise UsageError(
            "The earlier posterior has other parameters than this module and likelihood. Give the "
            "same module, with the same layers frozen, or leave start out."
        )
    last = list({chain: position for position, chain in enumerate(earlier.chains)}.values())
    others = np.random.default_rng(0).permutation(np.setdiff1d(range(len(earlier)), last))
    # Laplace's draws fit only through the linearised network, and its centres through the module.
    theta = earlier.theta if earlier.centres is None else earlier.centres
    return theta[[*last, *others[:_OTHER_STARTS].tolist()]].to(problem.device, torch.float32)
