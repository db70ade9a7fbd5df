"""Noticing rows of totals, which would pass for further examples and swamp the others."""

import math
import re
from itertools import pairwise

import numpy as np

from bdlrun.core.wording import listed
from bdlrun.data.own.table.cells import Cell, Column, key, quoted
from bdlrun.data.own.table.numbers import readings
from bdlrun.data.own.table.values import Values
from bdlrun.errors import UsageError

_LABEL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean):?")
# Spreadsheets label a subtotal with its group, as in "North Total".
_IN_A_LABEL = re.compile(r"\b((sub)?totals?|sum|(zwischen)?summe|gesamt|ergebnis)\b", re.IGNORECASE)
# With fewer values above it, one is their sum by chance too often.
_FEWEST_SUMMANDS = 5


def refuse_labelled_totals(columns: list[Column]) -> None:
    for column in columns:
        last = key(column.cells[-1])
        if _LABEL.fullmatch(last) and sum(key(cell) == last for cell in column.cells) == 1:
            raise _totals(column, f"has {quoted(column.cells[-1])}")


def refuse_subtotals(columns: list[Column]) -> None:
    """Rows that are labelled as totals, and mostly add up the rows above or below them."""
    for column in columns:
        labels = {c for c in set(column.cells) if isinstance(c, str) and _IN_A_LABEL.search(c)}
        marked = [i for i, cell in enumerate(column.cells) if cell in labels] if labels else []
        # A total needs two rows to add up.
        if 0 < 3 * len(marked) <= len(column.cells) and any(
            _add_up(np.array([*map(_number, other.cells)]), marked) for other in columns
        ):
            raise UsageError(
                f"Column {column} has {column.describe(marked[0])}, which holds the sums of other "
                f"rows. Remove the rows of totals ({listed(column.rows[i] for i in marked)}), or "
                "add dataset.verbatim=true if they are ordinary rows."
            )


def _number(cell: Cell) -> float:
    found = readings(cell)
    return (found.point or found.comma or 0.0) if found else 0.0


def _add_up(values: np.ndarray, marked: list[int]) -> bool:
    between = [values[a + 1 : b] for a, b in pairwise([-1, *marked, len(values)])]
    matches = (
        [
            np.count_nonzero(part) > 1
            and total != 0
            and math.isclose(total, part.sum(), rel_tol=1e-4)
            for total, part in zip(values[marked], parts, strict=True)
        ]
        for parts in (between[:-1], between[1:])
    )
    return any(2 * sum(own) > len(marked) for own in matches)


def refuse_sums(values: Values, columns: list[Column]) -> None:
    """For a last row without a label, most of whose numbers are sums."""
    numbers = [v for v in values.values() if v.dtype != object and not math.isnan(v[-1])]
    if 2 * sum(map(_ends_in_sum, numbers)) > len(numbers):
        raise _totals(columns[0], "holds the sums of the rows above")


def _ends_in_sum(values: np.ndarray) -> bool:
    summands = int(np.count_nonzero(np.nan_to_num(values[:-1])))
    is_sum = math.isclose(values[-1], np.nansum(values[:-1]), rel_tol=1e-4)
    return summands >= _FEWEST_SUMMANDS and is_sum and bool(values[-1] > np.nanmax(values[:-1]))


def _totals(column: Column, sign: str) -> UsageError:
    return UsageError(
        f"Row {column.rows[-1]} of {column.source}, the last, {sign}, so it seems to be a row of "
        "totals. Remove it, or move it up if it is an ordinary row."
    )
