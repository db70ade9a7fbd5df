"""Noticing a row of totals, which would pass for one more example and swamp the others."""

import math
import re

import numpy as np

from bdlrun.data.own.table.cells import Column, key, quoted
from bdlrun.data.own.table.encoding import Values
from bdlrun.errors import UsageError

_LABEL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean):?")
# With fewer values above it, one is their sum by chance too often.
_FEWEST_SUMMANDS = 5


def refuse_labelled_totals(columns: list[Column]) -> None:
    for column in columns:
        last = key(column.cells[-1])
        if _LABEL.fullmatch(last) and sum(key(cell) == last for cell in column.cells) == 1:
            raise _totals(column, f"has {quoted(column.cells[-1])}")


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
