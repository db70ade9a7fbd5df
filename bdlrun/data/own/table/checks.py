"""Refuses a table that is too large, or whose rows or values are likely not what they seem."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from bdlrun.core.wording import counted, listed
from bdlrun.data.own.table.cells import (
    Cell,
    columns_of,
    contains,
    counts_up,
    factorized,
    first_cell,
    is_among,
    map_cells,
    named,
    quoted,
)
from bdlrun.data.own.table.decisions import UndecidedError, override
from bdlrun.data.own.table.formats import is_larger_than
from bdlrun.data.own.table.numbers import readings
from bdlrun.data.own.table.table import Table
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import CategoryInput, Kind, NumberInput, as_text, label_key
from bdlrun.settings import TableSettings

# A table to train on is held in memory, unlike one to predict for. These limits bound that memory.
# The last two hold for the table as it is read, and again for its encoded inputs.
MOST_BYTES = 5_000_000_000
# A gigabyte of text has nearly this many cells if each is a single digit, as genotypes are.
MOST_CELLS = 600_000_000
# The genes of a human, with those that code for no protein, are about 60,000.
MOST_COLUMNS = 100_000
_SHRINK = "Keep fewer rows or columns, or encode it yourself and use dataset=arrays."

_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean):?")
# Spreadsheets label a subtotal with its group, as in "North Total".
_IN_A_SUBTOTAL = r"(?i)\b(?:(?:sub)?totals?|sum|(?:zwischen)?summe|gesamt|ergebnis)\b"
# A total may have been rounded by this fraction.
_SUM_TOLERANCE = 1e-4
# With fewer values above it, a value is their sum by chance too often.
_FEWEST_SUMMANDS = 5

# People code a missing value as a round negative number, as nines, as one digit again and again,
# or as the end of a 16-bit range.
_LIKE_A_CODE = re.compile(
    r"-\d|-\d\d?0+|-?9+[6-9](?:\.\d+)?|-?9\.9+|(?:-|(?=\d{3}))(\d)\1+|-?3276[78]|65535"
)
# Surveys have several codes side by side, for "refused" and "does not know".
_MOST_CODES_AT_AN_END = 3
# A code lies at least this many of the column's usual steps from its other values.
_STEPS_TO_A_CODE = 5
# Among other negative numbers, -1 to -8 are ordinary.
_LEAST_LARGE_CODE = 9
# A number that is not like a code must lie this many times their range from the other values.
_RANGES_TO_ANY_NUMBER = 10
# With fewer other values than this, their range says too little.
_FEWEST_OTHER_VALUES = 10
# A key that names more columns is too long to paste, so a code that no other column has goes bare.
_MOST_COLUMNS_IN_A_KEY = 30
# With fewer rows to each of its values, a sorted target is likelier a quantity than a class.
_FEWEST_ROWS_OF_A_SORTED_CLASS = 5


def check_file_size(path: Path, most_bytes: int | None = None, remedy: str = _SHRINK) -> None:
    most_bytes = most_bytes or MOST_BYTES
    if is_larger_than(path, most_bytes):
        unpacked = "" if path.stat().st_size > most_bytes else " once unpacked"
        raise UsageError(
            f"{path} takes more than {most_bytes / 1e6:,.0f} MB{unpacked}, the limit for a table. "
            f"{remedy}"
        )


def check_encoded_size(values: pd.DataFrame, inputs: Sequence[Kind]) -> None:
    """Counts an input for each label, before the memory for those is taken."""
    features = sum(
        values[kind.name].nunique() if isinstance(kind, CategoryInput) else 1 for kind in inputs
    )
    _check_shape("Encoded, the table", len(values), features)


def _check_shape(subject: str, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise UsageError(
            f"{subject} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. {_SHRINK}"
        )
    if rows * columns > MOST_CELLS:
        raise UsageError(f"{subject} has more than {MOST_CELLS:,} cells, the limit. {_SHRINK}")


def check_label_count(column: pd.Series, labels: set[str], most: int, remedy: str) -> None:
    if len(labels) > most:
        raise UndecidedError(
            f"Column {named(column)} has {len(labels):,} different labels "
            f"({listed(map(quoted, sorted(labels)), 3)}), and the limit is {most:,}. {remedy}, "
            "or raise dataset.max_categories.",
            ("max_categories", len(labels)),
        )


def checked_cells(table: Table) -> pd.DataFrame:
    """Reads all cells of a table whose rows have targets.

    It refuses rows that are labelled as totals, which would swamp the true examples.
    """
    width = len(table.names)
    _check_shape(table.source, table.count_rows() if table.count_rows else 0, width)
    cells = next(table.blocks(MOST_CELLS // width + 1))
    _check_shape(table.source, len(cells), width)
    columns = columns_of(cells)
    for column in columns:
        last = label_key(column.iloc[-1])
        if _TOTAL.fullmatch(last) and is_among(column, [last]).sum() == 1:
            raise _last_row_error(cells, f"has {quoted(column.iloc[-1])}")
    for column in columns:
        _refuse_subtotals(column, columns)
    return cells


def _refuse_subtotals(labels: pd.Series, columns: list[pd.Series]) -> None:
    """Refuses rows with a label like a total's, if most add up the rows above or below them."""
    positions = np.flatnonzero(contains(labels, _IN_A_SUBTOTAL)).tolist()
    # Each total needs two rows to add up.
    if not 0 < 3 * len(positions) <= len(labels):
        return
    totals = labels.iloc[positions]
    if any(_add_up(map_cells(_summand, column, float), positions) for column in columns):
        raise UsageError(
            f"Column {named(labels)} has {first_cell(totals)}, which holds the sums of other "
            f"rows. Remove the rows of totals ({listed(totals.index)}), or give them another "
            "label if they are ordinary rows."
        )


