"""Numbers as people write them."""

import math
import re
import unicodedata
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from bdlrun.data.own.table.cells import Cell, Column, key, quoted
from bdlrun.data.own.table.decisions import UndecidedError

CURRENCIES = "$€£¥₹"
_LARGEST = float(np.finfo(np.float32).max)
# What programs write. Nearly all cells are like this, so it has short cuts.
_PLAIN = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?")
_GROUPED_BY_A_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_WITH_POINT = re.compile(
    r"(?:(?:\d+|[1-9]\d{0,2}([, '\u2019])\d{3}(?:\1\d{3})*|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d*)?"
    r"|\.\d+)(?:[eE][-+]?\d+)?"
)
_DECORATED = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<currency>[{CURRENCIES}]) ?(?P<late_sign>-?))?"
    r"(?P<digits>[.,]?\d(?:[\d., '\u2019]*\d)?\.?(?:[eE][-+]?\d+)?)"
    rf"(?P<unit> ?[%{CURRENCIES}]| ?°[CF]?| [^\W\d]\S{{0,11}})?"
)
_SWAP_MARKS = str.maketrans(",.", ".,")
_GROUPING = dict.fromkeys(map(ord, ", '\u2019"))


class Readings(NamedTuple):
    """A cell's value under each decimal mark, or None where that mark does not fit."""

    point: float | None
    comma: float | None
    unit: str = ""


def is_plain_number(cell: Cell) -> bool:
    return not isinstance(cell, str) or _PLAIN.fullmatch(cell) is not None


def readings(cell: Cell) -> Readings | None:
    if not isinstance(cell, str):
        return Readings(float(cell), float(cell))
    if _PLAIN.fullmatch(cell):
        is_whole = "." not in cell or _GROUPED_BY_A_POINT.fullmatch(cell)
        return Readings(float(cell), float(cell.replace(".", "")) if is_whole else None)
    if key(cell).lstrip("+-") in ("inf", "infinity", "∞"):
        return Readings(math.inf, math.inf)
    # Not NFKC throughout, which would turn 10² into 102.
    text = "".join(map(_plain_character, cell))
    in_brackets = text.startswith("(") and text.endswith(")")
    parts = _DECORATED.fullmatch(text[1:-1] if in_brackets else text)
    if parts is None or (parts["currency"] and parts["unit"]):
        return None
    signs = parts["sign"] + (parts["late_sign"] or "") + "-" * in_brackets
    if len(signs) > 1:
        return None
    unit = (parts["currency"] or parts["unit"] or "").strip()
    digits = parts["digits"]
    point, comma = (
        _value(spelling, signs, unit) for spelling in (digits, digits.translate(_SWAP_MARKS))
    )
    return None if point is None and comma is None else Readings(point, comma, unit)


def _plain_character(character: str) -> str:
    if character.isspace() or unicodedata.east_asian_width(character) == "F":
        return unicodedata.normalize("NFKC", character)
    return "-" if character in "\u2212\u2013" else character


def _value(digits: str, sign: str, unit: str) -> float | None:
    if not _WITH_POINT.fullmatch(digits):
        return None
    value = float(sign + digits.translate(_GROUPING))
    return value / 100 if unit == "%" else value


def read_numbers(column: Column, mark: str, unit: str, missing: Collection[str]) -> np.ndarray:
    """Float64 values, NaN where they are missing."""
    # A code such as -999 stands for a missing value however many decimals it is written with.
    codes = [_preferring(mark, found) for found in map(readings, missing) if found]
    is_plain = is_plain_number if mark == "point" and not unit else lambda _: False
    values = np.array([float(cell) if is_plain(cell) else np.nan for cell in column.cells])
    for index in np.flatnonzero(~(np.abs(values) <= _LARGEST)).tolist():
        cell, values[index] = column.cells[index], np.nan
        found = readings(cell)
        value = getattr(found, mark, None)
        if found is None or value is None:
            expected = "a number" if found is None else f"a number with a decimal {mark}"
        elif isinstance(cell, str) and not _has_unit(found, unit):
            expected = f"a number in {quoted(unit)}" if unit else "a number without a unit"
        elif abs(value) > _LARGEST:
            expected = f"a finite number below {_LARGEST:.0e}"
        else:
            values[index] = value
            continue
        if key(cell) not in missing:
            raise UndecidedError(
                f"Column {column} has {column.describe(index)}, where {expected} belongs. "
                f"Correct the cell{', or empty it if the value is missing' * bool(missing)}.",
                ("ignore", [column.name]),
            )
    return np.where(np.isin(values, codes), np.nan, values)


def _preferring(mark: str, found: Readings) -> float:
    return next(value for value in (getattr(found, mark), *found[:2]) if value is not None)


def _has_unit(found: Readings, unit: str) -> bool:
    """A bare 45 among percentages or kilometres could be on another scale. Among prices, not."""
    return found.unit == unit or (not found.unit and unit in CURRENCIES)
