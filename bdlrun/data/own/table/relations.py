"""Which rows of a table belong together or follow each other, so that a split must heed it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from bdlrun.core.wording import counted, listed
from bdlrun.data.dataset import Split
from bdlrun.data.own.table.cells import Column, key, missing_keys, quoted
from bdlrun.data.own.table.dates import lenient_dates
from bdlrun.data.own.table.decisions import UndecidedError
from bdlrun.data.own.table.identifiers import group_numbers, repeated_identifiers
from bdlrun.data.own.table.kinds import date_kind, name_words, number_kind
from bdlrun.data.own.table.numbers import is_plain_number
from bdlrun.data.own.table.table import Table
from bdlrun.data.own.table.values import value_reader
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import Kind, NumberInput
from bdlrun.settings import TableSettings

# Between the rows' places and their places once sorted. A log has some entries out of order.
_CORRELATION_OF_AN_ORDER = 0.98
_FEWEST_ROWS_IN_ORDER = 10
_FEWEST_TIMES = 3
_NAMES_OF_TIMES = ("date", "datetime", "timestamp", "year")
_EARLIEST_YEAR = 1500


@dataclass(frozen=True)
class Relations:
    """The arrays have an entry for each row of the file. With neither, rows are split at random."""

    # What the run says of its choice.
    reason: str
    group: Column | None = None
    groups: np.ndarray | None = None
    time: Kind | None = None
    times: np.ndarray | None = None

    def of(self, rows: Split, in_file: np.ndarray) -> Split:
        """`in_file` says which of the file's rows these are."""
        groups, times = (None if own is None else own[in_file] for own in (self.groups, self.times))
        return replace(rows, groups=groups, times=times)

    def notes(self, test_file: list[Column] | None, settings: TableSettings) -> list[str]:
        if test_file is None:
            return [f"Split: {self.reason}"]
        if self.group is None and self.time is None:
            return []
        notes = [f"Split of validation and held-out rows: {self.reason}"]
        for column in test_file:
            if self.group and key(column.name) == key(self.group.name):
                known = set(map(key, self.group.cells)) - missing_keys(settings.missing, True)
                if shared := sum(key(cell) in known for cell in column.cells):
                    notes.append(
                        f"In {counted(shared, 'row')} of dataset.test_path, {quoted(column.name)} "
                        "is a group of the training file. Those are scored as known groups."
                    )
        return notes


def find_relations(table: Table, columns: list[Column], settings: TableSettings) -> Relations:
    if settings.split in ("random", "gap"):
        return Relations(f"{settings.split}, as dataset.split asks.")
    targets = {table.position(name, "dataset.target names") for name in settings.targets}
    if settings.weight:
        targets.add(table.position(settings.weight, "dataset.weight names"))
    others = [column for i, column in enumerate(columns) if column.name and i not in targets]
    group, about_group = _group(table, columns, others, settings)
    time, times, about_time = _time(table, columns, others, settings, group is not None)
    if group is None and time is None:
        reason = (
            f"random, since {about_group} and {about_time}. If rows belong together or "
            "follow each other, name that column in dataset.group or dataset.time."
        )
        return Relations(reason)
    if group is None:
        reason = (
            f"by time, since {about_time}. The latest rows are set aside, whatever "
            "dataset.seed is, so the scores hold for later ones."
        )
        return Relations(reason + _other_splits(settings), time=time, times=times)
    reason = (
        f"by group, since {about_group}. A group's rows stay together, so the scores hold "
        "for new groups."
    )
    if time is not None:
        reason += (
            f" Those that began latest are set aside, since {about_time}. For later rows of the "
            "same groups, use dataset.split=time."
        )
    groups = group_numbers(group, settings.missing)
    return Relations(reason + _other_splits(settings), group, groups, time, times)


def _other_splits(settings: TableSettings) -> str:
    is_chosen = settings.split == "auto" and not (settings.group or settings.time)
    return " dataset.split=random mixes the rows." if is_chosen else ""


def _group(
    table: Table, columns: list[Column], others: list[Column], settings: TableSettings
) -> tuple[Column | None, str]:
    if settings.group:
        column = columns[table.position(settings.group, "dataset.group names")]
        return column, f"dataset.group is {quoted(column.name)}"
    if settings.split == "time" or (settings.time and settings.split == "auto"):
        return None, ""
    found = repeated_identifiers(others, columns, settings.missing)
    if settings.split == "group" and not found:
        raise UsageError(
            f"No column of {table.source} is plainly a repeated identifier. Add "
            "dataset.group=NAME, the column that says which rows belong together."
        )
    # What the user calls a category or a quantity is no identifier.
    declared = [
        columns[position]
        for role in (("categories", "numbers") if settings.split == "auto" else ())
        for name in getattr(settings, role)
        for position in table.positions(name, f"dataset.{role} names")
    ]
    free = [column for column in found if not any(column is each for each in declared)]
    if not free:
        if not found:
            return None, "no identifier repeats"
        name = quoted(found[0].name)
        return None, f"{name} is named as an input (the scores hold only for its known values)"
    rest = listed(quoted(column.name) for column in free[1:])
    also = f" (dataset.group could also name {rest})" if rest else ""
    return free[0], f"the identifier {quoted(free[0].name)} repeats{also}"