def _summand(cell: Cell) -> float:
    found = readings(cell)
    return (found.point or found.comma or 0.0) if found else 0.0


def _add_up(values: np.ndarray, positions: list[int]) -> bool:
    def is_sum(total: float, summands: np.ndarray) -> bool:
        is_close = math.isclose(total, summands.sum(), rel_tol=_SUM_TOLERANCE)
        return is_close and total != 0 and int(np.count_nonzero(summands)) > 1

    between = [values[start + 1 : end] for start, end in pairwise([-1, *positions, len(values)])]
    above, below = between[:-1], between[1:]
    return any(
        2 * sum(map(is_sum, values[positions], side)) > len(positions) for side in (above, below)
    )


def refuse_last_row_of_sums(values: pd.DataFrame) -> None:
    """Refuses a last row that has no label, if most of its numbers are their columns' sums."""
    columns = [c for c in values.select_dtypes(float).to_numpy().T if not math.isnan(c[-1])]
    if 2 * sum(map(_ends_in_sum, columns)) > len(columns):
        raise _last_row_error(values, "holds the sums of the rows above")


def _ends_in_sum(values: np.ndarray) -> bool:
    last, summands = values[-1], values[:-1][np.nan_to_num(values[:-1]) != 0]
    is_close = math.isclose(last, summands.sum(), rel_tol=_SUM_TOLERANCE)
    return is_close and len(summands) >= _FEWEST_SUMMANDS and bool(last > np.nanmax(values[:-1]))


def _last_row_error(frame: pd.DataFrame, symptom: str) -> UsageError:
    return UsageError(
        f"Row {frame.index[-1]} of {frame.index.name}, the last, {symptom}, so it seems to be a "
        "row of totals. Remove it, or move it up if it is an ordinary row."
    )


def ask_about_row_numbers(first: pd.Series, target: pd.Series) -> None:
    """In a file that is sorted by class, a row's number gives its class away."""
    codes, classes = factorized(target)
    is_sorted = len(classes) > 1 and (np.diff(codes) >= 0).all()
    are_classes = len(classes) * _FEWEST_ROWS_OF_A_SORTED_CLASS <= len(target)
    if is_sorted and are_classes and counts_up(first.tolist()):
        raise UndecidedError(
            f"Column {named(first)} counts the rows, which are sorted by {quoted(target.name)}, "
            "so it would give the target away. If it is a row number, add it to dataset.ignore. "
            "If it is a real input, add it to dataset.numbers.",
            ("ignore", [first.name]),
        )


def ask_about_codes(values: pd.DataFrame, kinds: Sequence[Kind], settings: TableSettings) -> None:
    """Asks whether a number such as -200 or 9999 was measured, or stands for a missing value."""
    if "all" in settings.measured:
        return
    measured = set(map(label_key, settings.measured))
    numbers = values[[kind.name for kind in kinds if type(kind) is NumberInput]]
    found = (code for _, column in numbers.items() for code in _outliers(column.to_numpy()))
    if not (codes := [code for code in dict.fromkeys(found) if label_key(code) not in measured]):
        return
    causes, missing = [], []
    for code in codes:
        rows = (numbers == code).sum()
        holders = rows.index[rows > 0]
        names = [name for name in holders if code in _outliers(numbers[name].to_numpy(), code)]
        places = (f"{quoted(name)} ({counted(rows[name], 'row')})" for name in names)
        causes.append(f"{as_text(code)} repeats far from all other values in {listed(places)}.")
        labels = (values[kind.name] for kind in kinds if isinstance(kind, CategoryInput))
        is_only_a_code = len(names) == len(holders) and set(settings.targets).isdisjoint(names)
        if (
            len(names) > _MOST_COLUMNS_IN_A_KEY
            and is_only_a_code
            and not any(is_among(column.dropna(), [label_key(code)]).any() for column in labels)
        ):
            missing.append(as_text(code))
        else:
            missing += [f"{name}:{as_text(code)}" for name in names]
    as_missing = override("missing", [*settings.missing, *missing])
    as_measured = override("measured", [*settings.measured, *map(as_text, codes)])
    raise UndecidedError(
        f"{' '.join(causes)} Is that a code for a missing value? If so, add {as_missing}. If it is "
        f"a real value, add {as_measured}.",
        ("missing", missing),
    )


def _outliers(values: np.ndarray, known_code: float | None = None) -> Iterator[float]:
    """Gives the values that repeat far from all others. A `known_code` need not repeat.

    Zero is never one, since many quantities are often exactly nothing.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    indices = range(len(distinct))
    ends = sorted({*indices[:_MOST_CODES_AT_AN_END], *indices[-_MOST_CODES_AT_AN_END:]})
    like_codes = [i for i in ends if _LIKE_A_CODE.fullmatch(as_text(float(distinct[i])))]
    for index in ends:
        value = float(distinct[index])
        if value == 0 or (counts[index] < 2 and value != known_code):
            continue
        if len(others := np.delete(distinct, [*like_codes, index])) < 2:
            continue
        gap, extent = np.abs(others - value).min(), np.ptp(others)
        if index in like_codes:
            # Among quantities that are never negative, -200 is far however large they get.
            is_far = value < 0 <= others[0] or (
                gap > extent / 2 and abs(value) >= _LEAST_LARGE_CODE
            )
            if is_far and gap >= _STEPS_TO_A_CODE * np.median(np.diff(others)):
                yield value
        elif len(others) >= _FEWEST_OTHER_VALUES and gap > _RANGES_TO_ANY_NUMBER * extent:
            yield value
