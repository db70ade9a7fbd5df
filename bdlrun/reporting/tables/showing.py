"""Printing runs side by side, and writing their tables and plots."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from bdlrun.core.atomic_files import write_atomically
from bdlrun.reporting.tables.comparison import Comparison, compare, repeats_among
from bdlrun.reporting.tables.comparison_table import comparison_records, comparison_table
from bdlrun.reporting.tables.summary import Summary, entries_of, summarise
from bdlrun.reporting.tables.summary_table import summary_records, summary_tables
from bdlrun.reporting.tables.table import print_tables, write_tables
from bdlrun.runs.result import Result

_PLOT = "distance_vs_cost"


def show_comparison(
    results: Sequence[Result],
    out_folder: Path | None,
    left_out: Sequence[str] = (),
    failed_methods: Collection[str] = (),
    at_one_budget: bool = False,
    is_printed: bool = True,
) -> tuple[list[Comparison], Summary]:
    """Prints the tables, and writes them if there is an `out_folder`.

    `left_out` has a sentence for each run or job that has no result.
    """
    comparisons = compare(results, at_one_budget, failed_methods)
    summary = summarise(comparisons)
    left_out = [*left_out, *repeats_among(results)]
    if is_printed:
        _print(comparisons, summary)
    if left_out:
        print("\n  ".join(["Not counted:", *left_out]))
    if out_folder is not None:
        tables = [comparison_table(comparison) for comparison in comparisons]
        write_tables(out_folder, "table", tables, comparison_records(comparisons), left_out)
        write_tables(out_folder, "summary", summary_tables(summary), summary_records(summary))
        _write_plots(comparisons, out_folder)
        print(f"Written to {out_folder}")
    return comparisons, summary


def _print(comparisons: list[Comparison], summary: Summary) -> None:
    """Skips a problem's table if a ranking across problems, or a mean over folds, says more."""
    ranked = {run.folder for table in comparisons if table.spans_problems for run in table.runs}
    averaged = {
        run.folder for entry in entries_of(summary) if len(entry.folds) > 1 for run in entry.runs
    }
    for comparison in comparisons:
        is_one_row = len(comparison.contenders) == 1 and comparison.runs[0].folder in ranked
        is_a_fold = all(run.folder in averaged for run in comparison.runs)
        if comparison.spans_problems or not (is_one_row or is_a_fold):
            print_tables(comparison_table(comparison))
            print()
    if averaged:
        print_tables(*summary_tables(summary))


def _write_plots(comparisons: list[Comparison], folder: Path) -> None:
    for path in folder.glob(f"{_PLOT}*.png"):
        if re.fullmatch(rf"{_PLOT}(-\d+)?", path.stem):  # its table has just been replaced
            path.unlink()
    for number, comparison in enumerate(comparisons, 1):
        if comparison.distance:
            # matplotlib is slow to import, and many tables have nothing to plot.
            from bdlrun.reporting.tables.plot import as_png, distance_against_cost

            name = f"{_PLOT}-{number}.png" if len(comparisons) > 1 else f"{_PLOT}.png"
            figure = distance_against_cost(comparison, comparison.distance)
            write_atomically(folder / name, as_png(figure))
