"""The cost curves of several methods, as a table and as one page that needs no other file."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bdlrun.core.atomic_files import write_atomically
from bdlrun.core.wording import labelled
from bdlrun.metrics import classification, regression
from bdlrun.metrics.resolution import reference_error
from bdlrun.reporting.figures import methods
from bdlrun.reporting.figures.canvas import to_svg
from bdlrun.reporting.report.metric_meanings import inline_title
from bdlrun.reporting.report.page import rendered
from bdlrun.reporting.report.panel import Panel
from bdlrun.reporting.tables.comparison import Comparison, Row
from bdlrun.reporting.tables.formats import Cell, grid
from bdlrun.reporting.tables.notes import label, limits_of, notes_under, warnings_under
from bdlrun.reporting.tables.summary import Summary
from bdlrun.reporting.tables.summary_formats import summary_grid, summary_notes
from bdlrun.runs.files import write_csv

_MOST_PROBLEMS_DRAWN, _POINTS, _BINS, _FEWEST_IN_A_BIN = 6, 40, 10, 10


def write_comparison(
    comparisons: list[Comparison],
    summary: Summary,
    verdict: str,
    failures: Sequence[str],
    folder: Path,
    overview: tuple[dict[str, list[list[str]]], list[str]] | None = None,
) -> None:
    """An `overview`, of tables by their titles and of notes, replaces the summary's."""
    comparisons = [each for each in comparisons if not each.spans_problems]
    write_csv(folder / "curves.csv", (point for each in comparisons for point in _points(each)))
    # Of a dataset with folds, the first stands for all.
    firsts = {entries[0].runs[0].folder for entries in summary.by_dataset}
    drawn = [each for each in comparisons if firsts & {run.folder for run in each.runs}]
    drawn = drawn if overview else drawn[:_MOST_PROBLEMS_DRAWN]
    sections = [_section(each, folder, n) for n, each in enumerate(drawn, 1)]
    # With a line for each method, since those are usually many and the datasets few.
    grids = {label(n): summary_grid(summary, n, Cell.for_terminal) for n in summary.metrics}
    tables = {name: [*map(list, zip(*lines, strict=True))] for name, lines in grids.items()}
    for lines in tables.values():
        lines[0][0] = "method"
    tables, notes = overview or (tables if len(comparisons) > 1 else {}, summary_notes(summary))
    page = rendered(
        "comparison.html",
        verdict=verdict,
        limits=[*limits_of(comparisons), *(f"Not run: {text}" for text in failures)],
        command="suite" if overview else "compare",
        summary=tables,
        summary_notes=notes,
        sections=sections,
        not_drawn=len(comparisons) - len(sections),
    )
    write_atomically(folder / "report.html", page)


