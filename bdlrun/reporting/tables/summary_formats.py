"""A summary for the terminal, and as CSV, Markdown and LaTeX."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console

from bdlrun.reporting.tables.formats import Cell, figures, print_grid
from bdlrun.reporting.tables.markup import LATEX_PREAMBLE, latex_table, markdown_table
from bdlrun.reporting.tables.notes import ONE_SEED, TIED, label
from bdlrun.reporting.tables.summary import Entry, Summary, leading_entries
from bdlrun.reporting.terminal import print_remarks
from bdlrun.runs.files import write_csv
from bdlrun.settings.dataset import OWN_KINDS
from bdlrun.support.atomic import write_atomically


def summary_grid(summary: Summary, name: str, show: Callable[[Cell], str]) -> list[list[str]]:
    """The header, and a line for each dataset."""
    lines = [[Cell("dataset"), *map(Cell, summary.methods)]]
    for entries in summary.by_dataset:
        ahead, cells = leading_entries(entries, name), {}
        for position, entry in enumerate(entries):
            text = f"{figures(name, entry.estimates.get(name))} ({entry.count})"
            cells[entry.method] = Cell(
                text, ahead == [position], len(ahead) > 1 and position in ahead
            )
        lines.append([Cell(entries[0].dataset), *(cells.get(m, Cell("")) for m in summary.methods)])
    return [[show(cell) for cell in line] for line in lines]


def summary_notes(summary: Summary) -> list[str]:
    notes = [
        "Mean ± standard error over folds, whose seeds are averaged first, or else over seeds."
    ]
    notes += [f"A clear lead is marked. {TIED}"] * (len(summary.methods) > 1)
    runs = [run for entry in summary.entries for run in entry.runs]
    if len(summary.methods) > 1 and any(len(entry.runs) == 1 for entry in summary.entries):
        notes.append(ONE_SEED)
    caveats = (
        text
        for run in runs
        for code, text in run.remarks("note")
        if code == "caveat" or (code == "description" and run.record["dataset"] not in OWN_KINDS)
    )
    if count := sum(bool(run.record["warnings"]) for run in runs):
        notes.append(f"{count} of the {len(runs)} runs have warnings, which table.md lists.")
    return [*notes, *dict.fromkeys(caveats)]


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
    return [_row(entry) for entry in summary.entries]


def _row(entry: Entry) -> dict[str, Any]:
    row: dict[str, Any] = {"dataset": entry.dataset, "method": entry.method}
    row |= {"runs": len(entry.runs), "folds": len(entry.folds)}
    row["missing_folds"] = entry.expected_folds - len(entry.folds)
    for name, estimate in entry.estimates.items():
        row |= {name: estimate.mean, f"{name}_se": estimate.standard_error}
    return row
