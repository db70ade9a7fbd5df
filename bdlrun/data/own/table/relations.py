"""Finds which rows of a table belong together or follow each other, since a split must heed it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from bdlrun.core.wording import counted, listed
from bdlrun.data.own.table.cells import (
    cell_counts,
    columns_of,
    factorized,
    is_among,
    missing_keys,
    named,
    quoted,
)
from bdlrun.data.own.table.dates import lenient_dates
from bdlrun.data.own.table.decisions import UndecidedError
from bdlrun.data.own.table.identifiers import repeated_identifiers
from bdlrun.data.own.table.kinds import date_kind, name_words, number_kind
from bdlrun.data.own.table.numbers import plain_numbers
from bdlrun.data.own.table.table import Table
from bdlrun.data.own.table.values import parse
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import Kind, NumberInput, label_key
from bdlrun.settings import TableSettings

# Rows are in order if their positions correlate this well with those after sorting. It is below 1
# because a log has some entries out of order.
_CORRELATION_OF_AN_ORDER = 0.98
# Fewer rows are in order by chance too often.
_FEWEST_ROWS_IN_ORDER = 10
# A column with fewer distinct times is a category, such as before and after.
_FEWEST_TIMES = 3
# Numbers under a name that ends in one of these words are times.
_TIME_WORDS = ("date", "datetime", "timestamp", "year")
# A smaller number under such a name is a count, such as the year of a course.
_EARLIEST_YEAR = 1500
# A date of birth does not say when a row was recorded.
_BIRTH_WORDS = frozenset(("birth", "birthday", "birthdate", "born", "dob"))


class Times(NamedTuple):
    """A column that says when each row came about."""

    kind: Kind
    values: pd.Series


@dataclass(frozen=True)
class Relations:
    """How a file's rows are related. With no group and no times, they are split at random."""

    # What the run says of its choice of a split.
    reason: str
    # The cells that name each row's group.
    group: pd.Series | None = None
    times: Times | None = None

    def notes(self, test_cells: pd.DataFrame | None, settings: TableSettings) -> list[str]:
        """`test_cells` are those of dataset.test_path, if it is given."""
        if test_cells is None:
            return [f"Split: {self.reason}"]
        if self.group is None and self.times is None:
            return []
        notes = [f"Split of validation and held-out rows: {self.reason}"]
        for column in columns_of(test_cells):
            if self.group is not None and label_key(column.name) == label_key(self.group.name):
                missing = missing_keys(column.name, settings.missing, among_numbers=True)
                known = set(map(label_key, cell_counts(self.group))) - missing
                if rows := int(is_among(column, known).sum()):
                    notes.append(
                        f"In {counted(rows, 'row')} of dataset.test_path, {quoted(column.name)} "
                        "is a group of the training file. Those are scored as known groups."
                    )
        return notes


def find_relations(table: Table, cells: pd.DataFrame, settings: TableSettings) -> Relations:
    if settings.split in ("random", "gap"):
        return Relations(f"{settings.split}, as dataset.split asks.")
    columns = columns_of(cells)
    excluded = {table.position(name, "dataset.target names") for name in settings.targets}
    if settings.weight:
        excluded.add(table.position(settings.weight, "dataset.weight names"))
    candidates = [column for i, column in enumerate(columns) if column.name and i not in excluded]
    group, about_group = _find_group(table, columns, candidates, settings)
    times, about_time = _find_times(table, cells, candidates, settings, group is not None)

    if group is None and times is None:
        return Relations(
            f"random, since {about_group} and {about_time}. If rows belong together or "
            "follow each other, name that column in dataset.group or dataset.time."
        )
    if group is None:
        reason = (
            f"by time, since {about_time}. The latest rows are set aside, whatever "
            "dataset.seed is, so the scores hold for later ones."
        )
    else:
        reason = (
            f"by group, since {about_group}. A group's rows stay together, so the scores hold "
            "for new groups."
        )
        if times is not None:
            reason += (
                f" Those that began latest are set aside, since {about_time}. For later rows of "
                "the same groups, use dataset.split=time."
            )
    if settings.split == "auto" and not (settings.group or settings.time):
        reason += " dataset.split=random mixes the rows."
    return Relations(reason, group, times)


def _find_group(
    table: Table, columns: list[pd.Series], candidates: list[pd.Series], settings: TableSettings
) -> tuple[pd.Series | None, str]:
    """Returns the column that names the groups, and the reason for that or for having none."""
    if settings.group:
        column = columns[table.position(settings.group, "dataset.group names")]
        return column, f"dataset.group is {quoted(column.name)}"
    if settings.split == "time" or (settings.time and settings.split == "auto"):
        return None, ""
    found = repeated_identifiers(candidates, columns, settings.missing)
    if settings.split == "group" and not found:
        raise UsageError(
            f"No column of {table.source} is plainly a repeated identifier. Add "
            "dataset.group=NAME, the column that says which rows belong together."
        )
    if not found:
        return None, "no identifier repeats"
    # What the user calls a category or a quantity is no identifier.
    declared = {
        table.names[position]
        for role in (("categories", "numbers") if settings.split == "auto" else ())
        for name in getattr(settings, role)
        for position in table.positions(name, f"dataset.{role} names")
    }
    if not (identifiers := [column for column in found if column.name not in declared]):
        name = quoted(found[0].name)
        return None, f"{name} is named as an input (the scores hold only for its known values)"
    reason = f"the identifier {quoted(identifiers[0].name)} repeats"
    if others := [quoted(column.name) for column in identifiers[1:]]:
        reason += f" (dataset.group could also name {listed(others)})"
    return identifiers[0], reason


