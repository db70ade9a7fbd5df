"""Parses numbers as people write them, with either decimal mark, grouped digits and units."""

import math
import re
import unicodedata
from collections.abc import Collection
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from bdlrun.data.own.table.cells import (
    Cell,
    arrow_texts,
    contains,
    first_cell,
    is_among,
    map_cells,
    named,
    quoted,
)
from bdlrun.data.own.table.decisions import Choice, UndecidedError, is_bound
from bdlrun.preprocessing.columns import label_key

# A network computes in float32, where anything larger is infinite.
LARGEST = float(np.finfo(np.float32).max)
MARKS = ("point", "comma")

_CURRENCIES = "$€£¥₹"
# A number as programs write it. Nearly all cells are like this, and are parsed a column at a time.
_PLAIN = re.compile(r"-?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
# The only plain numbers with a point that a decimal comma also fits, as in 1.234.
_GROUPED_BY_A_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
# Digits with a decimal point. They may be grouped in threes, or as in India: 12,34,567.
_DIGITS = re.compile(
    r"(?:(?:\d+|[1-9]\d{0,2}([, '\u2019])\d{3}(?:\1\d{3})*|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d*)?"
    r"|\.\d+)(?:[eE][-+]?\d+)?"
)
_DECORATED = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<currency>[{_CURRENCIES}]) ?(?P<late_sign>-?))?"
    r"(?P<digits>[.,]?\d(?:[\d., '\u2019]*\d)?\.?(?:[eE][-+]?\d+)?)"
    rf"(?P<unit> ?[%{_CURRENCIES}]| ?°[CF]?| [^\W\d]\S{{0,11}})?"
)
_SWAP_MARKS = str.maketrans(",.", ".,")
_DROP_GROUPING = dict.fromkeys(map(ord, ", '\u2019"))
# The signs that are each decimal mark, in their ordinary and their full-width form.
_SIGNS_OF_MARK = {"point": "[.\uff0e]", "comma": "[,\uff0c]"}


class Readings(NamedTuple):
    """A cell's value under each decimal mark. It is None where that mark does not fit."""

    point: float | None
    comma: float | None
    unit: str = ""


def is_plain_number(cell: Cell) -> bool:
    return _PLAIN.fullmatch(cell) is not None if isinstance(cell, str) else not math.isnan(cell)


def readings(cell: Cell) -> Readings | None:
    """Parses one cell, and returns None if it is no number."""
    if not isinstance(cell, str):
        return None if math.isnan(cell) else Readings(float(cell), float(cell))
    if _PLAIN.fullmatch(cell):
        fits_comma = "." not in cell or _GROUPED_BY_A_POINT.fullmatch(cell)
        return Readings(float(cell), float(cell.replace(".", "")) if fits_comma else None)
    if label_key(cell).lstrip("+-") in ("inf", "infinity", "∞"):
        return Readings(math.inf, math.inf)
    text = cell if cell.isascii() else "".join(map(_ordinary_character, cell))
    # Accountants put a negative number in brackets.
    is_in_brackets = text.startswith("(") and text.endswith(")")
    parts = _DECORATED.fullmatch(text[1:-1] if is_in_brackets else text)
    if parts is None or (parts["currency"] and parts["unit"]):
        return None
    sign = parts["sign"] + (parts["late_sign"] or "") + ("-" if is_in_brackets else "")
    if len(sign) > 1:
        return None
    unit = (parts["currency"] or parts["unit"] or "").strip()
    point = _value(sign, parts["digits"], unit)
    comma = _value(sign, parts["digits"].translate(_SWAP_MARKS), unit)
    return None if point is None and comma is None else Readings(point, comma, unit)


def _ordinary_character(character: str) -> str:
    # Normalising every character would turn 10² into 102.
    if character.isspace() or unicodedata.east_asian_width(character) == "F":
        return unicodedata.normalize("NFKC", character)
    return "-" if character in "\u2212\u2013" else character


