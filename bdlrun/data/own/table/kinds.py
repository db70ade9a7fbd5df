"""Whether a column holds numbers, dates, categories, or something that a network cannot use."""

import re
from collections import Counter

from bdlrun.core.wording import listed
from bdlrun.data.own.table.cells import Cell, Column, is_date, key, missing_keys, quoted, tidy
from bdlrun.data.own.table.dates import date_order, date_readings
from bdlrun.data.own.table.decisions import Choice, UndecidedError
from bdlrun.data.own.table.numbers import is_plain_number, readings
from bdlrun.data.own.table.values import missing_in
from bdlrun.preprocessing.columns import CategoryInput, DateInput, Kind, NumberInput
from bdlrun.settings import TableSettings

_IDENTIFIER_NAME = re.compile(
    r"(?i:(?:.*[ _.-])?(?:id|uid|key|idx|no\.?|nr\.?)|index|row|row.?(?:number|num)|#|unnamed: \d+)"
    r"|.*[a-z](?:Id|ID)"
)
_ZERO_PADDED = re.compile(r"0\d+")
_NUMBER_INSIDE = re.compile(r"[<>~≈]? ?\W?-?\d[\d.,]* ?\D{0,12}|[A-Z]{3} -?\d[\d.,]*")
_NUMBERED_LABEL = re.compile(r"\d+\. +[^\W\d].*")
# Case is all that tells the genotypes AaBb and AAbb apart, or a column's only labels X and x.
_DOUBLED_LETTERS = re.compile(r"(?:([a-z])\1[/ ]?)+")
_SHARE_OF_A_SPELLING_IN_USE = 0.05
# Up to this many words among numbers may be spellings of a missing value.
_FEW_WORDS = 3
# Up to this many labels such as 1st and 2nd are categories rather than badly written numbers.
_FEW_LABELS = 20
_DISTINCT_SHARE_OF_IDENTIFIERS = 0.9
_CELLS_TO_JUDGE_DATES = 200
_LISTS = "dataset.categories or dataset.ignore"


def number_kind(column: Column) -> Kind:
    units = Counter(found.unit for cell in column.cells if (found := readings(cell)))
    return NumberInput(column.name, next((unit for unit, _ in units.most_common() if unit), ""))


def label_kind(column: Column) -> Kind:
    """Labels are exact if they are codes, and two that differ only in case are both in use."""
    spellings, labels = Counter(map(tidy, column.cells)), Counter(map(key, column.cells))
    in_use = Counter(
        key(spelling)
        for spelling, count in spellings.items()
        if count > max(1, _SHARE_OF_A_SPELLING_IN_USE * labels[key(spelling)])
    )
    is_exact = any(
        _DOUBLED_LETTERS.fullmatch(label) or (len(labels) == 1 and len(label) <= 2)
        for label, count in in_use.items()
        if count > 1 and label.isalpha()
    )
    return CategoryInput(column.name, is_exact=is_exact)


