"""Dates as people write them, read as days since the start of 1970."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import combinations

import numpy as np

from bdlrun.data.own.table.cells import Cell, Column, key, tidy
from bdlrun.data.own.table.decisions import UndecidedError

_EPOCH = datetime(1970, 1, 1)
# Where the year, the month and the day stand in 01/02/03.
_ORDERS = {"day_first": (2, 1, 0), "month_first": (2, 0, 1), "year_first": (0, 1, 2)}
# A year of two digits lies in the hundred years from this one.
_FIRST_SHORT_YEAR = 1940
# Up to this many odd cells among dates may be spellings of a missing value.
_FEW_WORDS = 3
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_MONTHS = {"sept": 9} | {
    name[:length]: number for number, name in enumerate(_MONTH_NAMES, 1) for length in (3, None)
}
_NAMED = rf"(?P<month>{'|'.join(_MONTHS)})\.?"
_YEAR, _DAY = r"(?P<year>[12]\d{3})", r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_CLOCK = (
    r"(?:(?:,? |t)(?P<hour>\d\d?)(?::|(?<=t\d\d))(?P<minute>\d\d)"
    r"(?::?(?P<second>\d\d(?:[.,]\d+)?))?(?: ?(?P<half>[ap]m))?"
    r" ?(?:z|utc|gmt)?(?:(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
# Only dates with this in them depend on an order.
_DAY_AND_MONTH = re.compile(r"(?<!\d)\d\d?[-/.]\d\d?[-/.]\d")
_FORMS = [
    re.compile(rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{form}{_CLOCK}")
    for form in (
        rf"{_YEAR}(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark){_DAY}",
        r"(?P<first>\d\d?)(?P<mark>[-/.])(?P<middle>\d\d?)(?P=mark)(?P<last>[12]\d{3}|\d\d)",
        r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",
        r"(?P<year>(?:1[789]|20)\d\d)[-/m](?P<month>0\d|1[012])",
        r"(?P<month>0?\d|1[012])[-/](?P<year>(?:19|20)\d\d)",
        rf"{_YEAR}[- ]?q(?P<quarter>[1-4])",
        rf"q(?P<quarter>[1-4])[- ]{_YEAR}",
        rf"{_DAY}[-./ ]*{_NAMED}[-,/ ]*(?P<year>[12]\d{{3}}|\d\d)",
        rf"{_NAMED}[-/ ]{_DAY}(?:[-/]|,? )(?P<year>[12]\d{{3}}|\d\d)",
        rf"{_YEAR}[- ]{_NAMED}(?:[- ]{_DAY})?",
        rf"{_NAMED}[-, ]+{_YEAR}",
        rf"{_NAMED}-(?P<year>\d\d)",  # how Excel saves a month
    )
]


def date_readings(cell: Cell) -> dict[str, float] | None:
    """The cell's value under each order that fits it. None if it is not written like a date."""
    text = tidy(cell).lower()
    found = next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)
    if found is None:
        return None
    parts = {name: part for name, part in found.groupdict().items() if part}
    if "first" not in parts:
        month = parts.get("month") or str(3 * int(parts["quarter"]) - 2)
        days = _days(parts["year"], month, parts.get("day", "1"), parts)
        return {} if days is None else dict.fromkeys(_ORDERS, days)
    numbers = parts["first"], parts["middle"], parts["last"]
    each = {
        order: _days(numbers[year], numbers[month], numbers[day], parts)
        for order, (year, month, day) in _ORDERS.items()
    }
    return {order: days for order, days in each.items() if days is not None}


