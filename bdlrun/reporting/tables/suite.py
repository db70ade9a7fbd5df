"""Methods by the suite's problems: one table, in the order of their mean over those."""

import math
from collections.abc import Callable
from pathlib import Path

from bdlrun.core.atomic_files import write_atomically
from bdlrun.core.wording import counted
from bdlrun.metrics.resolution import bounds
from bdlrun.reporting.estimates import Losses
from bdlrun.reporting.tables.formats import Cell, score_text
from bdlrun.reporting.tables.markup import LATEX_PREAMBLE, latex_table, markdown_table
from bdlrun.reporting.tables.notes import notes_on_ranking
from bdlrun.reporting.tables.ranking import Marks, marks_for
from bdlrun.reporting.tables.settings import grouped
from bdlrun.reporting.tables.summary import Entry, Summary
from bdlrun.reporting.tables.verdict import by_one_score
from bdlrun.runs.files import write_csv

TITLE, _SCORE = "Total variation to the posterior", "total_variation"


class _Mean(Entry):
    def bound(self, name: str) -> float | None:
        """The mean is resolved by the mean error, though one problem's distance may not be."""
        if (bound := super().bound(name)) is None:
            return None
        mean = self.estimates[name].mean
        return bounds({name: mean, "reference_error": bound - mean}).get(name)

    def losses(self, name: str) -> Losses:
        """As logarithms, or the hardest problems would drown out the others."""
        return Losses({unit: math.log(score) for unit, score in self.scores[name].items()})


class SuiteTable:
    """In the mean, each problem counts as a fold, so methods are compared problem by problem."""

    def __init__(self, summary: Summary) -> None:
        self._problems = summary.by_dataset
        means: list[Entry] = [
            _Mean(
                own[0].settings,
                [run for entry in own for run in entry.runs],
                len(own) < len(self._problems) or any(entry.has_lost_seeds for entry in own),
                dataset=f"the mean of {counted(len(self._problems), 'problem')}",
                name=own[0].name,
                expected_folds=len(self._problems),
            )
            for own in grouped(summary.entries, lambda entry: entry.name)
        ]
        self._means = sorted(means, key=lambda each: each.estimates[_SCORE].mean)

    def verdict(self, budget: int) -> str:
        return f"At a budget of {budget:,} passes, {by_one_score(_SCORE, [self._means])}."

    def grid(self, show: Callable[[Cell], str]) -> list[list[str]]:
        columns = [_cells(self._means, score_text, marks_for(self._means, _SCORE))]
        columns += [_cells(entries, _brief, Marks()) for entries in self._problems]
        header = ["method", "mean", *(entries[0].dataset for entries in self._problems)]
        lines = [[*map(Cell, header)]] + [
            [Cell(each.name), *(column.get(each.name, Cell("failed")) for column in columns)]
            for each in self._means
        ]
        return [[show(cell) for cell in line] for line in lines]

    def notes(self) -> list[str]:
        entries = [entry for line in self._problems for entry in line]
        places = [f"{entry.name} on {entry.dataset}" for entry in entries]
        return [
            "A cell is the mean over seeds, whose error is in summary.csv. The mean over the "
            "problems has the standard error between them, and its marks test the ratios on each. "
            "Brackets hold what is not ranked.",
            *notes_on_ranking(entries, places, [marks_for(self._means, _SCORE)]),
        ]

    def write(self, folder: Path) -> None:
        layout = "l" + "r" * (1 + len(self._problems)), self.notes()
        markdown = markdown_table(TITLE, self.grid(Cell.for_markdown), *layout)
        write_atomically(folder / "suite.md", markdown)
        latex = latex_table(TITLE, self.grid(Cell.for_latex), *layout)
        write_atomically(folder / "suite.tex", LATEX_PREAMBLE + latex)
        header, *lines = self.grid(lambda cell: cell.text)
        write_csv(folder / "suite.csv", [dict(zip(header, each, strict=True)) for each in lines])


def _cells(
    entries: list[Entry], text: Callable[[Entry, str], str], marks: Marks
) -> dict[str, Cell]:
    return {
        entry.name: Cell(
            f"({text(entry, _SCORE)})" if entry.flaw else text(entry, _SCORE),
            position in marks.best,
            position in marks.tied,
        )
        for position, entry in enumerate(entries)
    }


def _brief(entry: Entry, name: str) -> str:
    bound = entry.bound(name)
    return f"{entry.estimates[name].mean:.3f}" if bound is None else f"< {bound:.3f}"
