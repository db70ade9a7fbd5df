"""Whether a column holds numbers, categories, or something that a network cannot use."""

import re
from collections import Counter
from dataclasses import dataclass

from bdlrun.data.own.table.cells import Cell, Column, is_date, key, missing_keys, quoted
from bdlrun.data.own.table.numbers import is_plain_number, readings
from bdlrun.errors import UsageError
from bdlrun.settings import TableSettings
from bdlrun.support.wording import listed

_IDENTIFIER_NAME = re.compile(
    r"(?i:(?:.*[ _.-])?(?:id|uid|key|idx|no\.?|nr\.?)|index|row|row.?(?:number|num)|#|unnamed: \d+)"
    r"|.*[a-z](?:Id|ID)"
)
_ZERO_PADDED = re.compile(r"0\d+")
_NUMBER_INSIDE = re.compile(r"[<>~≈]? ?\W?-?\d[\d.,]* ?\D{0,12}|[A-Z]{3} -?\d[\d.,]*")
# Up to this many labels such as 1st and 2nd are categories rather than badly written numbers.
_FEW_LABELS = 20
_DISTINCT_SHARE_OF_IDENTIFIERS = 0.9


@dataclass(frozen=True)
class Kind:
    """How to read a column's cells."""

    name: str
    is_number: bool
    unit: str = ""


def number_kind(column: Column) -> Kind:
    units = Counter(found.unit for cell in column.cells if (found := readings(cell)))
    return Kind(column.name, True, next((unit for unit, _ in units.most_common() if unit), ""))


def detect_kind(column: Column, settings: TableSettings, remedy: str) -> Kind:
    """Numbers if every cell is one. A few stray words among numbers are an error, never labels."""
    missing = missing_keys(settings.missing, among_numbers=True)
    cells = {
        cell: count for cell, count in Counter(column.cells).items() if key(cell) not in missing
    }
    found = {cell: readings(cell) for cell in cells}
    units = {reading.unit for reading in found.values() if reading} - {""}
    odd = {
        cell for cell, reading in found.items() if not reading or (len(units) > 1 and reading.unit)
    }
    if not odd:
        return number_kind(column)
    total = sum(cells.values())
    numbers = total - sum(cells[cell] for cell in odd)
    nearly = sum(cells[cell] for cell in odd if _NUMBER_INSIDE.fullmatch(str(cell)))
    if 2 * numbers >= total or (len(cells) > _FEW_LABELS and 2 * (numbers + nearly) > total):
        index = next(index for index, cell in enumerate(column.cells) if cell in odd)
        raise UsageError(
            f"Column {column} seems to hold numbers, but has {column.describe(index)} (cells like "
            f"it: {total - numbers:,}). Write plain numbers in one unit, and remove any row of "
            f"units or totals. If it marks a missing value, add it to dataset.missing. {remedy}"
        )
    return Kind(column.name, False)


def input_kind(column: Column, settings: TableSettings) -> Kind | str:
    """The kind, or why the column is left out."""
    missing = missing_keys(settings.missing, among_numbers=False)
    others = [cell for cell in column.cells if not is_plain_number(cell)]
    is_plain = len(others) < len(column.cells) and all(key(cell) in missing for cell in others)
    if is_plain and not _IDENTIFIER_NAME.fullmatch(column.name):
        return Kind(column.name, True)
    present = [cell for cell in column.cells if key(cell) not in missing]
    if not present:
        return "it is empty"
    distinct = len(set(map(key, present)))
    are_unique = distinct >= _DISTINCT_SHARE_OF_IDENTIFIERS * len(present) and distinct > 1
    if 2 * sum(count for cell, count in Counter(present).items() if is_date(cell)) > len(present):
        return "it holds dates or times"
    if (
        are_unique
        and _IDENTIFIER_NAME.fullmatch(column.name)
        and not any(map(_is_fraction, present))
    ):
        return "it is an identifier"
    remedy = "If the column holds labels, add it to dataset.categories; or to dataset.ignore."
    kind = detect_kind(column, settings, remedy)
    if not kind.is_number and are_unique:
        return "nearly all its texts differ"
    if not kind.is_number and distinct == 1 and len(present) == len(column.cells):
        return "it has the same text in every row"
    padded = (i for i, cell in enumerate(column.cells) if _ZERO_PADDED.fullmatch(str(cell)))
    if kind.is_number and (index := next(padded, None)) is not None:
        raise UsageError(
            f"Column {column} has {column.describe(index)}, whose leading zero suggests a code. "
            "Add the column to dataset.categories, dataset.numbers or dataset.ignore."
        )
    return kind


def check_label_count(column: Column, labels: set[str], most: int, remedy: str) -> None:
    if len(labels) > most:
        raise UsageError(
            f"Column {column} has {len(labels):,} different labels "
            f"({listed(map(quoted, sorted(labels)), 3)}), and the limit is {most:,}. {remedy}, "
            "or raise dataset.max_categories."
        )


def _is_fraction(cell: Cell) -> bool:
    found = readings(cell)
    return found is not None and any(value % 1 for value in found[:2] if isinstance(value, float))