def _days(year: str, month: str, day: str, clock: dict[str, str]) -> float | None:
    full_year = int(year)
    if len(year) == 2:
        full_year = _FIRST_SHORT_YEAR + (full_year - _FIRST_SHORT_YEAR) % 100
    hour, zone = int(clock.get("hour", 0)), clock.get("zone", "+00")
    if "half" in clock:
        hour = hour % 12 + (12 if clock["half"] == "pm" else 0)
    offset = 60 * int(zone) + int(zone[0] + clock.get("zone_minute", "0"))
    minutes = 60 * hour + int(clock.get("minute", 0)) - offset
    seconds = 60 * minutes + float(clock.get("second", "0").replace(",", "."))
    with suppress(ValueError):
        if len(year) > 1 and hour <= 24:
            start = datetime(full_year, _MONTHS.get(month) or int(month), int(day))
            return (start - _EPOCH).days + seconds / 86400
    return None


def date_text(days: float) -> str:
    moment = _EPOCH + timedelta(seconds=round(days * 86400))
    return str(moment).removesuffix(" 00:00:00")


def date_order(blocks: Iterable[Column], preferred: str, remedy: str) -> str:
    """How one column is to be read: as its cells show or, where they leave it open, as `preferred`.

    It is empty where neither the cells nor the user have an order.
    """
    # The first cell that an order does not fit, and the first that two orders read differently.
    misfits: dict[str, str] = {}
    disputes: dict[tuple[str, str], tuple[str, float, float]] = {}
    spans = dict.fromkeys(_ORDERS, (np.inf, -np.inf))
    for column in blocks:
        for cell, index in _first_places(column).items():
            found = (_DAY_AND_MONTH.search(str(cell)) and date_readings(cell)) or {}
            for order, days in found.items():
                spans[order] = min(spans[order][0], days), max(spans[order][1], days)
            for order in _ORDERS.keys() - found.keys() - misfits.keys() if found else ():
                misfits[order] = column.describe(index)
            for one, other in combinations(found, 2):
                if found[one] != found[other] and (one, other) not in disputes:
                    disputes[one, other] = column.describe(index), found[one], found[other]
    fitting = [order for order in _ORDERS if order not in misfits]
    if not fitting:
        raise UndecidedError(
            f"Column {column} mixes the orders of day and month: it has {misfits['day_first']} and "
            f"{misfits['month_first']}. Write all its dates as 2024-01-31.",
            ("ignore", [column.name]),
        )
    if preferred in fitting:
        return preferred
    # Nearly any 31/01/24 could be a day of 2031, but then the column would be strewn over decades.
    length = {order: spans[order][1] - spans[order][0] for order in fitting}
    if len(fitting) > 1 and length.get("year_first") == max(length.values()):
        fitting.remove("year_first")
    for pair in combinations(fitting, 2):
        if pair in disputes:
            example, one_day, other_day = disputes[pair]
            raise UndecidedError(
                f"Column {column} has {example}, which could be {date_text(one_day)} or "
                f"{date_text(other_day)}. "
                + remedy.format(" or ".join(f"dataset.dates={order}" for order in fitting)),
                ("dates", pair[0]),
            )
    return fitting[0] if len(fitting) == 1 else ""


def _first_places(column: Column) -> dict[Cell, int]:
    places: dict[Cell, int] = {}
    for index, cell in enumerate(column.cells):
        places.setdefault(cell, index)
    return places


def lenient_dates(column: Column, order: str) -> np.ndarray:
    """NaN for any cell that is no date. Without an `order`, all orders must agree."""
    days = {cell: date_readings(cell) or {} for cell in set(column.cells)}
    return np.array([days[cell].get(order or "day_first", np.nan) for cell in column.cells])


def read_dates(column: Column, order: str, missing: Collection[str]) -> np.ndarray:
    """NaN where they are missing."""
    is_missing = np.array([key(cell) in missing for cell in column.cells])
    days = np.where(is_missing, np.nan, lenient_dates(column, order))
    if odd := np.flatnonzero(np.isnan(days) & ~is_missing).tolist():
        texts = sorted({tidy(column.cells[index]) for index in odd})
        raise UndecidedError(
            f"Column {column} has {column.describe(odd[0])}, where a date belongs. Write it as "
            "2024-01-31, or empty the cell if the date is missing.",
            ("missing", texts) if len(texts) <= _FEW_WORDS else ("ignore", [column.name]),
        )
    return days
