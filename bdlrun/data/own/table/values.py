"""From cells to values: float64 numbers, NaN if missing, or labels, empty if missing."""

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from bdlrun.data.own.table.cells import Column, key, missing_keys, tidy
from bdlrun.data.own.table.decisions import for_all
from bdlrun.data.own.table.encoding import Kind, NumberInput, Values
from bdlrun.data.own.table.marks import decimal_marks
from bdlrun.data.own.table.numbers import read_numbers
from bdlrun.data.own.table.table import Table


def value_reader(
    table: Table,
    blocks: Iterable[list[Column]],
    kinds: Sequence[Kind],
    missing: Collection[str],
    decimal: str,
) -> tuple[Callable[[list[Column]], Values], dict[str, int]]:
    """What reads a block, with the decimal marks that all `blocks` show; and where each kind is."""
    positions = {kind.name: table.position(kind.name, "the run needs") for kind in kinds}
    names = [kind.name for kind in kinds if isinstance(kind, NumberInput)]
    numbers = ([block[positions[name]] for name in names] for block in blocks)
    no_number, no_label = missing_keys(missing, True), missing_keys(missing, False)
    marks = dict(zip(names, decimal_marks(table, numbers, no_number, decimal), strict=True))

    def read_column(kind: Kind, column: Column) -> tuple[str, np.ndarray]:
        if isinstance(kind, NumberInput):
            return kind.name, read_numbers(column, marks[kind.name], kind.unit, no_number)
        labels = {cell: "" if key(cell) in no_label else tidy(cell) for cell in set(column.cells)}
        return kind.name, np.array([labels[cell] for cell in column.cells], object)

    def read(block: list[Column]) -> Values:
        return dict(for_all(read_column, kinds, [block[i] for i in positions.values()]))

    return read, positions


def is_missing(values: np.ndarray) -> np.ndarray:
    return values == "" if values.dtype == object else np.isnan(values)
