"""An exhibit filled in from its runs: our values beside the published ones, with their caveats."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from bdlrun.core.atomic_files import write_atomically
from bdlrun.core.wording import NOT_VALID, has_arrived, is_valid_sampler
from bdlrun.experiment.papers.exhibit import Cell, Exhibit, Job
from bdlrun.metrics.resolution import bounds
from bdlrun.reporting.tables.table import Cell as TableCell
from bdlrun.reporting.tables.table import Note, Table, write_tables
from bdlrun.runs.result import Result

# These keys say where a run is made, what it writes and what judges it. None changes its draws.
_HARMLESS = (
    "device",
    "threads",
    "data_dir",
    "output_dir",
    "checkpoint_seconds",
    "restart",
    "report.",
    "posterior.",
    "reference_hmc.",
    "reference_checked.",
    "method.group_size",
    "method.compile",
)
_REFERENCE_ERRORS = {
    "reference_error": "an error of",
    "reference_floor_w1": "a noise floor in W1 of",
    "reference_floor_total_variation": "a noise floor in total variation of",
    "reference_rhat": "an R-hat of",
}
# A caveat follows our value as its letter, and is explained under the table.
_CAVEATS = {
    "s": "made at a reduced scale, or with other settings than the paper's",
    "d": "made on data that is not upstream's",
    "h": "scored against our own HMC",
    "p": "that HMC failed one of its own checks",
    "o": "scored against a reference that is not the paper's",
    "x": NOT_VALID,
    "a": "did not arrive at the posterior within its budget",
}
# These caveats are also written into a figure, so that they stay with a copy.
_IN_FIGURES = {"s": "not the paper's settings", "x": NOT_VALID}


@dataclass(frozen=True)
class JobRuns:
    finished: list[Result]
    wanted: int
    # Why the others are missing, if that is known.
    reason: str | None = None


@dataclass(frozen=True)
class _Entry:
    """One cell of the exhibit, as we measured it. A number that is not known is None."""

    cell: Cell
    runs: JobRuns
    # How many runs, or computations, gave the value.
    count: int = 0
    mean: float | None = None
    standard_error: float | None = None
    # The limit of the mean, if a reference does not resolve the distance.
    bound: float | None = None
    caveats: str = ""

    @property
    def difference(self) -> float | None:
        published = self.cell.published
        return None if self.mean is None or published is None else self.mean - published

    def rounded(self, number: float | None, sign: str = "") -> str:
        return "" if number is None else f"{number:{sign}z.{self.cell.decimals}f}"

    def text(self) -> str:
        if self.mean is None:
            return "not in its run" if self.runs.finished else "not run"
        text = self.rounded(self.mean)
        if self.bound is not None:  # a negated distance is bounded from below
            text = f"{'<' if self.bound > self.mean else '>'} {self.rounded(self.bound)}"
        elif self.standard_error is not None:
            text += f" ± {self.rounded(self.standard_error)}"
        if self.count < self.runs.wanted:
            text += f" ({self.count} of {self.runs.wanted} seeds)"
        return f"{text} [{self.caveats}]" if self.caveats else text


class Sheet:
    """Builds the table, the CSV records and the figures of one exhibit."""

    def __init__(
        self, exhibit: Exhibit, runs: Mapping[Job, JobRuns], smoke: bool, overrides: Sequence[str]
    ) -> None:
        self._exhibit = exhibit
        changes = ["the smoke scale"] if smoke else []
        changes += [override for override in overrides if not override.startswith(_HARMLESS)]
        self._meanings = _CAVEATS | {"s": f"{_CAVEATS['s']}: {', '.join(changes)}"}
        self._entries = [
            _entry(cell, runs[cell.job] if cell.job else JobRuns([], 0), bool(changes))
            for cell in exhibit.cells
        ]

    def table(self) -> Table:
        """Gives each row a line of our values, and lines of the published ones if there are any."""
        lines = []
        for row in dict.fromkeys(entry.cell.row for entry in self._entries):
            entries = [entry for entry in self._entries if entry.cell.row == row]
            lines.append([row, "ours", *(entry.text() for entry in entries)])
            if any(published := [entry.rounded(entry.cell.published) for entry in entries]):
                lines.append(["", "published", *published])
            if any(differences := [entry.rounded(entry.difference, "+") for entry in entries]):
                lines.append(["", "difference", *differences])
        columns = dict.fromkeys(entry.cell.column for entry in self._entries)
        # The caveats of a reproduction concern its reader too, so LaTeX prints them all.
        notes = [note._replace(in_print=str(note)) for note in self._notes()]
        rows, alignment = [list(map(TableCell, line)) for line in lines], "ll" + "r" * len(columns)
        return Table(self._exhibit.title, ["row", "source", *columns], rows, alignment, notes)

    def write(self, folder: Path, name: str) -> list[Path]:
        """Writes the table in all formats, and the exhibit's figures. Returns their paths."""
        paths = write_tables(folder, name, [self.table()], map(self._record, self._entries))
        if self._exhibit.draw is None:
            return paths
        from bdlrun.reporting.figures.canvas import to_svg  # matplotlib is slow to import

        for row, entry in {entry.cell.row: entry for entry in self._entries}.items():
            warning = ", ".join(text for key, text in _IN_FIGURES.items() if key in entry.caveats)
            first_run = next(iter(entry.runs.finished), None)
            for part, figure in self._exhibit.draw(row, first_run).items():
                paths.append(folder / f"{name}-{row}-{part}.svg")
                write_atomically(paths[-1], to_svg(figure, warning))
        return paths

    def _record(self, entry: _Entry) -> dict[str, Any]:
        caveats = "; ".join(self._meanings[letter] for letter in entry.caveats)
        return {
            "row": entry.cell.row,
            "column": entry.cell.column,
            "ours": entry.mean,
            "standard_error": entry.standard_error,
            "published": entry.cell.published,
            "difference": entry.difference,
            "seeds": entry.count if entry.cell.job else None,
            "note": caveats if entry.count else entry.text(),
            "runs": "; ".join(str(run.folder) for run in entry.runs.finished),
        }

    def _notes(self) -> Iterator[Note]:
        yield from map(Note, self._exhibit.notes)
        used = "".join(entry.caveats for entry in self._entries)
        yield from (Note(f"[{key}] {text}.") for key, text in self._meanings.items() if key in used)
        yield from map(Note, self._placed(_notes_of))
        if any(entry.standard_error is not None for entry in self._entries):
            yield Note("Means over seeds, ± their standard error.")
        reasons = dict.fromkeys(entry.runs.reason for entry in self._entries)
        yield from (Note(f"Not run: {reason}") for reason in reasons if reason)
        yield from (Note(text, is_warning=True) for text in self._placed(_warnings_of))

    def _placed(self, remarks_of: Callable[[list[Result]], Iterable[str]]) -> list[str]:
        """Gives each remark once, after its rows. It names columns unless it holds for all."""
        remarks: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for entry in self._entries:
            if entry.runs.finished:
                # A dataset has a row for each score, and those rows share their runs.
                dataset = entry.cell.row.split()[0]
                remarks[dataset][entry.cell.column] = list(remarks_of(entry.runs.finished))
        places = defaultdict(list)
        for row, by_column in remarks.items():
            for remark in dict.fromkeys(chain(*by_column.values())):
                columns = [column for column in by_column if remark in by_column[column]]
                is_everywhere = len(columns) == len(by_column)
                places[remark].append(row if is_everywhere else f"{row} ({', '.join(columns)})")
        return [f"{', '.join(where)}: {remark}" for remark, where in places.items()]