def date_kind(column: Column, settings: TableSettings) -> DateInput | None:
    """If most of its cells are dates. A number such as 20240131 is one only under a date's name."""
    missing = missing_keys(missing_in(column.name, settings.missing), among_numbers=True)
    spread = column.cells[:: max(1, len(column.cells) // _CELLS_TO_JUDGE_DATES)]
    some = [cell for cell in spread if key(cell) not in missing]
    if not some:  # a column that is nearly empty
        some = [cell for cell in column.cells if key(cell) not in missing]
    takes_numbers = not {"date", "day", "datetime", "dt"}.isdisjoint(name_words(column.name))
    dates = [cell for cell in some if takes_numbers or not is_plain_number(cell)]
    if 2 * sum(bool(date_readings(cell)) for cell in dates) <= len(some):
        return None
    preferred = "" if settings.dates in ("auto", "ignore") else settings.dates
    return DateInput(column.name, order=date_order([column], preferred, "Add {}."))


def name_words(name: str) -> list[str]:
    """In lower case: PatientID, patient_id and "Patient ID" have the same."""
    return re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def detect_kind(column: Column, settings: TableSettings, is_target: bool) -> Kind | str:
    """Numbers if every cell is one. A few stray words among numbers are an error, never labels."""
    missing = missing_keys(missing_in(column.name, settings.missing), among_numbers=True)
    cells = {
        cell: count for cell, count in Counter(column.cells).items() if key(cell) not in missing
    }
    found = {cell: readings(cell) for cell in cells}
    numeric = [str(cell) for cell, reading in found.items() if reading]
    if numeric and all(map(_NUMBERED_LABEL.fullmatch, numeric)):
        return label_kind(column)
    units = {reading.unit for reading in found.values() if reading} - {""}
    odd = [
        cell for cell, reading in found.items() if not reading or (len(units) > 1 and reading.unit)
    ]
    if not odd:
        return NumberInput(column.name, next(iter(units), ""))
    total, are_many = sum(cells.values()), len(cells) > _FEW_LABELS
    numbers = total - sum(cells[cell] for cell in odd)
    nearly = {cell for cell in odd if _NUMBER_INSIDE.fullmatch(str(cell))}
    are_mostly_nearly = are_many and 2 * (numbers + sum(cells[cell] for cell in nearly)) > total
    if 2 * numbers < total and not are_mostly_nearly:
        return label_kind(column)
    has_codes = are_many and len(odd) - len(nearly) > max(_FEW_WORDS, len(cells) / 10)
    if has_codes and not is_target and not any(map(_is_fraction, cells)):
        return "it holds codes, with and without letters"
    choice: Choice = ("task", "classification") if is_target else ("categories", [column.name])
    if are_many:
        words = list(map(str, odd))
        choice = ("missing", words) if len(words) <= _FEW_WORDS else ("ignore", [column.name])
    raise UndecidedError(
        f"Column {column} seems to hold numbers, but has "
        f"{column.describe(column.cells.index(odd[0]))} (cells like it: {total - numbers:,}). "
        "Write plain numbers in one unit, without rows of units or totals; or add the text to "
        "dataset.missing; or "
        + ("set dataset.task=classification." if is_target else f"the column to {_LISTS}."),
        choice,
    )


def input_kind(column: Column, settings: TableSettings) -> Kind | str:
    """The kind, or why the column is left out."""
    if settings.dates != "ignore" and (dated := date_kind(column, settings)):
        return dated
    missing = missing_keys(missing_in(column.name, settings.missing), among_numbers=False)
    others = [cell for cell in column.cells if not is_plain_number(cell)]
    is_plain = len(others) < len(column.cells) and all(key(cell) in missing for cell in others)
    if is_plain and not _IDENTIFIER_NAME.fullmatch(column.name):
        return NumberInput(column.name)
    present = [cell for cell in column.cells if key(cell) not in missing]
    if not present:
        return "it is empty"
    distinct = len(set(map(key, present)))
    are_unique = distinct >= _DISTINCT_SHARE_OF_IDENTIFIERS * len(present) and distinct > 1
    dates = [cell for cell in present if is_date(cell)]
    if settings.dates == "ignore" and 2 * len(dates) > len(present):
        return "it holds dates or times"
    if 2 * sum(":" in str(cell) for cell in dates) > len(present):
        return "it holds times without dates"
    if (
        are_unique
        and _IDENTIFIER_NAME.fullmatch(column.name)
        and not any(map(_is_fraction, present))
    ):
        return "it is an identifier"
    kind, are_too_many = detect_kind(column, settings, False), distinct > settings.max_categories
    if isinstance(kind, str):
        return kind
    if isinstance(kind, NumberInput):
        if padded := [
            i for i, cell in enumerate(column.cells) if _ZERO_PADDED.fullmatch(str(cell))
        ]:
            raise UndecidedError(
                f"Column {column} has {column.describe(padded[0])}, whose leading zero suggests a "
                f"code. Add the column to dataset.numbers, {_LISTS}.",
                ("ignore" if are_too_many else "categories", [column.name]),
            )
    elif are_unique:
        return "nearly all its texts differ"
    elif are_too_many:
        return f"it has more than {settings.max_categories:,} labels (dataset.max_categories)"
    elif distinct == 1 and len(present) == len(column.cells) and not kind.is_exact:
        return "it has the same text in every row"
    return kind


def check_label_count(column: Column, labels: set[str], most: int, remedy: str) -> None:
    if len(labels) > most:
        raise UndecidedError(
            f"Column {column} has {len(labels):,} different labels "
            f"({listed(map(quoted, sorted(labels)), 3)}), and the limit is {most:,}. {remedy}, "
            "or raise dataset.max_categories.",
            ("max_categories", len(labels)),
        )


def _is_fraction(cell: Cell) -> bool:
    found = readings(cell)
    return found is not None and any(value % 1 for value in found[:2] if isinstance(value, float))
