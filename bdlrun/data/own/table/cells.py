"""A table's cells as its file has them, before they are parsed.

A column of cells is a pandas Series. Its index holds the row numbers that messages give, and the
name of that index is the file. A text file gives columns of text. Workbooks and data frames also
have real numbers, so their columns may be float64, or objects where the two are mixed.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bdlrun.preprocessing.columns import as_text, label_key

Cell = str | float
# A row's number, as an editor or a spreadsheet shows it, and its cells.
Row = tuple[int, list[Cell]]
# Reads a table from its start, in frames of cells that have at most the given number of rows.
Blocks = Callable[[int], Iterator[pd.DataFrame]]
# Arrow holds text compactly and searches it without Python, in pandas 2 as in pandas 3.
TEXT = pd.StringDtype("pyarrow")

_MISSING = frozenset(("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "?", "\\n"))
# These are missing only among numbers. As labels they can be meant: a garage of "none".
_MISSING_NUMBER = _MISSING | {"none", "nil", "missing", "-", "--", ".", "..", "\u2013", "\u2014"}
_INVISIBLE = dict.fromkeys(map(ord, "\0\x1a\u200b\u200e\u200f\ufeff"))
# A larger whole number is kept as text, because a float would lose its last digits.
_LARGEST_EXACT_INTEGER = 2**53
# As a Python object a cell takes ten times its size in the file, so only this many are at a time.
_CELLS_IN_A_PIECE = 500_000
# A message cuts a longer cell short.
_LONGEST_QUOTATION = 60


def stripped(text: str) -> str:
    """Removes invisible characters, and the spaces at both ends."""
    return (text if text.isprintable() else text.translate(_INVISIBLE)).strip()


def as_cell(value: Any) -> Cell:
    """Keeps a number, and turns any other value of a workbook or a data frame into text."""
    if isinstance(value, np.generic):
        value = value.item()
    # A database's exact numbers come in Parquet as decimals.
    if isinstance(value, Decimal):
        value = int(value) if value.is_finite() and value == int(value) else float(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        is_too_long = isinstance(value, int) and abs(value) > _LARGEST_EXACT_INTEGER
        return str(value) if is_too_long else value
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return "" if value is None else stripped(text)


def filled_width(cells: list[Cell]) -> int:
    """Returns the length of a row without the empty cells at its end."""
    width = len(cells)
    while width and cells[width - 1] == "":
        width -= 1
    return width


def blocks_of_rows(rows: Iterable[Row], size: int) -> Iterator[pd.DataFrame]:
    """Gathers rows of one length into frames of cells, `size` rows at a time."""
    remaining = iter(rows)
    for first in remaining:
        width = len(first[1])
        block = chain([first], islice(remaining, size - 1))
        numbers: list[int] = []
        pieces = []
        while piece := dict(islice(block, max(1, _CELLS_IN_A_PIECE // width))):
            numbers += piece
            pieces.append(_stored_compactly(list(chain.from_iterable(piece.values())), width))
        yield _frame((_joined_column(pieces, width, i) for i in range(width)), np.array(numbers))


def _stored_compactly(cells: list[Cell], width: int) -> Any:
    """Takes cells row by row, and returns them column by column. Text alone is put in Arrow."""
    order = np.arange(len(cells)).reshape(-1, width).T.ravel()
    try:
        return pa.array(cells, pa.large_string()).take(order)
    except pa.ArrowTypeError:  # A workbook has real numbers too.
        return np.array(cells, object)[order]


def _joined_column(pieces: list[Any], width: int, position: int) -> Any:
    parts = []
    for piece in pieces:
        rows = len(piece) // width
        parts.append(piece[position * rows : (position + 1) * rows])
    if all(isinstance(part, pa.Array) for part in parts):
        return TEXT.__from_arrow__(pa.concat_arrays(parts))
    return _narrowed(np.concatenate([np.asarray(part, object) for part in parts]))


def blocks_of_frame(frame: pd.DataFrame, first_row: int, size: int) -> Iterator[pd.DataFrame]:
    """Cuts a frame of any dtypes into frames of cells, numbering its rows from `first_row`."""
    for start in range(0, len(frame), size):
        block = frame.iloc[start : start + size]
        columns = (_as_cells(column) for _, column in block.items())
        yield _frame(columns, np.arange(len(block)) + first_row + start)


def _frame(columns: Iterable[Any], row_numbers: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(columns)), row_numbers, copy=False)


def _as_cells(column: pd.Series) -> Any:
    if column.dtype.kind in "iuf":
        numbers = column.to_numpy(float, na_value=np.nan)
        if column.dtype.kind == "f" or not (np.abs(numbers) >= _LARGEST_EXACT_INTEGER).any():
            return numbers
    values = np.where(column.array.isna(), None, column.array.astype(object))
    return _narrowed(np.fromiter(map(as_cell, values), object))


def _narrowed(cells: np.ndarray) -> Any:
    """Stores an array of objects as text or as floats, if all its cells are of one of the two."""
    content = pd.api.types.infer_dtype(cells)
    if content == "string":
        return pd.array(cells, TEXT)
    is_numeric = content in ("integer", "floating", "mixed-integer-float")
    return cells.astype(float) if is_numeric else cells


def columns_of(cells: pd.DataFrame) -> list[pd.Series]:
    """Returns the columns in order, also where their names are empty or repeat."""
    return [column for _, column in cells.items()]


def arrow_texts(column: pd.Series) -> Any:
    """Returns the cells as an Arrow array, in which a real number is null.

    Arrow's own functions are called on it, since `Series.str` costs more than the work itself in a
    table of many short columns.
    """
    if column.dtype == TEXT:
        return pa.array(column.array)
    if column.dtype == float:
        return pa.nulls(len(column), pa.string())
    return pa.array([cell if isinstance(cell, str) else None for cell in column], pa.string())


def contains(column: pd.Series, pattern: str) -> np.ndarray:
    """Whether each cell is text with a match of the pattern, which has the syntax of RE2."""
    return np.asarray(pc.match_substring_regex(arrow_texts(column), pattern).fill_null(False))


def factorized(column: pd.Series) -> tuple[np.ndarray, list[Cell]]:
    """Returns each row's index into the distinct cells, and those in order of appearance."""
    codes, distinct = pd.factorize(column.values, use_na_sentinel=False)
    return codes, np.asarray(distinct, object).tolist()


