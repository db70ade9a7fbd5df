"""A summary as tables and as the rows of summary.csv."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from bdlrun.core.wording import counted
from bdlrun.reporting.known_metrics import label
from bdlrun.reporting.tables.ranking import Contender, ranking_notes
from bdlrun.reporting.tables.scores import score_columns, score_text
from bdlrun.reporting.tables.settings import all_keys, assignments, grouped, is_further_set, varies
from bdlrun.reporting.tables.summary import DatasetRanking, Summary, method_names
from bdlrun.reporting.tables.table import Cell, Note, Table
from bdlrun.runs.result import Result
from bdlrun.settings.dataset import OWN_KINDS

_MEANS = "Mean ± standard error over folds, whose seeds are averaged first, or else over seeds."


def summary_tables(summary: Summary) -> list[Table]:
    """Makes a table for each score, with a row for each dataset and a column for each method."""
    methods, notes = method_names(summary), list(_notes(summary))
    tables = []
    for metric in summary[0].metrics:
        rows = []
        for dataset in summary:
            cells = {entry.name: _cell(dataset, entry, metric) for entry in dataset.contenders}
            rows.append([Cell(dataset.title), *(cells.get(name, Cell("")) for name in methods)])
        alignment = "l" + "r" * len(methods)
        tables.append(Table(label(metric), ["dataset", *methods], rows, alignment, notes))
    return tables


def summary_records(summary: Summary) -> list[dict[str, Any]]:
    return [
        {
            "dataset": dataset.title,
            "method": entry.name,
            "runs": entry.run_count,
            "folds": len(entry.folds),
            "missing_folds": dataset.expected_folds - len(entry.folds),
            **dataset.mark_columns(entry),
            **score_columns(entry.scores),
        }
        for dataset in summary
        for entry in dataset.contenders
    ]


def _cell(dataset: DatasetRanking, entry: Contender, metric: str) -> Cell:
    if entry.flaw and not entry.has_arrived:  # its scores say nothing about the method
        return Cell(entry.flaw)
    folds, runs = len(entry.folds), entry.run_count
    if folds < dataset.expected_folds:
        count = f"{folds} of {dataset.expected_folds} folds"
    elif folds == 1:
        count = "pooled" if entry.runs[0].is_pool else counted(runs, "seed")
    else:
        count = f"{folds} folds, {runs} runs" if runs > folds else f"{folds} folds"
    about = f"{count}, {entry.flaw}" if entry.flaw else count
    return dataset.cell(entry, metric, f"{score_text(metric, entry.scores.get(metric))} ({about})")


def _notes(summary: Summary) -> Iterator[Note]:
    yield Note(_MEANS, in_print=_MEANS)
    yield from ranking_notes(summary, summary)
    yield from map(Note, _changes_down_a_column(summary))
    runs = [run for dataset in summary for run in dataset.runs]
    warnings = [remark for run in runs for remark in run.remarks("warning")]
    yield from [Note(text) for code, text in warnings if code == "not_arrived"][:1]
    yield from count_of_warnings(runs)
    yield from dict.fromkeys(
        Note(text)
        for run in runs
        for code, text in run.remarks("note")
        if code in ("caveat", "teacher")
        or (code == "description" and run.record["dataset"] not in OWN_KINDS)
    )


def _changes_down_a_column(summary: Summary) -> Iterator[str]:
    """A method's defaults may depend on the dataset. That gets a note, and splits no column."""
    placed = [(dataset.title, entry) for dataset in summary for entry in dataset.contenders]
    for column in grouped(placed, lambda pair: pair[1].name):
        settings = [entry.settings for _, entry in column]
        keys = [k for k in all_keys(settings) if varies(settings, k) and not is_further_set(k)]
        datasets_with = defaultdict(list)
        for dataset, entry in column:
            if text := ", ".join(assignments(entry.settings, keys)):
                datasets_with[text].append(dataset)
        if cases := [f"{text} on {' and '.join(names)}" for text, names in datasets_with.items()]:
            yield f"{column[0][1].name} has {'; '.join(cases)}."


def count_of_warnings(runs: list[Result]) -> Iterator[Note]:
    """A table of means has no room for the warnings themselves, so it says where they are."""
    if warned := sum(bool(run.record["warnings"]) for run in runs):
        yield Note(f"{warned} of the {len(runs)} runs have warnings, which table.md lists.")
