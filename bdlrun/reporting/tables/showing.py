"""Printing runs side by side, and writing their tables and plots."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from bdlrun.core.atomic_files import write_atomically
from bdlrun.reporting.tables.comparison import Comparison, compare
from bdlrun.reporting.tables.formats import as_csv_rows, as_latex, as_markdown, print_comparison
from bdlrun.reporting.tables.summary import Summary, summarise
from bdlrun.reporting.tables.summary_formats import print_summary, write_summary
from bdlrun.reporting.terminal import console
from bdlrun.runs.files import write_csv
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
    out, comparisons = console(), compare(results, at_one_budget, failed_methods)
    summary = summarise(comparisons)
    left_out = [*left_out] + [
        f"{repeat.folder} has the settings and the seed of {first.folder}."
        for comparison in comparisons
        for repeat, first in comparison.repeats
    ]
    # A ranking across problems, or a mean over folds, says it better than a table for each.
    ranked = {run.folder for each in comparisons if each.spans_problems for run in each.runs}
    averaged = {run.folder for each in summary.entries if len(each.folds) > 1 for run in each.runs}
    for each in comparisons if is_printed else ():
        is_said = len(each.rows) == 1 and each.runs[0].folder in ranked
        if each.spans_problems or not (is_said or averaged >= {run.folder for run in each.runs}):
            print_comparison(out, each)
    if summary.has_folds and is_printed:
        print_summary(out, summary)
    if left_out:
        out.print("\n  ".join(["Not counted:", *left_out]), soft_wrap=True)
    if out_folder is not None:
        write_csv(out_folder / "table.csv", as_csv_rows(comparisons))
        write_atomically(out_folder / "table.md", as_markdown(comparisons, left_out))
        write_atomically(out_folder / "table.tex", as_latex(comparisons))
        write_summary(summary, out_folder)
        _write_plots(comparisons, out_folder)
        out.print(f"Written to {out_folder}", soft_wrap=True)
    return comparisons, summary


def _write_plots(comparisons: list[Comparison], folder: Path) -> None:
    for path in folder.glob(f"{_PLOT}*.png"):
        if re.fullmatch(rf"{_PLOT}(-\d+)?", path.stem):  # of tables that have just been replaced
            path.unlink()
    for number, comparison in enumerate(comparisons, 1):
        if comparison.distance:
            from bdlrun.reporting.tables.plot import as_png, distance_against_cost

            name = f"{_PLOT}-{number}.png" if len(comparisons) > 1 else f"{_PLOT}.png"
            figure = distance_against_cost(comparison, comparison.distance)
            write_atomically(folder / name, as_png(figure))
