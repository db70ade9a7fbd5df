"""Making a comparison's runs in this process, and what it concludes from them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bdlrun.errors import StoppedError, UsageError, described
from bdlrun.reporting.report.comparison_page import write_comparison
from bdlrun.reporting.tables import suite
from bdlrun.reporting.tables.formats import Cell, print_grid
from bdlrun.reporting.tables.showing import show_comparison
from bdlrun.reporting.tables.summary_formats import summary_rows
from bdlrun.reporting.tables.verdict import verdict
from bdlrun.reporting.terminal import console, print_remarks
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


def one_by_one(
    jobs: Iterable[tuple[str, Callable[[], Result]]],
) -> tuple[list[Result], dict[str, str]]:
    """Each job has its method's name. Returns the runs, and why any method failed."""
    results, failures = [], dict[str, str]()
    for name, run in jobs:
        try:
            results.append(run())
        except StoppedError:
            raise
        except Exception as error:  # as in a sweep, the others go on
            failures.setdefault(name, described(error))
    return results, failures


def conclude(
    results: list[Result],
    failures: dict[str, str],
    budget: int,
    folder: Path,
    is_suite: bool = False,
) -> Compared:
    if not results:
        raise UsageError("\n  ".join(["No method could run:", *dict.fromkeys(failures.values())]))
    reasons = [f"{kind}: {reason}" for kind, reason in failures.items()]
    comparisons, summary = show_comparison(
        results, folder, reasons, failures, at_one_budget=True, is_printed=not is_suite
    )
    list_runs_in(folder, results, failures)
    sentence, overview = verdict(comparisons, summary, budget), None
    if is_suite:
        table = suite.SuiteTable(summary)
        table.write(folder)
        grid, notes, sentence = table.grid(Cell.for_terminal), table.notes(), table.verdict(budget)
        print_grid(console(), suite.TITLE, grid[0], grid[1:])
        print_remarks(console(), notes, [])
        overview = {suite.TITLE: grid}, notes
    write_comparison(comparisons, summary, sentence, reasons, folder, overview)
    print(sentence)
    return Compared(sentence, summary_rows(summary), results, failures, folder)
