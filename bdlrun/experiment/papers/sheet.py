"""An exhibit filled in from its runs: ours, the published value, the difference, and caveats."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from bdlrun.core.wording import NOT_VALID, has_arrived, is_valid_sampler
from bdlrun.experiment.papers.exhibit import Cell, Exhibit, Job
from bdlrun.metrics.resolution import bounds
from bdlrun.reporting.estimates import Estimate
from bdlrun.runs.result import Result

# Where, and how wordily, a run is made, and what it is judged by. None changes its draws.
_HARMLESS = (
    *("device", "threads", "data_dir", "output_dir", "checkpoint_seconds", "restart"),
    *(
        "report.",
        "posterior.",
        "reference_hmc.",
        "reference_checked.",
        "method.group_size",
        "method.compile",
    ),
)
_REFERENCE_ERRORS = {
    "reference_error": "an error of",
    "reference_floor_w1": "a noise floor in W1 of",
    "reference_floor_total_variation": "a noise floor in total variation of",
    "reference_rhat": "an R-hat of",
}
_MARKS = {
    "s": "made at a reduced scale, or with other settings than the paper's",
    "d": "made on data that is not upstream's",
    "h": "scored against our own HMC",
    "p": "that HMC is too poor to judge by",
    "o": "scored against a reference that is not the paper's",
    "x": NOT_VALID,
    "a": "did not arrive at the posterior within its budget",
}


@dataclass(frozen=True)
class JobRuns:
    finished: list[Result]
    wanted: int
    # Why the others are missing, if that is known.
    reason: str | None = None


@dataclass(frozen=True)
class Entry:
    cell: Cell
    values: list[float]
    marks: str
    runs: JobRuns | None
    # Of the mean, if a reference does not resolve the distance.
    bound: float | None = None

    @property
    def mean(self) -> float | None:
        return Estimate.of(self.values).mean if self.values else None

    @property
    def standard_error(self) -> float | None:
        return Estimate.of(self.values).standard_error if self.values else None

    @property
    def difference(self) -> float | None:
        return (
            None
            if self.mean is None or self.cell.published is None
            else self.mean - self.cell.published
        )

    def ours(self) -> str:
        if self.mean is None:
            return "not in its run" if self.runs and self.runs.finished else "not run"
        text = self._number(self.mean)
        text += f" ± {self._number(self.standard_error)}" if self.standard_error is not None else ""
        if self.bound is not None:
            text = f"{'<' if self.bound > self.mean else '>'} {self._number(self.bound)}"
        if self.runs and len(self.values) < self.runs.wanted:
            text += f" ({len(self.values)} of {self.runs.wanted} seeds)"
        return text + (f" [{self.marks}]" if self.marks else "")

    def published(self) -> str:
        return self._number(self.cell.published)

    def gap(self) -> str:
        return self._number(self.difference, sign="+")

    def _number(self, value: float | None, sign: str = "") -> str:
        return "" if value is None else f"{value:{sign}z.{self.cell.decimals}f}"


def _reference_error(run: Result) -> list[str]:
    known = [
        f"{title} {run.metrics[name]:.3f}"
        for name, title in _REFERENCE_ERRORS.items()
        if name in run.metrics
    ]
    text = f"The reference has {' and '.join(known)}. No standard error includes its error."
    return [text] if known else []


def _notes(runs: list[Result]) -> Iterator[str]:
    """What the chains aimed at, and what is known of their reference."""
    for run in runs:
        yield from (*run.target_notes, *run.reference_notes, *_reference_error(run))


def _warnings(runs: list[Result]) -> Iterable[str]:
    """The first of each kind. A poor reference has a mark instead."""
    first: dict[str, str] = {}
    for run in runs:
        for code, text in run.remarks("warning"):
            if code != "poor_reference":
                first.setdefault(code, text)
    return first.values()


class Sheet:
    def __init__(
        self, exhibit: Exhibit, runs: Mapping[Job, JobRuns], smoke: bool, overrides: Sequence[str]
    ) -> None:
        self.exhibit = exhibit
        self._changes = (["the smoke scale"] if smoke else []) + [
            o for o in overrides if not o.startswith(_HARMLESS)
        ]
        self.entries = [
            self._entry(cell, runs[cell.job] if cell.job else None) for cell in exhibit.cells
        ]

    def grid(self) -> tuple[list[str], list[list[str]]]:
        """A header, and for each row our line and, if there are any, the published values'."""
        lines = []
        for row in dict.fromkeys(entry.cell.row for entry in self.entries):
            entries = [entry for entry in self.entries if entry.cell.row == row]
            lines.append([row, "ours", *(entry.ours() for entry in entries)])
            if any(entry.cell.published is not None for entry in entries):
                lines.append(["", "published", *(entry.published() for entry in entries)])
            if any(entry.difference is not None for entry in entries):
                lines.append(["", "difference", *(entry.gap() for entry in entries)])
        return ["row", "source", *dict.fromkeys(entry.cell.column for entry in self.entries)], lines

    def remarks(self) -> list[str]:
        used = "".join(entry.marks for entry in self.entries)
        remarks = [
            *self.exhibit.notes,
            *(f"[{m}] {self._meaning(m)}." for m in _MARKS if m in used),
        ]
        remarks += self._placed(_notes)
        if any(entry.standard_error is not None for entry in self.entries):
            remarks.append("Means over seeds, ± their standard error.")
        reasons = (entry.runs.reason for entry in self.entries if entry.runs)
        return remarks + [f"Not run: {reason}" for reason in dict.fromkeys(reasons) if reason]

    def warnings(self) -> list[str]:
        return self._placed(_warnings)

    def _placed(self, remarks_of: Callable[[list[Result]], Iterable[str]]) -> list[str]:
        """Each remark once, after its rows, and their columns unless it holds for all that ran."""
        ran: dict[str, dict[str, list[Result]]] = {}
        for entry in self.entries:
            if entry.runs and entry.runs.finished:
                # A dataset has a row for each measure, and they share their runs.
                row = entry.cell.row.split()[0]
                ran.setdefault(row, {})[entry.cell.column] = entry.runs.finished
        places: dict[str, list[str]] = {}
        for row, columns in ran.items():
            said = {column: list(remarks_of(runs)) for column, runs in columns.items()}
            for remark in dict.fromkeys(chain(*said.values())):
                some = [column for column in said if remark in said[column]]
                place = row if len(some) == len(said) else f"{row} ({', '.join(some)})"
                places.setdefault(remark, []).append(place)
        return [f"{', '.join(where)}: {remark}" for remark, where in places.items()]

    def csv_rows(self) -> list[dict[str, Any]]:
        return [
            {
                "row": entry.cell.row,
                "column": entry.cell.column,
                "ours": entry.mean,
                "standard_error": entry.standard_error,
                "published": entry.cell.published,
                "difference": entry.difference,
                "seeds": len(entry.values) if entry.runs else None,
                "note": "; ".join(map(self._meaning, entry.marks))
                if entry.values
                else entry.ours(),
                "runs": "; ".join(str(run.folder) for run in entry.runs.finished)
                if entry.runs
                else "",
            }
            for entry in self.entries
        ]

    def _meaning(self, mark: str) -> str:
        return _MARKS[mark] + (f": {', '.join(self._changes)}" if mark == "s" else "")

    def _entry(self, cell: Cell, runs: JobRuns | None) -> Entry:
        if runs is None or cell.read is None:
            return Entry(cell, [cell.compute()] if cell.compute else [], "", None)
        values = [value for run in runs.finished if (value := cell.read(run)) is not None]
        marks = {mark for run in runs.finished for mark in self._marks_of(run)} if values else set()
        widest = (replace(run, metrics=run.metrics | bounds(run.metrics)) for run in runs.finished)
        limits = [value for run in widest if (value := cell.read(run)) is not None]
        bound = Estimate.of(limits).mean if limits != values else None
        return Entry(cell, values, "".join(mark for mark in _MARKS if mark in marks), runs, bound)

    def _marks_of(self, run: Result) -> list[str]:
        record, source = run.record, run.record["identity"]["reference"] or "published"
        applies = {
            "s": bool(self._changes),
            "d": any(file["upstream"] is False for file in record["data_files"]),
            "h": source.startswith(("hmc:", "checked:")),
            "p": "poor_reference" in dict(run.remarks("warning")),
            "o": not source.startswith(("hmc:", "checked:", "published")),
            "x": not is_valid_sampler(run.metrics),
            "a": not has_arrived(run.metrics),
        }
        return [mark for mark, holds in applies.items() if holds]
