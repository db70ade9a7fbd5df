"""A finished run as the reference that other runs are judged against."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from bdlrun.core.randomness import derive
from bdlrun.data import Dataset, Reference
from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import ConfiguredProblem
from bdlrun.experiment.identification import problem_differences
from bdlrun.metrics.diagnostics import as_reference
from bdlrun.metrics.predictive import RunningPredictive
from bdlrun.metrics.scorer import Metrics
from bdlrun.runs.chain_errors import chain_values, noise_floor
from bdlrun.runs.continuation import final_state
from bdlrun.runs.evaluator import Evaluation
from bdlrun.runs.identity import array_digest
from bdlrun.runs.result import Result

PARTLY_KNOWN_ERROR = (
    "The reference's own error is not fully known: that takes two longer chains or more."
)
# No setting of the evaluation changes these scores, so they hold for any run that is judged.
_OWN_SCORES = ("accuracy", "rmse", "nll")
# The verdict on the reference, and its own scores, already say what these warnings would.
_REDUNDANT_WARNINGS = ("no_rhat", "high_rhat", "low_ess", "low_coverage")


def from_run(run: Result, setup: ConfiguredProblem, label: str) -> Reference:
    """Returns the run's test predictions, with all that is known of their error."""
    scorer = setup.scorer
    values = _test_predictions(run, setup.dataset, scorer.values_name)
    notes, metrics = not_comparable(problem_differences(run, setup)), run.metrics
    chains, cdfs = None, None
    if not notes and (predictive := predictive_of(run)):
        cdfs = predictive.predictions(scorer, derive(run.seeds[0], "cdfs")).cdfs
        if run.record["chains"] > 1:
            chains = chain_values(scorer, predictive, run.seeds[0])
            # An ensemble stores no floor, and a stored one may be between samples.
            metrics = metrics | noise_floor(scorer, predictive)
    quality = own_quality(metrics) | as_reference(metrics)
    if (method := run.record["identity"]["method.kind"]) != "hmc":
        notes += (f"The reference was made by {method}, not by HMC.",)
    if chains is None or (run.table("trace") and "reference_rhat" not in quality):
        notes += (PARTLY_KNOWN_ERROR,)
    return Reference(
        label=label,
        identity=f"run:{array_digest(values)}",
        values=values,
        cdfs=cdfs,
        quality=quality,
        chains=chains,
        notes=(*notes, *passed_on_warnings(run)),
    )


def own_quality(metrics: Metrics) -> Metrics:
    """Returns a reference's own scores and noise floors, named as a judged run reports them."""
    return {
        f"reference_{name}": value
        for name, value in metrics.items()
        if name in _OWN_SCORES or name.startswith("floor_")
    }


def passed_on_warnings(run: Result, leave_out: Collection[str] = ()) -> list[str]:
    """Returns the warnings of a reference's run, as notes for the runs that it judges."""
    return [
        f"A warning of the reference's own run: {text}"
        for code, text in run.remarks("warning")
        if code not in (*_REDUNDANT_WARNINGS, *leave_out)
    ]


def evaluation_of(run: Result) -> Evaluation:
    return Evaluation.from_saved(final_state(run)["evaluation"])


def predictive_of(run: Result) -> RunningPredictive | None:
    """Returns the running predictive of the test rows, unless the run's checkpoints are gone."""
    with suppress(UsageError):
        return evaluation_of(run).predictives["test"]
    return None


def not_comparable(mismatches: list[str]) -> tuple[str, ...]:
    """Returns a note that the reference is for another problem, if anything differs."""
    if not mismatches:
        return ()
    return (f"Not comparable: the reference is for another problem ({'; '.join(mismatches)}).",)


def _test_predictions(run: Result, dataset: Dataset, values_name: str) -> np.ndarray:
    """Returns the run's probabilities or samples, which must be for this dataset's test rows."""
    has_same_inputs = run.record["test_inputs_sha256"] == array_digest(dataset.test.inputs)
    if not has_same_inputs or run.record["task"] != dataset.task:
        raise UsageError(
            f"The run {run.folder} predicts other test rows than this one. Choose a reference "
            "made with the same dataset, split and dataset.seed."
        )
    values = run.stored_predictions()[values_name]
    several = (dataset.preprocessor.target_count,) if dataset.target_names else ()
    has_other_elements = False
    if dataset.preprocessor.element_shape or "positions" in run.stored_predictions():
        positions = run.stored_predictions().get("positions", ())
        has_other_elements = not np.array_equal(positions, dataset.scored_positions)
    if values.shape[1:-1] != several or has_other_elements:
        raise UsageError(f"The run {run.folder} has other targets than this one. Choose another.")
    if dataset.class_names and values.shape[-1] != len(dataset.class_names):
        raise UsageError(
            f"The run {run.folder} has other classes than this one. Choose another reference."
        )
    return values
