"""Numbers as people write them."""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from bdlrun.data.own.table.cells import Cell, Column, key, quoted
from bdlrun.data.own.table.decisions import UndecidedError

CURRENCIES = "$€£¥₹"
LARGEST = float(np.finfo(np.float32).max)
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
    signs = parts["sign"] + (parts["late_sign"] or "") + ("-" if in_brackets else "")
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
    codes = [
        getattr(found, mark) or found.point or found.comma or 0
        for found in map(readings, missing)
        if found
    ]
    texts = column.cells if mark == "point" else list(map(_with_point, column.cells))
    values = np.full(len(texts), np.nan) if unit else _plain_values(texts)
    for index in np.flatnonzero(~(np.abs(values) <= LARGEST)).tolist():
        cell = column.cells[index]
        found = readings(cell)
        expected = _shortfall(found, mark, unit, isinstance(cell, str))
        values[index] = np.nan if expected else getattr(found, mark)
        if expected and key(cell) not in missing:
            raise UndecidedError(
                f"Column {column} has {column.describe(index)}, where {expected} belongs. "
                "Correct the cell, or "
                + ("empty it if the value is missing." if missing else "remove its column."),
                ("ignore", [column.name]),
            )
    return np.where(np.isin(values, codes), np.nan, values)


def _plain_values(cells: Sequence[Cell]) -> np.ndarray:
    """NaN for the cells that need a closer look."""
    with suppress(ValueError):
        if "_" not in "".join(cell for cell in cells if isinstance(cell, str)):  # as in 1_000
            return np.array(cells, float)
    return np.array([float(cell) if is_plain_number(cell) else np.nan for cell in cells])


def _with_point(cell: Cell) -> Cell:
    return cell.translate(_SWAP_MARKS) if isinstance(cell, str) else cell


def _shortfall(found: Readings | None, mark: str, unit: str, is_text: bool) -> str:
    """What belongs in the cell's place, or nothing if it is fine."""
    if found is None or getattr(found, mark) is None:
        return "a number" if found is None else f"a number with a decimal {mark}"
    # A bare 45 among percentages or kilometres could be on another scale. Among prices, not.
    if is_text and found.unit != unit and (found.unit or unit not in CURRENCIES):
        return f"a number in {quoted(unit)}" if unit else "a number without a unit"
    return f"a finite number below {LARGEST:.0e}" if abs(getattr(found, mark)) > LARGEST else ""
