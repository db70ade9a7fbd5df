"""From cells to values: float64 numbers, NaN if missing, or labels, empty if missing."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from bdlrun.data.own.table.cells import Column, key, missing_keys, tidy
from bdlrun.data.own.table.decisions import for_all
from bdlrun.data.own.table.kinds import Kind
from bdlrun.data.own.table.marks import decimal_marks
from bdlrun.data.own.table.numbers import read_numbers
from bdlrun.data.own.table.table import Table

Values = dict[str, np.ndarray]


class ValueReader:
    """Reads some columns of one file, with the decimal marks that all its `blocks` show."""

    def __init__(
        self,
        table: Table,
        blocks: Iterable[list[Column]],
        kinds: Sequence[Kind],
        missing: Collection[str],
        decimal: str,
    ) -> None:
        self._kinds, self._missing = kinds, missing
        self.positions = {kind.name: table.position(kind.name, "the run needs") for kind in kinds}
        names = [kind.name for kind in kinds if kind.is_number]
        numbers = ([block[self.positions[name]] for name in names] for block in blocks)
        marks = decimal_marks(table, numbers, missing_keys(missing, among_numbers=True), decimal)
        self._marks = dict(zip(names, marks, strict=True))

    def read(self, block: list[Column]) -> Values:
        values = for_all(self._read, self._kinds, [block[i] for i in self.positions.values()])
        return dict(zip(self.positions, values, strict=True))

    def _read(self, kind: Kind, column: Column) -> np.ndarray:
        absent = missing_keys(self._missing, kind.is_number)
        if kind.is_number:
            return read_numbers(column, self._marks[kind.name], kind.unit, absent)
        labels = {cell: "" if key(cell) in absent else tidy(cell) for cell in set(column.cells)}
        return np.array([labels[cell] for cell in column.cells], object)


def is_missing(values: np.ndarray) -> np.ndarray:
    return values == "" if values.dtype == object else np.isnan(values)
