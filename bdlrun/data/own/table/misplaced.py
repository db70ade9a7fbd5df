"""Names a row that is out of place: a header that comes again, or cells in the wrong columns.

No key mends such a row, and one that hid its odd cells would leave the others to be misread.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bdlrun.core.randomness import random_subset
from bdlrun.data.own.table.cells import Cell, arrow_texts, quoted
from bdlrun.data.own.table.decisions import UndecidedError
from bdlrun.data.own.table.numbers import readings
from bdlrun.data.own.table.sniffing import trait_of
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import label_key

# About this many evenly spread cells show what is usual in a column.
_CELLS_JUDGED = 1000
# Shifts are the cause of a column's odd cells if they explain most of the first few.
_ODD_CELLS_JUDGED = 5


def refuse_repeated_header(cells: pd.DataFrame) -> None:
    """Refuses a row of the columns' names in any order, as where two files were joined."""
    names = cells.columns.tolist()
    words = (position for position, name in enumerate(names) if name and not readings(name))
    if (position := next(words, None)) is None or len(names) < 2:
        return
    texts = pc.utf8_lower(arrow_texts(cells.iloc[:, position]))
    spellings = pa.array([name.lower() for name in names if name], texts.type)
    suspects = np.flatnonzero(np.asarray(pc.is_in(texts, spellings)))
    # If most rows have a name there, the names are this column's labels.
    if not 0 < 2 * len(suspects) <= len(cells):
        return
    keys = set(map(label_key, names)) - {""}
    for number, *row in cells.iloc[suspects].itertuples(name=None):
        if keys.issubset(map(label_key, row)):
            raise UsageError(
                f"Row {number} of {cells.index.name} repeats the column names, as if two tables "
                "had been joined. Remove that row, and any title above it. If the rows below it "
                "differ in kind, add a column that tells them apart."
            )


@contextmanager
def blaming_shifts(columns: Sequence[pd.Series], position: int) -> Iterator[None]:
    """If the block finds odd cells in this column that belong to a neighbour, it says so."""
    try:
        yield
    except UndecidedError as error:
        if error.odd_cells is None:
            raise
        for column in (columns[i] for i in (position + 1, position - 1) if 0 <= i < len(columns)):
            sample = column.iloc[random_subset(len(column), _CELLS_JUDGED)]
            neighbour = Neighbour(column.index.name, column.name, sample)
            odd = error.odd_cells.iloc[:_ODD_CELLS_JUDGED]
            shifted = [
                (n, cell) for n, cell in odd.items() if neighbour.has_lost(cell, column.loc[n])
            ]
            if 2 * len(shifted) > len(odd):
                raise neighbour.shift_error(*shifted[0]) from error
        raise


class Neighbour:
    """A column's name, and what is usual in it: numbers, dates or certain labels."""

    def __init__(self, source: str, name: Cell, cells: Iterable[Cell]) -> None:
        self._source, self._name = source, name
        counts = Counter(filter(None, map(trait_of, cells)))
        self._usual = {trait for trait, count in counts.items() if count > 1}

    def has_lost(self, beside: Cell, within: Cell) -> bool:
        """Whether a row's cell `beside` this column is usual in it, unlike the one `within` it."""
        return trait_of(beside) in self._usual and trait_of(within) not in self._usual

    def shift_error(self, number: int, beside: Cell) -> UsageError:
        return UsageError(
            f"Row {number} of {self._source} seems to be shifted: its {quoted(beside)} stands "
            f"beside the column {quoted(self._name)}, in which it belongs. Look for a cell that is "
            "lost or split in two, and correct or remove the row."
        )