def _value(sign: str, digits: str, unit: str) -> float | None:
    if not _DIGITS.fullmatch(digits):
        return None
    value = float(sign + digits.translate(_DROP_GROUPING))
    return value / 100 if unit == "%" else value


def plain_numbers(column: pd.Series, mark: str = "point") -> np.ndarray:
    """Returns the values of real and plainly written numbers, and NaN for all other cells."""
    texts = arrow_texts(column)
    if mark == "comma":  # A point then groups thousands, which is not plain.
        texts = pc.replace_substring(pc.replace_substring(texts, ".", "?"), ",", ".")
    is_plain = pc.match_substring_regex(texts, f"^{_PLAIN.pattern}$")
    values = np.array(pc.if_else(is_plain, texts, None).cast("float64"))
    if (is_real := np.asarray(texts.is_null())).any():
        values[is_real] = column.to_numpy()[is_real]
    return values


def read_numbers(column: pd.Series, mark: str, unit: str, missing: Collection[str]) -> np.ndarray:
    """Returns float64 values, with NaN where a cell's key is in `missing`. Refuses other words."""

    def parse(cell: Cell) -> float:
        found = readings(cell)
        return np.nan if _expected_instead(cell, found, mark, unit) else getattr(found, mark)

    values = np.full(len(column), np.nan) if unit else plain_numbers(column, mark)
    if (needs_parser := ~(np.abs(values) <= LARGEST)).any():
        values[needs_parser] = map_cells(parse, column[needs_parser], float)
        unparsed = column[np.isnan(values)]
        if len(faulty := unparsed[~is_among(unparsed, missing)]):
            expected = _expected_instead(faulty.iloc[0], readings(faulty.iloc[0]), mark, unit)
            alternative = "empty it if the value is missing" if missing else "remove its column"
            choices: list[Choice] = [("ignore", [column.name])]
            if any(map(is_bound, faulty.unique())):
                alternative, choices = "write a number beyond the limit that it states", []
            raise UndecidedError(
                f"Column {named(column)} has {first_cell(faulty)}, where {expected} belongs. "
                f"Correct the cell, or {alternative}.",
                *choices,
                odd_cells=faulty,
            )
    # A code such as -999 stands for a missing value however many decimals it is written with.
    codes = filter(None, map(readings, missing))
    values[np.isin(values, [getattr(c, mark) or c.point or c.comma or 0 for c in codes])] = np.nan
    return values


def _expected_instead(cell: Cell, found: Readings | None, mark: str, unit: str) -> str:
    """Says what belongs in the place of a faulty cell. For a good one it returns ""."""
    if found is None:
        return "a number"
    if getattr(found, mark) is None:
        return f"a number with a decimal {mark}"
    # A bare 45 among percentages or kilometres could be on another scale, but not among prices.
    if isinstance(cell, str) and found.unit != unit and (found.unit or unit not in _CURRENCIES):
        return f"a number in {quoted(unit)}" if unit else "a number without a unit"
    return f"a finite number below {LARGEST:.0e}" if abs(getattr(found, mark)) > LARGEST else ""


def add_mark_clues(
    clues: dict[str, pd.Series], column: pd.Series, missing: Collection[str]
) -> None:
    """Adds to `clues` what these cells show about their column's decimal mark.

    Under "point" and "comma" goes the first cell that needs that mark. Under "." and "," goes the
    first that both marks fit, as they do 1.234 and 1,234.
    """
    for mark, signs in _SIGNS_OF_MARK.items():
        if mark in clues or not (has_sign := contains(column, signs)).any():
            continue
        for position, cell in compress(enumerate(column.to_numpy(object)), has_sign):
            found = readings(cell)
            if found is None or found.point == found.comma:
                continue
            if found.point is None or found.comma is None:
                clue = "comma" if found.point is None else "point"
            else:
                clue = "," if "," in cell else "."
            if clue not in clues and label_key(cell) not in missing:
                clues[clue] = column.take([position])
            if mark in clues:
                break