def _time(
    table: Table,
    columns: list[Column],
    others: list[Column],
    settings: TableSettings,
    has_groups: bool,
) -> tuple[Kind | None, np.ndarray | None, str]:
    if settings.time:
        column = columns[table.position(settings.time, "dataset.time names")]
        kind = date_kind(column, settings) or number_kind(column)
        read, _ = value_reader(table, lambda: [columns], [kind], settings.missing, settings.decimal)
        times = read(columns)[kind.name]
        times = _complete(column, times, _is_ordered(times))
        return kind, times, f"dataset.time is {quoted(column.name)}"
    if settings.split == "group" or (settings.group and settings.split == "auto"):
        return None, None, ""
    found = list(_times(others, settings))
    for column, kind, times in found:
        if _is_ordered(times):
            reason = f"the file is ordered by {quoted(kind.name)}"
            return kind, _complete(column, times, True), reason
    for column, kind, times in [] if has_groups else found:
        if series := _stacked_by(times, others):
            reason = f"the rows of each {quoted(series.name)} are ordered by {quoted(kind.name)}"
            return kind, _complete(column, times, True), reason
    if settings.split != "time":
        return None, None, "the file is not ordered by a date"
    if len(found) != 1:
        raise UsageError(
            f"{table.source} is not ordered by a date, and has {'several' if found else 'no'} "
            "columns of dates. Add dataset.time=NAME, the column that says which rows are latest."
        )
    column, kind, times = found[0]
    return kind, _complete(column, times, False), f"{quoted(kind.name)} holds the dates"


def _times(
    columns: Sequence[Column], settings: TableSettings
) -> Iterator[tuple[Column, Kind, np.ndarray]]:
    """The columns that may say when each row came about. Dates come before numbers."""
    numbers = []
    for column in columns:
        words = name_words(column.name)
        if {"birth", "birthday", "birthdate", "born", "dob"}.intersection(words):
            continue
        try:
            dates = date_kind(column, settings)
        except UndecidedError as error:
            if settings.dates != "ignore" and "dates" in dict(error.choices):
                raise
            continue
        if dates:
            yield column, dates, lenient_dates(column, dates.order)
        elif words and words[-1] in _NAMES_OF_TIMES:
            numbers.append(column)
    by_name = {key(column.name): column for column in columns}
    for column in numbers:
        if ((times := _plain_numbers(column)) < _EARLIEST_YEAR).any():
            continue
        if key(column.name) == "year" and "month" in by_name:
            finer = times + (_plain_numbers(by_name["month"]) - 1) / 12
            times = finer if _is_ordered(finer) else times
        yield column, NumberInput(column.name), times


def _plain_numbers(column: Column) -> np.ndarray:
    return np.array([float(cell) if is_plain_number(cell) else np.nan for cell in column.cells])


def _is_ordered(times: np.ndarray) -> bool:
    """Upwards or downwards."""
    known = times[~np.isnan(times)]
    if len(known) < max(_FEWEST_ROWS_IN_ORDER, len(times) / 2):
        return False
    counts = np.unique(known, return_counts=True)[1]
    if len(counts) < _FEWEST_TIMES or counts.max() > len(known) / 2:
        return False
    sortings = (np.argsort(each, kind="stable") for each in (known, -known))
    places = np.arange(len(known))
    return any(np.corrcoef(places, each)[0, 1] > _CORRELATION_OF_AN_ORDER for each in sortings)


def _stacked_by(times: np.ndarray, columns: Sequence[Column]) -> Column | None:
    """The column that names each series, where several stand one below the other."""
    for column in columns:
        starts = [row for row, (a, b) in enumerate(pairwise(column.cells), 1) if a != b]
        is_in_blocks = 0 < len(starts) == len(set(column.cells)) - 1
        if is_in_blocks and all(map(_is_ordered, np.split(times, starts))):
            return column
    return None


def _complete(column: Column, times: np.ndarray, is_ordered: bool) -> np.ndarray:
    """In an ordered file, a row without a time has that of the row before it."""
    known = ~np.isnan(times)
    if not known.all() and not is_ordered:
        rows = listed(np.asarray(column.rows)[~known])
        raise UsageError(
            f"Column {column} has no time in row {rows}, so those are neither early nor late. "
            "Fill them in, or choose another dataset.time."
        )
    return times[known][np.maximum(known.cumsum() - 1, 0)]
