"""A comparison for the terminal, and as CSV, Markdown and LaTeX."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.text import Text

from bdlrun.core.escaping import for_markdown
from bdlrun.core.wording import labelled
from bdlrun.reporting.estimates import Estimate
from bdlrun.reporting.tables.comparison import Comparison
from bdlrun.reporting.tables.markup import LATEX_PREAMBLE, latex_table, latex_text, markdown_table
from bdlrun.reporting.tables.notes import label, notes_under, warnings_under
from bdlrun.reporting.tables.ranking import Contender
from bdlrun.reporting.tables.settings import setting_text
from bdlrun.reporting.terminal import make_table, print_remarks

_COSTS = ("draws", "passes", "seconds")


@dataclass(frozen=True)
class Cell:
    text: str
    is_best: bool = False
    is_tied: bool = False

    def for_terminal(self) -> str:
        return f"*{self.text}" if self.is_best else self._plain

    def for_markdown(self) -> str:
        return f"**{self.text}**" if self.is_best else for_markdown(self._plain)

    def for_latex(self) -> str:
        text = latex_text(self.text + "†" * self.is_tied)
        return rf"\textbf{{{text}}}" if self.is_best else text

    @property
    def _plain(self) -> str:
        return f"={self.text}" if self.is_tied else self.text


def print_grid(out: Console, title: str, header: list[str], rows: list[list[str]]) -> None:
    table = make_table("", [dict(zip(header, row, strict=True)) for row in rows])
    # Cells may wrap between words, but a number split over lines would be misread.
    for column, *cells in zip(table.columns, header, *rows, strict=True):
        column.min_width = max(len(word) for cell in cells for word in cell.split() or [""])
    out.print(Text(title, "bold"), soft_wrap=True)
    out.print(table, crop=False)


def print_comparison(out: Console, comparison: Comparison) -> None:
    print_grid(out, comparison.title, *grid(comparison, Cell.for_terminal))
    print_remarks(out, notes_under(comparison), warnings_under(comparison))
    out.print()


def as_markdown(comparisons: Sequence[Comparison], left_out: Sequence[str]) -> str:
    lines = []
    for each in comparisons:
        header, rows = grid(each, Cell.for_markdown)
        lines.append(markdown_table(each.title, [header, *rows], _alignment(each), _remarks(each)))
    if left_out:
        lines += ["## Not counted", "", *(f"- {for_markdown(text)}" for text in left_out), ""]
    return "\n".join(lines)


def as_latex(comparisons: Sequence[Comparison]) -> str:
    tables = []
    for each in comparisons:
        header, rows = grid(each, Cell.for_latex)
        tables.append(latex_table(each.title, [header, *rows], _alignment(each), _remarks(each)))
    return LATEX_PREAMBLE + "\n".join(tables)


def as_csv_rows(comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
    """Every setting and metric at full precision, with each row of runs exactly once."""
    labels: list[dict[str, Any]] = []
    scores: list[dict[str, Any]] = []
    remarks: list[dict[str, Any]] = []
    for comparison in (each for each in comparisons if not each.spans_problems):
        notes = " ".join(_remarks(comparison))
        for position, row in enumerate(comparison.rows):
            labels.append(
                {"table": comparison.title, "row": position + 1, "seeds": len(row.runs)}
                | {_heading(key): setting_text(value) for key, value in row.settings.items()}
                | {"method": row.method}
            )
            scores.append(
                {
                    column: value
                    for name, estimate in row.estimates.items()
                    for column, value in (
                        (name, estimate.mean),
                        (f"{name}_se", estimate.standard_error),
                    )
                }
            )
            remarks.append(
                {
                    "best": " ".join(n for n, best in comparison.best.items() if position in best),
                    "tied": " ".join(n for n, tied in comparison.tied.items() if position in tied),
                    "note": row.flaw or "",
                    "table_notes": notes,
                    "runs": "; ".join(str(run.folder) for run in row.runs),
                }
            )
    rows: list[dict[str, Any]] = [{} for _ in labels]
    for part in (labels, scores, remarks):
        columns = dict.fromkeys(column for values in part for column in values)
        for whole, values in zip(rows, part, strict=True):
            whole |= {column: values.get(column) for column in columns}
    return rows


def _heading(key: str) -> str:
    return key.removesuffix(".kind")


def grid(comparison: Comparison, show: Callable[[Cell], str]) -> tuple[list[str], list[list[str]]]:
    keys, names = comparison.setting_columns, comparison.metric_columns
    header = ["row", *map(_heading, keys), "seeds", *map(label, names)]
    header = [_short(heading, header) for heading in header]
    rows = []
    for position, row in enumerate(comparison.rows):
        method = labelled(row.method, row.flaw)
        values = [row.shown(key) for key in keys]
        cells = [Cell(text) for text in (str(position + 1), method, *values[1:])]
        cells.append(Cell("pooled" if row.runs[0].is_pool else str(len(row.runs))))
        cells += [
            Cell(
                score_text(row, name),
                position in comparison.best.get(name, []),
                position in comparison.tied.get(name, []),
            )
            for name in names
        ]
        rows.append([show(cell) for cell in cells])
    return [show(Cell(heading)) for heading in header], rows


def _short(heading: str, header: list[str]) -> str:
    short = heading.removeprefix("method.")
    return heading if short in header else short


def score_text(contender: Contender, name: str) -> str:
    """A distance that is not resolved is a bound."""
    if (bound := contender.bound(name)) is not None:
        return f"< {figures(name, Estimate(bound, None))}"
    return figures(name, contender.estimates.get(name))


def figures(name: str, estimate: Estimate | None) -> str:
    if estimate is None:
        return "n/a"
    size = math.floor(math.log10(abs(estimate.mean))) if estimate.mean else 0
    if name in _COSTS:
        decimals = 0 if name != "seconds" else max(0, 2 - size)
    else:
        decimals = min(8, max(4, 2 - size)) if size < 1 else max(0, 3 - size)
    text = f"{estimate.mean:,.{decimals}f}"
    if estimate.standard_error is None or (
        name in _COSTS and not decimals and estimate.standard_error < 0.5
    ):
        return text
    return f"{text} ± {estimate.standard_error:,.{decimals}f}"


def _alignment(comparison: Comparison) -> str:
    return "r" + "l" * len(comparison.setting_columns) + "r" * (1 + len(comparison.metric_columns))


def _remarks(comparison: Comparison) -> list[str]:
    return notes_under(comparison) + [f"Warning: {text}" for text in warnings_under(comparison)]
