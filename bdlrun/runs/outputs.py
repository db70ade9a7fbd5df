"""Writing a finished run's metrics, predictions and tables."""

import io
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bdlrun.data.dataset import Dataset
from bdlrun.evaluation.diagnostics import convergence_warnings
from bdlrun.evaluation.evaluator import Evaluation
from bdlrun.evaluation.judge import Judge
from bdlrun.evaluation.predictions import ClassPredictions, Predictions
from bdlrun.methods.base import Report, Table
from bdlrun.runs.driver import RunState
from bdlrun.runs.files import write_atomically, write_csv, write_json
from bdlrun.runs.folder import RunFolder
from bdlrun.wording import NOT_VALID, THINNED, is_valid_sampler

# JSON has no infinity, which is the R-hat of chains that stand still in different places.
_LARGEST_RHAT = 1e6
_NO_SCORE = "No score for chain lengths"


def with_chain_lengths(
    report: Report, state: RunState, judge: Judge, starts: dict[int, int]
) -> Report:
    kept = {n: s for n, s in starts.items() if s in state.evaluation.predictives["test"].starts}
    missing = sorted(set(judge.settings.chain_lengths) - set(kept))
    note = f"{_NO_SCORE} {missing}: each must span from one draw to all that this run made itself."
    label = {} if is_valid_sampler(report.metrics) else {"note": NOT_VALID}
    rows = [row | label for row in judge.by_chain_length(state.evaluation, kept)]
    return replace(
        report,
        tables=report.tables | ({"chain_length": rows} if rows else {}),
        notes=report.notes + ((note,) if missing else ()),
    )


def write_outputs(folder: RunFolder, state: RunState, judge: Judge, report: Report) -> None:
    """The status is written last, so that a finished run is a whole one."""
    evaluation, progress, reference = state.evaluation, state.progress, judge.reference
    metrics = judge.final_metrics(evaluation) | progress.cost | report.metrics
    metrics["stored_draws"] = state.store.draws
    chains = evaluation.predictives["test"].counts.shape[1]
    warnings = [*report.warnings, *judge.reference_warnings(metrics)]
    notes = [*judge.dataset.notes, *(reference.notes if reference else ()), *report.notes]
    if state.store.draws < progress.draws:
        notes.append(
            f"All {progress.draws:,} draws count in the metrics. {THINNED}, "
            f"{state.store.draws:,} of them are stored."
        )
    tables = dict(report.tables)
    tables["curve"] = [point for point in progress.curve if point["draws"] < progress.draws]
    tables["curve"].append(progress.cost | judge.running_metrics(evaluation))
    if evaluation.traces:
        warnings += convergence_warnings(metrics, chains)
        tables["trace"] = _trace_table(evaluation)

    for name, rows in tables.items():
        write_csv(folder.path / f"{name}.csv", rows)
    arrays = _prediction_arrays(judge.predictions(evaluation), judge.dataset)
    _write_arrays(folder.path / "predictions.npz", arrays)
    if reference:
        # A pool is scored against this copy, on a machine that may never have had the original.
        _write_arrays(folder.path / "reference.npz", {"values": reference.values})
        folder.record |= {
            "reference_notes": reference.notes,
            "reference_quality": reference.quality,
        }
    metrics |= {name: min(v, _LARGEST_RHAT) for name, v in metrics.items() if "rhat" in name}
    write_json(folder.path / "metrics.json", {n: v for n, v in metrics.items() if math.isfinite(v)})
    folder.update(
        status="finished",
        chains=chains,
        reference=reference.label if reference else None,
        notes=list(dict.fromkeys(notes)),
        warnings=warnings,
        # What still holds when the draws are pooled with others.
        method_notes=[note for note in report.notes if not note.startswith(_NO_SCORE)],
        method_warnings=report.warnings,
        continued_at=progress.continued_at,
    )


def _write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_atomically(path, content.getvalue())


def _trace_table(evaluation: Evaluation) -> Table:
    trace = evaluation.traces["log_likelihood"]
    return [
        {"chain": chain, "draw": slot * trace.stride, "log_likelihood": value}
        for chain, filled in enumerate(trace.filled)
        for slot, value in enumerate(trace.values[chain, :filled].tolist())
    ]


def _prediction_arrays(predictions: Predictions, dataset: Dataset) -> dict[str, np.ndarray]:
    arrays = {} if dataset.test.targets is None else {"targets": dataset.test.targets}
    scaling = dataset.target_scaling
    if isinstance(predictions, ClassPredictions):
        arrays["probs"] = predictions.probs
    else:
        arrays["mean"] = scaling.undo(predictions.mean)
        arrays["std"] = np.sqrt(predictions.uncertainty) * scaling.std
        arrays["samples"] = scaling.undo(predictions.samples.astype(float))
    unit = 1.0 if isinstance(predictions, ClassPredictions) else scaling.std**2
    parts = {"data": predictions.data_uncertainty, "model": predictions.model_uncertainty}
    return arrays | {f"{n}_uncertainty": p * unit for n, p in parts.items() if p is not None}
