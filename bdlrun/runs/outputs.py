"""Writing a finished run's metrics, predictions and tables."""

import math
from collections.abc import Sequence

import numpy as np

from bdlrun.core.large_arrays import write_npz
from bdlrun.core.remarks import Filed, Remark, filed
from bdlrun.core.wording import NOT_VALID, is_valid_sampler
from bdlrun.methods.base import Report, Table
from bdlrun.metrics.diagnostics import convergence_warnings
from bdlrun.metrics.predictions import Predictions
from bdlrun.metrics.resolution import resolution
from bdlrun.metrics.verdict import reference_warnings
from bdlrun.runs.assessment import Assessment
from bdlrun.runs.driver import RunState
from bdlrun.runs.evaluator import Evaluation
from bdlrun.runs.files import write_csv, write_json
from bdlrun.runs.folder import RunFolder


def write_outputs(
    folder: RunFolder,
    state: RunState,
    assessment: Assessment,
    report: Report,
    window_starts: dict[int, int],
    remarks: Sequence[Filed] = (),
) -> None:
    """The status is written last, so that a finished run is a whole one."""
    evaluation, progress, reference = state.evaluation, state.progress, assessment.reference
    test = assessment.predictions(evaluation)
    scores = assessment.running_metrics(evaluation, test)
    metrics = scores | assessment.final_metrics(evaluation, test) | progress.cost | report.metrics
    metrics |= resolution(metrics) | {"stored_draws": state.store.draws}
    chains = evaluation.predictives["test"].chains
    warnings, notes = reference_warnings(metrics, assessment.scorer.distance), []
    warnings += assessment.coverage_warnings(metrics)
    tables = dict(report.tables)

    starts = {n: s for n, s in window_starts.items() if s in evaluation.predictives["test"].starts}
    if missing := sorted(set(assessment.settings.chain_lengths) - set(starts)):
        text = (
            f"No score for chain lengths {missing}: each must span from one draw to all that this "
            "run made itself."
        )
        notes.append(Remark("chain_lengths", text))
    if starts:
        label = {} if is_valid_sampler(metrics) else {"note": NOT_VALID}
        rows = assessment.by_chain_length(evaluation, starts)
        tables["chain_length"] = [row | label for row in rows]
    if state.store.draws < progress.draws:
        text = (
            f"All {progress.draws:,} draws count in the metrics. To stay within "
            f"posterior.max_bytes, {state.store.draws:,} of them are stored."
        )
        notes.append(Remark("thinned", text))
    tables["curve"] = [
        point | assessment.distances_of_sketch(progress.sketches.get(str(number)))
        for number, point in enumerate(progress.curve)
        if point["draws"] < progress.draws
    ]
    tables["curve"].append(progress.cost | scores)
    if evaluation.traces:
        warnings += convergence_warnings(metrics, chains)
        tables["trace"] = _trace_table(evaluation)

    for name, rows in tables.items():
        write_csv(folder.path / f"{name}.csv", rows)
    if parts := assessment.dataset.row_parts:
        write_csv(folder.path / "split.csv", ({"row": r, "part": p} for r, p in parts.items()))
    write_npz(folder.path / "predictions.npz", _prediction_arrays(test, assessment))
    if reference:
        # A pool is scored against this copy, on a machine that may never have had the original.
        write_npz(folder.path / "reference.npz", reference.arrays())
        folder.record["reference_quality"] = reference.quality
    write_json(folder.path / "metrics.json", {n: v for n, v in metrics.items() if math.isfinite(v)})
    caveats = reference.notes if reference else ()
    remarks = [
        *filed("note", "data", (Remark("description", t) for t in assessment.dataset.notes)),
        *filed("note", "reference", (Remark("caveat", text) for text in caveats)),
        *remarks,
        *filed("note", "method", report.notes),
        *filed("note", "run", notes),
        *filed("warning", "method", report.warnings),
        *filed("warning", "run", warnings),
    ]
    folder.update(
        status="finished",
        chains=chains,
        reference=reference.label if reference else None,
        notes=[each["text"] for each in remarks if each["level"] == "note"],
        warnings=[each["text"] for each in remarks if each["level"] == "warning"],
        remarks=remarks,
        tables=list(tables),
        continued_at=progress.continued_at,
    )


def _trace_table(evaluation: Evaluation) -> Table:
    trace = evaluation.traces["log_likelihood"]
    return [
        {"chain": chain, "draw": slot * trace.stride, "log_likelihood": value}
        for chain, filled in enumerate(trace.filled)
        for slot, value in enumerate(trace.values[chain, :filled].tolist())
    ]


def _prediction_arrays(predictions: Predictions, assessment: Assessment) -> dict[str, np.ndarray]:
    scorer, targets = assessment.scorer, assessment.dataset.test.targets
    targets = None if assessment.settings.hide_test_scores else targets
    if not assessment.dataset.has_test_rows:
        return {name: values[:0] for name, values in scorer.stored(predictions).items()}
    return ({} if targets is None else {"targets": targets}) | scorer.stored(predictions)