def _entry(cell: Cell, runs: JobRuns, is_changed: bool) -> _Entry:
    if cell.compute:
        return _Entry(cell, runs, 1, float(cell.compute()))
    assert cell.read is not None
    scored = [_scored_by_samples(run) for run in runs.finished]
    numbers = pd.Series([cell.read(run) for run in scored], dtype=float).dropna()
    if numbers.empty:
        return _Entry(cell, runs)
    at_their_bounds = [replace(run, metrics=run.metrics | bounds(run.metrics)) for run in scored]
    limits = pd.Series([cell.read(run) for run in at_their_bounds], dtype=float).dropna()
    letters = {letter for run in runs.finished for letter in _caveats_of(run, is_changed)}
    return _Entry(
        cell,
        runs,
        count=len(numbers),
        mean=float(numbers.mean()),
        standard_error=float(numbers.sem()) if len(numbers) > 1 else None,
        bound=None if limits.equals(numbers) else float(limits.mean()),
        caveats="".join(letter for letter in _CAVEATS if letter in letters),
    )


def _scored_by_samples(run: Result) -> Result:
    """The papers take W1 between samples, so that one stands in for the run's exact `w1`."""
    if "w1_by_samples" not in run.metrics:
        return run
    return replace(run, metrics=run.metrics | {"w1": run.metrics["w1_by_samples"]})


def _caveats_of(run: Result, is_changed: bool) -> list[str]:
    reference = run.record["identity"]["reference"] or "published"
    is_ours = run.has_own_reference or reference.startswith("shipped")
    applies = {
        "s": is_changed,
        "d": any(file["upstream"] is False for file in run.record["data_files"]),
        "h": is_ours,
        "p": "poor_reference" in dict(run.remarks("warning")),
        "o": not (is_ours or reference.startswith("published")),
        "x": not is_valid_sampler(run.metrics),
        "a": not has_arrived(run.metrics),
    }
    return [letter for letter, holds in applies.items() if holds]


def _notes_of(runs: list[Result]) -> Iterator[str]:
    """Says what the chains aimed at, and what is known of their reference."""
    for run in runs:
        yield from (*run.target_notes, *run.reference_notes)
        errors = [
            f"{words} {run.metrics[name]:.3f}"
            for name, words in _REFERENCE_ERRORS.items()
            if name in run.metrics
        ]
        if errors:
            yield f"The reference has {', '.join(errors)}. No standard error includes its error."


def _warnings_of(runs: list[Result]) -> Iterable[str]:
    """Gives the first warning with each code, and the number of runs that have that code.

    A poor reference has a caveat's letter instead.
    """
    by_code: dict[str, dict[int, str]] = {}
    for number, run in enumerate(runs):
        for code, text in run.remarks("warning"):
            if code != "poor_reference":
                by_code.setdefault(code, {}).setdefault(number, text)
    for by_run in by_code.values():
        text, *_ = by_run.values()
        yield f"in {len(by_run)} of {len(runs)} runs, such as: {text}" if len(runs) > 1 else text
