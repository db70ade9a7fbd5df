"""A finished run as what other runs are judged against."""

from contextlib import suppress

from bdlrun.core.randomness import derive
from bdlrun.data import Reference
from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import Setup
from bdlrun.experiment.stored_problem import as_stored
from bdlrun.metrics.diagnostics import as_reference
from bdlrun.metrics.predictive import RunningPredictive
from bdlrun.runs.chain_errors import chain_values, floor
from bdlrun.runs.continuation import final_state
from bdlrun.runs.evaluator import Evaluation
from bdlrun.runs.identity import array_digest, differences, problem_part
from bdlrun.runs.result import Result

# Scores that no setting of the evaluation changes.
OWN_SCORES = ("accuracy", "rmse", "nll")
# The verdict on the reference, and its own scores, say these.
_NOT_PASSED_ON = ("no_rhat", "high_rhat", "low_ess", "low_coverage")
_PARTLY_KNOWN = (
    "The reference's own error is not fully known: that takes two longer chains or more."
)


def from_run(run: Result, setup: Setup, label: str) -> Reference:
    dataset = setup.dataset
    if not _has_same_rows(run, setup):
        raise UsageError(
            f"The run {run.folder} predicts other test rows than this one. Choose a reference "
            "made with the same dataset, split and dataset.seed."
        )
    values = run.stored_predictions()[setup.scorer.values_name]
    if values.shape[1:-1] != ((dataset.preprocessor.target_count,) if dataset.target_names else ()):
        raise UsageError(f"The run {run.folder} has other targets than this one. Choose another.")
    if dataset.class_names and values.shape[-1] != len(dataset.class_names):
        raise UsageError(
            f"The run {run.folder} has other classes than this one. Choose another reference."
        )
    theirs = problem_part(run.record["identity"])
    ours = as_stored(setup, theirs, run.folder).identity
    notes, metrics = not_comparable(differences(theirs, ours)), run.metrics
    chains, cdfs = None, None
    if not notes and (predictive := predictive_of(run)):
        cdfs = predictive.predictions(setup.scorer, derive(run.seeds[0], "cdfs")).cdfs
        if run.record["chains"] > 1:
            chains = chain_values(setup.scorer, predictive, run.seeds[0])
            # Only a Markov chain has a floor of its own, and it may be of another form.
            metrics = metrics | floor(setup.scorer, predictive)
    kept = [name for name in metrics if name in OWN_SCORES or name.startswith("floor_")]
    quality = {f"reference_{name}": metrics[name] for name in kept} | as_reference(metrics)
    if (method := run.record["identity"]["method.kind"]) != "hmc":
        notes += (f"The reference was made by {method}, not by HMC.",)
    if chains is None or (run.table("trace") and "reference_rhat" not in quality):
        notes += (_PARTLY_KNOWN,)
    warnings = (text for code, text in run.remarks("warning") if code not in _NOT_PASSED_ON)
    return Reference(
        label=label,
        identity=f"run:{array_digest(values)}",
        values=values,
        cdfs=cdfs,
        quality=quality,
        chains=chains,
        notes=(*notes, *(f"Of the reference: {text}" for text in warnings)),
    )


def evaluation_of(run: Result) -> Evaluation:
    return Evaluation.from_saved(final_state(run)["evaluation"])


def predictive_of(run: Result) -> RunningPredictive | None:
    """On the test rows. A run still serves without its checkpoints, by its samples."""
    with suppress(UsageError):
        return evaluation_of(run).predictives["test"]
    return None


def not_comparable(mismatches: list[str]) -> tuple[str, ...]:
    if not mismatches:
        return ()
    return (f"Not comparable: the reference is for another problem ({'; '.join(mismatches)}).",)


def _has_same_rows(run: Result, setup: Setup) -> bool:
    dataset, record = setup.dataset, run.record
    return (record["test_inputs_sha256"], record["task"]) == (
        array_digest(dataset.test.inputs),
        dataset.task,
    )
