"""Numbers as people write them, and which decimal mark a column uses."""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bdlrun.data.own.table.cells import Cell, Column, key, quoted
from bdlrun.errors import UsageError

CURRENCIES = "$€£¥₹"
_LARGEST = float(np.finfo(np.float32).max)
# What programs write. Nearly all cells are like this, so it has short cuts.
_PLAIN = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+(?:[eE][-+]?\d+)?)?")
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


@dataclass
class MarkEvidence:
    """A column's first cell that needs a point, that needs a comma, and that reads both ways."""

    column: str = ""
    needs: dict[str, str] = field(default_factory=dict)
    # By the sign that the cell holds: 1.234 or 1,234.
    unclear: dict[str, str] = field(default_factory=dict)

    def add(self, column: Column, missing: Collection[str]) -> None:
        self.column = str(column)
        for index, cell in enumerate(column.cells):
            if not isinstance(cell, str) or cell.isdecimal():
                continue
            found = readings(cell)
            if found is None or found.point == found.comma:
                continue
            seen = self.needs if found.point is None or found.comma is None else self.unclear
            is_comma = found.point is None or (seen is self.unclear and "," in cell)
            mark = "comma" if is_comma else "point"
            if mark not in seen and key(cell) not in missing:
                seen[mark] = column.describe(index)


def settle_marks(
    columns: Sequence[MarkEvidence], chosen: str, prefers_points: bool, option: str
) -> list[str]:
    """Each column's decimal mark: as chosen, or by its own cells, or by the other columns'."""
    if chosen != "auto":
        return [chosen] * len(columns)
    in_file = {mark for evidence in columns for mark in evidence.needs}
    marks = []
    for evidence in columns:
        if len(evidence.needs) > 1:
            raise UsageError(
                f"Column {evidence.column} mixes decimal marks: it has "
                f"{' and '.join(evidence.needs.values())}. Write all its numbers one way."
            )
        if evidence.needs or not evidence.unclear:
            marks.append(next(iter(evidence.needs), "point"))
        elif len(in_file) == 1:
            marks.append(next(iter(in_file)))
        elif prefers_points and not in_file and "comma" not in evidence.unclear:
            marks.append("point")
        else:
            raise UsageError(
                f"Column {evidence.column} has {next(iter(evidence.unclear.values()))}, where the "
                "sign could mark decimals or thousands. Name the decimal mark with "
                f"{option}point or {option}comma."
            )
    return marks


def read_numbers(column: Column, mark: str, unit: str, missing: Collection[str]) -> np.ndarray:
    """Float64 values, NaN where they are missing."""
    values = np.full(len(column.cells), np.nan)
    # A code such as -999 stands for a missing value however many decimals it is written with.
    codes = {_preferring(mark, found) for found in map(readings, missing) if found}
    for index, cell in enumerate(column.cells):
        found = readings(cell)
        value = getattr(found, mark, None)
        if found is None or value is None:
            expected = "a number" if found is None else f"a number with a decimal {mark}"
        elif isinstance(cell, str) and not _has_unit(found, unit):
            expected = f"a number in {quoted(unit)}" if unit else "a number without a unit"
        elif abs(value) > _LARGEST:
            expected = f"a finite number below {_LARGEST:.0e}"
        else:
            values[index] = np.nan if value in codes else value
            continue
        if key(cell) not in missing:
            raise UsageError(
                f"Column {column} has {column.describe(index)}, where {expected} belongs. "
                "Correct the cell, or empty it if the value is missing."
            )
    return values


def _preferring(mark: str, found: Readings) -> float:
    return next(value for value in (getattr(found, mark), *found[:2]) if value is not None)


def _has_unit(found: Readings, unit: str) -> bool:
    """A bare 45 among percentages or kilometres could be on another scale. Among prices, not."""
    return found.unit == unit or (not found.unit and unit in CURRENCIES)
