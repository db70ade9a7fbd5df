"""Judging predictions that already exist: a run's, or another tool's."""

from dataclasses import dataclass, replace
from pathlib import Path

from bdlrun.core.randomness import derive
from bdlrun.core.wording import counted
from bdlrun.data.references.prediction_checks import few_samples_note
from bdlrun.data.references.predictions import read_predictions
from bdlrun.errors import UsageError
from bdlrun.experiment import computing
from bdlrun.experiment.assembly import Setup, assemble
from bdlrun.experiment.references.choice import choose_reference, kept_reference
from bdlrun.experiment.references.from_run import predictive_of
from bdlrun.experiment.stored_problem import as_stored
from bdlrun.metrics.resolution import DISTANCES, resolution
from bdlrun.metrics.verdict import reference_warnings
from bdlrun.runs.assessment import Assessment, labels_ruled_out
from bdlrun.runs.identity import differences, problem_part
from bdlrun.runs.result import Result
from bdlrun.settings import Config


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    reference: str | None
    notes: list[str]
    warnings: list[str]


def score(path: Path, config: Config) -> Scores:
    """`config` gives the problem and the reference."""
    with computing(config):
        run = Result.load(path) if path.is_dir() else None
        setup = assemble(replace(config, learned=run.config.learned) if run else config)
        config = replace(config, **setup.settled)
        if not (dataset := setup.dataset).has_test_rows:
            raise UsageError("There are no test rows to score. Raise dataset.test_share.")
        if run and run.config.evaluation != config.evaluation:
            raise UsageError(
                f"The scores of {path} on the test targets come from all its draws, so evaluation "
                f"keys cannot change them. Leave them out, or score {path / 'predictions.npz'}."
            )
        values = read_predictions(path if run is None else _predictions_of(run, setup), dataset)
        predictions = setup.scorer.from_values(values)
        if run and setup.scorer.values_name == "samples" and (predictive := predictive_of(run)):
            mixtures = predictive.predictions(setup.scorer, derive(run.seeds[0], "cdfs"))
            predictions = predictions if mixtures.cdfs is None else mixtures
        if run and run.record["reference"]:
            choice = kept_reference(run, config, setup)
        else:
            choice = choose_reference(config, setup, is_wanted=True)
        assessment = Assessment(setup.scorer, dataset, None, config.evaluation, config.seed)
        reference = choice.get(assessment.judging(predictions))

    assessment = replace(assessment, reference=reference)
    notes = [*dataset.notes, *(note.text for note in choice.notes)]
    warnings: list[str] = []
    if run is None:
        metrics = assessment.score(predictions)
        if (rows := len(predictions.uncertainty)) < len(dataset.test):
            notes.append(f"The file covers the first {rows:,} test rows only.")
        warnings += few_samples_note(values, dataset, path)
        if impossible := labels_ruled_out(predictions, dataset.test.targets):
            metrics.pop("nll", None)
            warnings.append(
                f"No NLL: the true class has probability 0 in {counted(impossible, 'row')}. "
                "If the file is rounded, keep more digits."
            )
    else:
        notes += run.target_notes
        # A run's own scores came from all its draws, which its file of samples cannot give.
        metrics = {name: value for name, value in run.metrics.items() if not _is_relative(name)}
        metrics |= assessment.against_reference(predictions)
        warnings = [text for code, text in run.remarks("warning") if code != "poor_reference"]
    if reference is not None:
        metrics |= assessment.about_reference(predictions)
        metrics |= resolution(metrics)
        notes += reference.notes
        warnings += [warning.text for warning in reference_warnings(metrics, setup.scorer.distance)]
    return Scores(metrics, reference.label if reference else None, notes, warnings)


def _is_relative(name: str) -> bool:
    plain = name.removesuffix("_mcse").removesuffix("_bound").removesuffix("_by_samples")
    is_distance = plain.endswith(("agreement", *DISTANCES)) and not name.startswith("floor_")
    return is_distance or name == "resolved" or name.startswith("reference_")


def _predictions_of(run: Result, setup: Setup) -> Path:
    theirs = problem_part(run.record["identity"])
    if changes := differences(theirs, as_stored(setup, theirs, run.folder).identity):
        raise UsageError(
            f"{run.folder} was made for another problem:\n  " + "\n  ".join(changes) + "\n"
            f"Leave those keys out, or score {run.folder / 'predictions.npz'} as a plain file."
        )
    return run.folder / "predictions.npz"