def cell_counts(column: pd.Series) -> dict[Cell, int]:
    codes, distinct = factorized(column)
    return dict(zip(distinct, np.bincount(codes).tolist(), strict=True))


def map_cells(function: Callable[[Cell], Any], column: pd.Series, dtype: type) -> np.ndarray:
    """Returns the function's result for each row, calling it once for each distinct cell."""
    codes, distinct = factorized(column)
    return np.fromiter(map(function, distinct), dtype, len(distinct))[codes]


def missing_keys(name: str, spellings: Collection[str], among_numbers: bool) -> frozenset[str]:
    """Returns the `label_key` of each way to write a missing value in the column of this name.

    `spellings` are the user's own. One such as `age:99` holds only for the column `age`.
    """
    for_all, by_column = _sorted_spellings(tuple(spellings))
    usual = _MISSING_NUMBER if among_numbers else _MISSING
    return usual.union(for_all, by_column.get(label_key(name), ()))


@lru_cache(maxsize=1)
def _sorted_spellings(spellings: tuple[str, ...]) -> tuple[set[str], dict[str, set[str]]]:
    """Returns the keys that hold for all columns, and the others by their column's key."""
    for_all, by_column = set(), defaultdict(set)
    for spelling in spellings:
        # Either the name or the cell may have a colon of its own, as a time of day does.
        for colon in re.finditer(":", spelling):
            name, text = spelling[: colon.start()], spelling[colon.end() :]
            by_column[label_key(name)].add(label_key(text))
        for_all.add(label_key(spelling))
    return for_all, by_column


def is_among(column: pd.Series, keys: Collection[str]) -> np.ndarray:
    return map_cells(lambda cell: label_key(cell) in keys, column, bool)


def counts_up(cells: list[Cell]) -> bool:
    """Whether the cells count from 0 or from 1, as row numbers do."""
    return len(cells) > 2 and any(
        all(label_key(cell) == str(number) for number, cell in enumerate(cells, start))
        for start in (0, 1)
    )


def quoted(cell: Cell) -> str:
    text = as_text(cell)
    is_short = len(text) <= _LONGEST_QUOTATION
    return repr(text if is_short else text[: _LONGEST_QUOTATION - 3] + "...")


def named(column: pd.Series) -> str:
    """Returns the words for a column in a message: 'area' of houses.csv."""
    return f"{quoted(column.name)} of {column.index.name}"


def first_cell(column: pd.Series) -> str:
    """Returns the words for a column's first cell in a message: 'big' in row 7."""
    return f"{quoted(column.iloc[0])} in row {column.index[0]}"
