"""What a single cell says, and when two spellings are the same name or label."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

# Workbooks and data frames have real numbers, to which no decimal mark applies.
Cell = str | float
# The row's number as an editor or a spreadsheet shows it, and its cells.
Row = tuple[int, list[Cell]]
Rows = Callable[[], Iterator[Row]]

_FRAME_ROWS_AT_ONCE = 1000
_MISSING = frozenset(("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "?", "\\n"))
# Among labels, these can be meant: a garage of "none", or the classes "+" and "-".
_MISSING_NUMBER = _MISSING | {"none", "nil", "missing", "-", "--", ".", "..", "\u2013", "\u2014"}
_INVISIBLE = dict.fromkeys(map(ord, "\0\x1a\u200b\u200e\u200f\ufeff"))
_WHOLE = re.compile(r"(-?)0*(\d+)(?:[.,]00?)?")
_FRACTION = re.compile(r"-?\d+,\d+")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = (
    r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d{4}|\d\d)|(?:19|20)\d\d-(?:0\d|1[012])"
    rf"|(?:\d\d?[-. ]+)?{_MONTH}[-, ]+(?:\d\d?,? )?\d\d(?:\d\d)?"
)
_TIME = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?(?:[ap]m|z|utc|[-+]\d\d:?\d\d))?"
_DATE = re.compile(rf"(?:{_DAY})(?:[ t]{_TIME})?|{_TIME}")


@dataclass(frozen=True)
class Column:
    name: str
    cells: Sequence[Cell]
    rows: Sequence[int]
    source: str

    def __str__(self) -> str:
        return f"{quoted(self.name)} of {self.source}"

    def describe(self, index: int) -> str:
        return f"{quoted(self.cells[index])} in row {self.rows[index]}"

    def take(self, indices: Sequence[int]) -> "Column":
        cells, rows = [self.cells[i] for i in indices], [self.rows[i] for i in indices]
        return replace(self, cells=cells, rows=rows)


def stripped(text: str) -> str:
    return (text if text.isprintable() else text.translate(_INVISIBLE)).strip()


def as_cell(value: Any) -> Cell:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Decimal):  # as a database's exact numbers come in Parquet
        value = int(value) if value.is_finite() and value == int(value) else float(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        # Longer whole numbers are identifiers, whose last digits a float would lose.
        return str(value) if isinstance(value, int) and abs(value) > 2**53 else value
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return "" if value is None else stripped(text)


def numbered_rows(records: Iterable[Iterable[Any]], start: int = 1) -> Iterator[Row]:
    return enumerate((list(map(as_cell, values)) for values in records), start)


def frame_rows(frame: Any, first: int) -> Iterator[Row]:
    """Of a pandas data frame, numbered from `first`."""
    for start in range(0, len(frame), _FRAME_ROWS_AT_ONCE):
        part = frame.iloc[start : start + _FRAME_ROWS_AT_ONCE].astype(object)
        yield from numbered_rows(part.where(part.notna(), None).to_numpy(), first + start)


def as_text(cell: Cell) -> str:
    return cell if isinstance(cell, str) else repr(cell).removesuffix(".0")


def tidy(cell: Cell) -> str:
    return " ".join(unicodedata.normalize("NFC", as_text(cell)).split())


@lru_cache(maxsize=4096)
def key(cell: Cell) -> str:
    """Equal for spellings that differ in letter case or spaces, and for 7, 07 and 7.0."""
    text = tidy(cell).casefold()
    if whole := _WHOLE.fullmatch(text):
        return whole[1] + whole[2]
    return text.replace(",", ".") if _FRACTION.fullmatch(text) else text


def missing_keys(extra: Collection[str], among_numbers: bool) -> frozenset[str]:
    return (_MISSING_NUMBER if among_numbers else _MISSING) | {key(text) for text in extra}


def is_date(cell: Cell) -> bool:
    return _DATE.fullmatch(key(cell)) is not None


def counts_up(cells: Sequence[Cell]) -> bool:
    """From 0 or from 1, as the numbers of rows do."""
    return len(cells) > 2 and any(
        all(cell == i or key(cell) == str(i) for i, cell in enumerate(cells, start))
        for start in (0, 1)
    )


def quoted(cell: Cell) -> str:
    text = as_text(cell)
    return repr(text if len(text) <= 60 else text[:57] + "...")
