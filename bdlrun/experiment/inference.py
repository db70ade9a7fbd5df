"""One run in its folder: draws -> predictive -> metrics."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

from bdlrun.core.devices import repeatable
from bdlrun.core.precision import lacks_hardware_for
from bdlrun.core.remarks import Remark, filed
from bdlrun.core.wording import is_valid_sampler
from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import Setup
from bdlrun.experiment.division import divide
from bdlrun.experiment.learning import prior_table
from bdlrun.experiment.location import ReferenceChoice
from bdlrun.experiment.resources import require_room_for_method
from bdlrun.methods.loop import showing_progress
from bdlrun.methods.tempering import tempering_notes
from bdlrun.runs.assessment import Assessment
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.continuation import continued_state, final_state
from bdlrun.runs.driver import Driver, window_starts
from bdlrun.runs.evaluator import Evaluation, Evaluator
from bdlrun.runs.folder import RunFolder
from bdlrun.runs.outputs import write_outputs
from bdlrun.runs.record import describe_attempt
from bdlrun.runs.result import Result
from bdlrun.runs.store import describe_posterior, finish_posterior
from bdlrun.runs.versions import version_warnings
from bdlrun.sampling import slower_routes
from bdlrun.settings import Config

log = logging.getLogger(__name__)

_TOLD_AT_ONCE = ("accuracy", "rmse", "nll", "coverage", "val_nll")


def infer(
    config: Config,
    setup: Setup,
    reference: ReferenceChoice,
    folder: RunFolder,
    label: str | None = None,
    wait: bool = False,
) -> Result:
    """`label` names it in messages. With `wait`, it waits for a process that has begun it."""
    with repeatable(setup.problem.device) as lacking:
        return _infer(config, setup, reference, folder, label, wait, lacking)


def _infer(
    config: Config,
    setup: Setup,
    reference: ReferenceChoice,
    folder: RunFolder,
    label: str | None,
    wait: bool,
    lacking: list[str],
) -> Result:
    problem, kind, lengths = setup.problem, config.method.kind, config.evaluation.chain_lengths
    earlier = _continued(config, folder)
    versions = [each.record["identity"]["method_version"] for each in (folder, earlier) if each]
    outdated = version_warnings(kind, versions)
    if not config.restart and folder.is_finished():
        for warning in outdated:
            log.warning(warning.text)
        return Result.load(folder.path)
    require_room_for_method(config.method, problem, len(setup.dataset.test))
    if config.restart:  # nothing is deleted for a run whose reference cannot be made
        reference.get(lambda _: {})
    problem.precision = config.precision
    divide(config, problem)
    method = config.method.bind(problem, config.seed)
    plan, size = method.plan, config.evaluation.mixture_size
    evaluator = Evaluator(
        problem, setup.dataset, setup.scorer, setup.ood_inputs, setup.teacher, size
    )
    driver = Driver(
        method,
        evaluator,
        folder.path,
        lengths,
        config.posterior.max_bytes,
        config.checkpoint_seconds,
    )

    with folder.claimed(wait):
        if config.restart and (folder.path / "run.json").exists():
            # Nothing is deleted until all that the new run starts from has been seen to work.
            if earlier:
                final_state(earlier)
            method.step(method.init())
            folder.clear()
        if folder.is_finished():  # by the process that was waited for
            return Result.load(folder.path)
        with folder.recording(asdict(config), describe_attempt(problem.device, plan.execution)):
            slow = lacks_hardware_for(config.precision, problem.device)
            for text in filter(None, (*plan.warnings, slow)):
                log.warning(text)
            assessment = Assessment(
                setup.scorer,
                setup.dataset,
                None if reference.is_own else reference.get(lambda _: {}),
                config.evaluation,
                config.seed,
                folder.path,
                awaits_reference=reference.is_own,
            )
            label = label or getattr(config.method, "name", kind)
            log.info("%s on %s (%s): %s", label, problem.device, plan.execution, folder.path)
            state = driver.resumed_state()
            state = state or (continued_state(earlier, driver) if earlier else driver.fresh_state())
            with showing_progress(label, plan, state.progress.work) as show:
                driver.run(state, assessment, show)

            report = method.report(state.method)
            if learned := setup.learned_prior:
                report.metrics.update(learned.cost)
                report.tables["prior"] = prior_table(learned, setup.dataset.feature_names)
            description = describe_posterior(problem, setup.dataset, config) | {
                "method": kind,
                "probe": asdict(setup.probe) if setup.probe else None,
                "interval": config.evaluation.interval,
                "valid_sampler": is_valid_sampler(report.metrics),
            }
            finish_posterior(folder.path, state.store, description, state.progress.draws)
            if reference.is_own:
                assessment = _with_reference(assessment, state.evaluation, reference, label)
            remarks = setup.remarks + filed("note", "run", slower_routes(problem))
            remarks += filed("note", "method", tempering_notes(method))
            remarks += filed("note", "reference", reference.notes)
            remarks += filed("warning", "method", outdated)
            remarks += filed("warning", "run", map(_unrepeatable, lacking))
            folder.record["thin"] = plan.thin
            write_outputs(folder, state, assessment, report, window_starts(plan, lengths), remarks)
    return Result.load(folder.path)


def _with_reference(
    assessment: Assessment, evaluation: Evaluation, choice: ReferenceChoice, label: str
) -> Assessment:
    """The run's own scores are told first, since its reference may take minutes."""
    predictions = assessment.predictions(evaluation)
    scores = assessment.running_metrics(evaluation, predictions)
    if known := [f"{name} {scores[name]:.4g}" for name in _TOLD_AT_ONCE if name in scores]:
        log.info("%s has finished, with %s.", label, ", ".join(known))
    return replace(assessment, reference=choice.get(assessment.judging(predictions)))


def _continued(config: Config, folder: RunFolder) -> Result | None:
    """The run that this one lengthens. From its first checkpoint on, it can do without."""
    if not config.continue_from:
        return None
    if not Path(config.continue_from).expanduser().exists() and Checkpoints(folder.path).exist():
        return None
    earlier = Result.load(config.continue_from)
    if earlier.record["id"] != folder.record["identity"]["continued_from"]:
        raise UsageError(
            f"{earlier.folder} is not the run that {folder.path} continues. Say where that one "
            "is, with continue_from=RUN."
        )
    return earlier


def _unrepeatable(operation: str) -> Remark:
    text = (
        f"Torch has no repeatable form of this on the device: {operation}. So the same command, or "
        "a resumed run, may give other bits. For equal ones, use device=cpu."
    )
    return Remark("unrepeatable", text)
