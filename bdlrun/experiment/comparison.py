"""The end of a comparison: its tables, its verdict and its page."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bdlrun.errors import UsageError
from bdlrun.reporting.report.comparison_page import write_comparison
from bdlrun.reporting.tables.showing import show_comparison
from bdlrun.reporting.tables.summary import Summary, entries_of
from bdlrun.reporting.tables.summary_table import (
    mean_over_problems,
    suite_table,
    summary_records,
)
from bdlrun.reporting.tables.table import print_tables, write_tables
from bdlrun.reporting.tables.verdict import verdict
from bdlrun.runs.result import Result
from bdlrun.runs.search import list_runs_in


@dataclass(frozen=True)
class Compared:
    """The outcome of a comparison.

    Attributes:
        verdict: One sentence on which method did best.
        summary: The rows of `summary.csv`.
        results: All the runs.
        failures: For each method that lacks some or all of its runs, the reason.
        folder: Where the tables and `report.html` are.
    """

    verdict: str
    summary: list[dict[str, Any]]
    results: list[Result]
    failures: dict[str, str]
    folder: Path


def conclude(
    results: list[Result],
    failures: dict[str, str],
    budget: int,
    folder: Path,
    is_suite: bool = False,
) -> Compared:
    """Prints the tables and the verdict, and writes them into `folder` with the report."""
    if not results:
        raise UsageError("\n  ".join(["No method could run:", *dict.fromkeys(failures.values())]))
    reasons = [f"{method}: {reason}" for method, reason in failures.items()]
    comparisons, summary = show_comparison(
        results, folder, reasons, failures, at_one_budget=True, is_printed=not is_suite
    )
    list_runs_in(folder, results, failures)
    if is_suite:
        means = mean_over_problems(summary)
        table, outcome = suite_table(summary, means), f"on {means.title}, {verdict([means])}"
        write_tables(folder, "suite", [table])
        print_tables(table)
    else:
        table, outcome = None, verdict(summary)
    sentence = f"At a budget of {budget:,} passes, {outcome}."
    placed = list(_placed_failures(failures, summary))
    write_comparison(comparisons, summary, sentence, placed, folder, table)
    print(sentence)
    return Compared(sentence, summary_records(summary), results, failures, folder)


def _placed_failures(failures: dict[str, str], summary: Summary) -> Iterator[str]:
    """Says on which datasets each method failed, unless it has no run at all."""
    for method, reason in failures.items():
        if all(entry.method != method for entry in entries_of(summary)):
            yield f"Not run: {method}: {reason}"
            continue
        datasets = [
            dataset.title
            for dataset in summary
            if all(entry.has_lost_seeds for entry in dataset.contenders if entry.method == method)
        ]
        yield f"{method} failed on {' and '.join(datasets) or 'some of its runs'}: {reason}"