def _points(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for name, row in zip(comparison.row_names, comparison.rows, strict=True):
        for run in row.runs:
            own = {"method": name, "seed": run.seeds[0], "problem": comparison.title}
            unknown = {} if "passes" in run.metrics else {"passes": ""}
            yield from (own | point | unknown for point in run.table("curve"))


def _section(comparison: Comparison, folder: Path, number: int) -> dict[str, Any]:
    header, rows = grid(comparison, Cell.for_terminal)
    named = zip(comparison.row_names, comparison.rows, strict=True)
    rows_by_name = {labelled(name, row.flaw): row for name, row in named}
    panels = []
    for panel in (*_cost_panels(comparison, rows_by_name), *_calibration(rows_by_name)):
        assert panel.figure is not None
        content = to_svg(panel.figure)
        name = f"{panel.name}-{number}" if number > 1 else panel.name
        write_atomically(folder / "figures" / f"{name}.svg", content)
        panels.append((panel, base64.b64encode(content).decode()))
    return {
        "title": comparison.title,
        "grid": _with_settings_joined(header, rows, len(comparison.setting_columns)),
        "notes": notes_under(comparison),
        "warnings": warnings_under(comparison),
        "panels": panels,
    }


def _with_settings_joined(header: list[str], rows: list[list[str]], count: int) -> list[list[str]]:
    """The row's number, method and settings become one cell, which can wrap."""
    lines = [["method", *header[count + 1 :]]]
    for number, method, *cells in rows:
        pairs = zip(header[2 : count + 1], cells, strict=False)
        settings = (f"{key}={value}" for key, value in pairs if value)
        lines.append([" ".join([f"{number}.", method, *settings]), *cells[count - 1 :]])
    return lines


def _cost_panels(comparison: Comparison, rows: dict[str, Row]) -> Iterator[Panel]:
    score = comparison.distance or comparison.ranked_by
    if score is None:
        return
    errors = [error for run in comparison.runs if (error := reference_error(run.metrics, score))]
    band = ("not resolved", 2 * max(errors)) if errors else None
    caption = (
        "Each method's answer so far: the mean of its seeds, and their range. Lower is better."
    )
    if comparison.distance:
        caption += (
            " The grey band is twice the reference's error. Within it, a distance is only a bound."
            if band
            else " The reference's own error is unknown."
        )
    for cost in ("passes", "seconds"):
        curves = {n: found for n, row in rows.items() if (found := _curves(row, cost, score))}
        if lines := {name: (costs, each.mean(0)) for name, (costs, each) in curves.items()}:
            spreads = {name: np.quantile(each, [0, 1], 0) for name, (_, each) in curves.items()}
            figure = methods.cost_curves(
                lines, cost, inline_title(score), bool(comparison.distance), band, spreads
            )
            subject = "Distance" if comparison.distance else "KL" if "kl" in score else "NLL"
            yield Panel(cost, f"{subject} against {cost}", caption, figure)


def _curves(row: Row, cost: str, score: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Costs, and each seed's scores at them. They are lined up by shares of their whole cost."""
    curves = [
        np.array([(p[cost], p[score]) for p in run.table("curve") if p.get(score)], float).reshape(
            -1, 2
        )
        for run in row.runs
        if cost in run.metrics
    ]
    curves = [curve[curve[:, 0] > 0] for curve in curves]
    if not curves or not all(map(len, curves)):
        return None
    shares = np.geomspace(max(curve[0, 0] / curve[-1, 0] for curve in curves), 1, _POINTS)
    scores = [np.interp(np.log(shares * c[-1, 0]), np.log(c[:, 0]), c[:, 1]) for c in curves]
    return shares * np.mean([curve[-1, 0] for curve in curves]), np.array(scores)


def _calibration(rows: dict[str, Row]) -> Iterator[Panel]:
    lines, levels = {}, np.linspace(0.1, 0.99, 10)
    for name, row in rows.items():
        stored = [run.stored_predictions() for run in row.runs]
        if "targets" not in stored[0]:
            return
        targets = np.concatenate([np.ravel(each["targets"]) for each in stored])
        if has_classes := "probs" in stored[0]:
            probs = np.concatenate([each["probs"] for each in stored]).reshape(len(targets), -1)
            counts, claimed, found = classification.reliability(probs, targets, _BINS)
            is_known = counts >= min(_FEWEST_IN_A_BIN * len(stored), counts.max())
            lines[name] = claimed[is_known], found[is_known]
        else:
            cdf = np.concatenate([_ranks(each) for each in stored])
            lines[name] = (
                levels,
                np.array([regression.coverage_by_cdf(cdf, level) for level in levels]),
            )
    words = (
        ("top probability", "accuracy") if has_classes else ("interval's size", "targets inside")
    )
    caption = (
        "On the test rows. Below the diagonal a method is too sure, and above it not sure enough."
    )
    yield Panel("calibration", "Calibration", caption, methods.calibration_curves(lines, *words))


def _ranks(stored: dict[str, Any]) -> np.ndarray:
    some = slice(None, None, len(stored["targets"]) // 5000 + 1)
    samples, targets = stored["samples"][some], np.ravel(stored["targets"][some])
    return regression.random_ranks(samples.reshape(len(targets), -1), targets)
