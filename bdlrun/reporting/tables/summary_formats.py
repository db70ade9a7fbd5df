"""A summary for the terminal, and as CSV, Markdown and LaTeX."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console

from bdlrun.core.atomic_files import write_atomically
from bdlrun.reporting.tables.formats import Cell, print_grid, score_text
from bdlrun.reporting.tables.markup import LATEX_PREAMBLE, latex_table, markdown_table
from bdlrun.reporting.tables.notes import label, notes_on_ranking
from bdlrun.reporting.tables.ranking import Marks, marks_for
from bdlrun.reporting.tables.settings import assignments, grouped, is_further_set, varying_keys
from bdlrun.reporting.tables.summary import Entry, Summary
from bdlrun.reporting.terminal import arrival_warnings, print_remarks
from bdlrun.runs.files import write_csv
from bdlrun.settings.dataset import OWN_KINDS


def summary_grid(summary: Summary, name: str, show: Callable[[Cell], str]) -> list[list[str]]:
    """The header, and a line for each dataset."""
    lines = [[Cell("dataset"), *map(Cell, summary.methods)]]
    for entries in summary.by_dataset:
        marks = marks_for(entries, name)
        cells = {
            entry.name: Cell(_text(entry, name), position in marks.best, position in marks.tied)
            for position, entry in enumerate(entries)
        }
        lines.append([Cell(entries[0].dataset), *(cells.get(m, Cell("")) for m in summary.methods)])
    return [[show(cell) for cell in line] for line in lines]


def _text(entry: Entry, name: str) -> str:
    if entry.flaw and not entry.has_arrived:
        return entry.flaw
    about = ", ".join(filter(None, (entry.count, entry.flaw)))
    return f"{score_text(entry, name)} ({about})"


def summary_notes(summary: Summary) -> list[str]:
    notes = [
        "Mean ± standard error over folds, whose seeds are averaged first, or else over seeds."
    ]
    places = [f"{entry.name} on {entry.dataset}" for entry in summary.entries]
    marks = [marks_for(line, name) for line in summary.by_dataset for name in summary.metrics]
    notes += [*notes_on_ranking(summary.entries, places, marks), *_changes_down_a_column(summary)]
    runs = [run for entry in summary.entries for run in entry.runs]
    notes += [text for run in runs for text in arrival_warnings(run)][:1]
    caveats = (
        text
        for run in runs
        for code, text in run.remarks("note")
        if code == "caveat" or (code == "description" and run.record["dataset"] not in OWN_KINDS)
    )
    if count := sum(bool(run.record["warnings"]) for run in runs):
        notes.append(f"{count} of the {len(runs)} runs have warnings, which table.md lists.")
    return [*notes, *dict.fromkeys(caveats)]


def _changes_down_a_column(summary: Summary) -> Iterator[str]:
    """A method's defaults may depend on the dataset, which should not split its column."""
    for column in grouped(summary.entries, lambda entry: entry.name):
        if keys := [k for k in varying_keys([e.settings for e in column]) if not is_further_set(k)]:
            places = defaultdict(list)
            for entry in column:
                places[", ".join(assignments(entry.settings, keys))].append(entry.dataset)
            cases = (f"{text} on {' and '.join(where)}" for text, where in places.items() if text)
            yield f"{column[0].name} has {'; '.join(cases)}."


def print_summary(out: Console, summary: Summary) -> None:
    for name in summary.metrics:
        header, *rows = summary_grid(summary, name, Cell.for_terminal)
        print_grid(out, label(name), header, rows)
    print_remarks(out, summary_notes(summary), [])


def write_summary(summary: Summary, folder: Path) -> None:
    alignment, notes = "l" + "r" * len(summary.methods), summary_notes(summary)
    markdown, latex = (
        "\n".join(
            table(label(name), summary_grid(summary, name, show), alignment, notes)
            for name in summary.metrics
        )
        for table, show in ((markdown_table, Cell.for_markdown), (latex_table, Cell.for_latex))
    )
    write_csv(folder / "summary.csv", summary_rows(summary))
    write_atomically(folder / "summary.md", markdown)
    write_atomically(folder / "summary.tex", LATEX_PREAMBLE + latex)


def summary_rows(summary: Summary) -> list[dict[str, Any]]:
    rows = []
    for entries in summary.by_dataset:
        marks = {name: marks_for(entries, name) for name in summary.metrics}
        rows += [_row(entry, position, marks) for position, entry in enumerate(entries)]
    return rows


def _row(entry: Entry, position: int, marks: dict[str, Marks]) -> dict[str, Any]:
    row: dict[str, Any] = {
        "dataset": entry.dataset,
        "method": entry.name,
        "runs": len(entry.distinct_runs),
        "folds": len(entry.folds),
        "missing_folds": entry.expected_folds - len(entry.folds),
        "best": " ".join(name for name, each in marks.items() if position in each.best),
        "tied": " ".join(name for name, each in marks.items() if position in each.tied),
        "note": entry.flaw or "",
    }
    for name, estimate in entry.estimates.items():
        row |= {name: estimate.mean, f"{name}_se": estimate.standard_error}
    return row