def _find_times(
    table: Table,
    cells: pd.DataFrame,
    candidates: list[pd.Series],
    settings: TableSettings,
    has_groups: bool,
) -> tuple[Times | None, str]:
    """Returns each row's time, and the reason for taking that column or for having none."""
    if settings.time:
        column = cells.iloc[:, table.position(settings.time, "dataset.time names")]
        kind = date_kind(column, settings) or number_kind(column)
        values = parse(table, cells, [kind], settings.missing, settings.decimal)
        times = Times(kind, values[kind.name])
        complete = _filled if _is_ordered(times.values.to_numpy()) else _required
        return complete(times), f"dataset.time is {quoted(kind.name)}"
    if settings.split == "group" or (settings.group and settings.split == "auto"):
        return None, ""
    found = list(_possible_times(candidates, settings))
    for times in found:
        if _is_ordered(times.values.to_numpy()):
            return _filled(times), f"the file is ordered by {quoted(times.kind.name)}"
    for times in [] if has_groups else found:
        if series := _stacked_by(times.values.to_numpy(), candidates):
            reason = f"the rows of each {quoted(series)} are ordered by {quoted(times.kind.name)}"
            return _filled(times), reason
    if settings.split != "time":
        return None, "the file is not ordered by a date"
    if len(found) != 1:
        raise UsageError(
            f"{table.source} is not ordered by a date, and has {'several' if found else 'no'} "
            "columns of dates. Add dataset.time=NAME, the column that says which rows are latest."
        )
    return _required(found[0]), f"{quoted(found[0].kind.name)} holds the dates"


def _possible_times(columns: Sequence[pd.Series], settings: TableSettings) -> Iterator[Times]:
    """Gives the columns of dates, and then those of numbers that are named like times."""

    def times(kind: Kind, values: np.ndarray) -> Times:
        return Times(kind, pd.Series(values, columns[0].index, name=kind.name))

    named_like_times = []
    for column in columns:
        words = name_words(column.name)
        if not _BIRTH_WORDS.isdisjoint(words):
            continue
        try:
            dates = date_kind(column, settings)
        except UndecidedError as error:
            # The split depends on the order of day and month, even if the column is no input.
            if settings.dates != "ignore" and "dates" in dict(error.choices):
                raise
            continue
        if dates:
            yield times(dates, lenient_dates(column, dates.order))
        elif words and words[-1] in _TIME_WORDS:
            named_like_times.append(column)
    by_name = {label_key(column.name): column for column in columns}
    for column in named_like_times:
        values = plain_numbers(column)
        if (values < _EARLIEST_YEAR).any():
            continue
        if label_key(column.name) == "year" and "month" in by_name:
            with_months = values + (plain_numbers(by_name["month"]) - 1) / 12
            values = with_months if _is_ordered(with_months) else values
        yield times(NumberInput(column.name), values)


def _is_ordered(times: np.ndarray) -> bool:
    """Whether the times rise or fall, with few exceptions."""
    known = times[~np.isnan(times)]
    if len(known) < max(_FEWEST_ROWS_IN_ORDER, len(times) / 2):
        return False
    counts = np.unique(known, return_counts=True)[1]
    if len(counts) < _FEWEST_TIMES or counts.max() > len(known) / 2:
        return False
    positions = np.arange(len(known))
    orders = (np.argsort(sign * known, kind="stable") for sign in (1, -1))
    return any(np.corrcoef(positions, order)[0, 1] > _CORRELATION_OF_AN_ORDER for order in orders)


def _stacked_by(times: np.ndarray, columns: Sequence[pd.Series]) -> str | None:
    """Returns the name of the column that tells apart ordered series which follow each other."""
    for column in columns:
        codes, labels = factorized(column)
        starts = np.flatnonzero(np.diff(codes)) + 1
        is_in_blocks = 0 < len(starts) == len(labels) - 1
        is_long_enough = len(labels) * _FEWEST_ROWS_IN_ORDER <= len(times)
        if is_in_blocks and is_long_enough and all(map(_is_ordered, np.split(times, starts))):
            return column.name
    return None


def _filled(times: Times) -> Times:
    """In an ordered file, a row without a time has that of the row before it."""
    return Times(times.kind, times.values.ffill().bfill())


def _required(times: Times) -> Times:
    if len(rows := times.values.index[times.values.isna()]):
        raise UsageError(
            f"Column {named(times.values)} has no time in row {listed(rows)}, so those are neither "
            "early nor late. Fill them in, or choose another dataset.time."
        )
    return times
