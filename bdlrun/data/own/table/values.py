"""From cells to values: float64 numbers, NaN if missing, or labels, empty if missing."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bdlrun.data.own.table.cells import Column, key, missing_keys, quoted, tidy
from bdlrun.data.own.table.kinds import Kind
from bdlrun.data.own.table.numbers import MarkEvidence, read_numbers, settle_marks
from bdlrun.data.own.table.table import Table
from bdlrun.support.wording import listed

Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class ValueReader:
    """Reads some columns of one file, with the decimal marks that the whole file shows."""

    kinds: Sequence[Kind]
    positions: Sequence[int]
    marks: Sequence[str]
    missing: Collection[str]

    @classmethod
    def fitting(
        cls,
        table: Table,
        blocks: Iterable[list[Column]],
        kinds: Sequence[Kind],
        missing: Collection[str],
        decimal: str,
        decimal_option: str,
    ) -> "ValueReader":
        positions = [table.position(kind.name, "the run needs") for kind in kinds]
        evidence = [MarkEvidence() for _ in kinds]
        absent = missing_keys(missing, among_numbers=True)
        for block in blocks:
            for kind, position, found in zip(kinds, positions, evidence, strict=True):
                if kind.is_number:
                    found.add(block[position], absent)
        marks = settle_marks(evidence, decimal, table.prefers_points, decimal_option)
        named = list(zip(kinds, marks, evidence, strict=True))
        remarks = {
            "Read with a decimal comma": [
                kind for kind, mark, _ in named if kind.is_number and mark == "comma"
            ],
            "Read with commas between thousands": [
                kind for kind, mark, found in named if mark == "point" and "comma" in found.unclear
            ],
        }
        table.notes += [
            f"{remark}: {listed(quoted(kind.name) for kind in those)}."
            for remark, those in remarks.items()
            if those
        ]
        return cls(kinds, positions, marks, missing)

    def read(self, block: list[Column]) -> Values:
        values = {}
        for kind, position, mark in zip(self.kinds, self.positions, self.marks, strict=True):
            column, absent = block[position], missing_keys(self.missing, kind.is_number)
            if kind.is_number:
                values[kind.name] = read_numbers(column, mark, kind.unit, absent)
            else:
                labels = {
                    cell: "" if key(cell) in absent else tidy(cell) for cell in set(column.cells)
                }
                values[kind.name] = np.array([labels[cell] for cell in column.cells], object)
        return values


def is_missing(values: np.ndarray) -> np.ndarray:
    return values == "" if values.dtype == object else np.isnan(values)
