"""From cells to values: float64 numbers, NaN if missing, or labels, empty if missing."""

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from bdlrun.data.own.table.cells import Column, key, missing_keys, tidy
from bdlrun.data.own.table.dates import date_order, read_dates
from bdlrun.data.own.table.decisions import for_all
from bdlrun.data.own.table.marks import decimal_marks
from bdlrun.data.own.table.numbers import read_numbers
from bdlrun.data.own.table.table import Table
from bdlrun.preprocessing.columns import DateInput, Kind, NumberInput

Values = dict[str, np.ndarray]


def value_reader(
    table: Table,
    blocks: Callable[[], Iterable[list[Column]]],
    kinds: Sequence[Kind],
    missing: Collection[str],
    decimal: str,
) -> tuple[Callable[[list[Column]], Values], dict[str, int]]:
    """What reads a block, as all `blocks` show it is written; and where each kind is."""
    positions = {kind.name: table.position(kind.name, "the run needs") for kind in kinds}
    names = [kind.name for kind in kinds if type(kind) is NumberInput]
    numbers = ([block[positions[name]] for name in names] for block in blocks())
    any_missing = missing_keys([text for name in names for text in missing_in(name, missing)], True)
    marks = dict(zip(names, decimal_marks(table, numbers, any_missing, decimal), strict=True))
    orders = {
        kind.name: date_order(
            (block[positions[kind.name]] for block in blocks()),
            kind.order,
            "Write its dates as 2024-01-31.",
        )
        for kind in kinds
        if isinstance(kind, DateInput)
    }

    def read_column(kind: Kind, column: Column) -> tuple[str, np.ndarray]:
        absent = missing_keys(missing_in(kind.name, missing), isinstance(kind, NumberInput))
        if isinstance(kind, DateInput):
            return kind.name, read_dates(column, orders[kind.name], absent)
        if isinstance(kind, NumberInput):
            return kind.name, read_numbers(column, marks[kind.name], kind.unit, absent)
        labels = {cell: "" if key(cell) in absent else tidy(cell) for cell in set(column.cells)}
        return kind.name, np.array([labels[cell] for cell in column.cells], object)

    def read(block: list[Column]) -> Values:
        return dict(for_all(read_column, kinds, [block[i] for i in positions.values()]))

    return read, positions


def is_missing(values: np.ndarray) -> np.ndarray:
    return values == "" if values.dtype == object else np.isnan(values)


def missing_in(name: str, missing: Collection[str]) -> list[str]:
    """The user's spellings of a missing value in this column. `age:99` holds for `age` alone."""
    own = [text.rpartition(":") for text in missing]
    return [*missing, *(text for column, _, text in own if column and key(column) == key(name))]
