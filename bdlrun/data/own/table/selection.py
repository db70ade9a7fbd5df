"""Which columns of a table are the target and the inputs, and how each is read."""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby

from bdlrun.core.wording import listed
from bdlrun.data.own.table.cells import Column, counts_up, key, missing_keys, quoted
from bdlrun.data.own.table.decisions import UndecidedError, for_all
from bdlrun.data.own.table.kinds import (
    check_label_count,
    date_kind,
    detect_kind,
    input_kind,
    label_kind,
    number_kind,
)
from bdlrun.data.own.table.table import Table
from bdlrun.data.own.table.values import missing_in
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import CategoryInput, Kind
from bdlrun.settings import TableSettings

_FEWEST_ROWS_OF_A_SORTED_CLASS = 5
_IGNORED = "named in dataset.ignore"
_GROUPS = "it names the groups, which are new in the rows that are set aside"
_WEIGHTS = "it holds the rows' weights"
_NOT_THE_TEXT = "the model takes only the text"
_DECLARED = (_IGNORED, _GROUPS, _WEIGHTS, _NOT_THE_TEXT)


def select_columns(
    table: Table, columns: list[Column], settings: TableSettings, group: Column | None = None
) -> tuple[list[Kind], list[str]]:
    """The kinds of the targets and then the inputs, and notes on the other columns.

    Kinds describe the file and not a split of it, so they are judged by all its rows.
    """
    roles = _roles(table, settings)
    exact = {table.position(name, "dataset.exact_labels names") for name in settings.exact_labels}

    def judge(position: int) -> Kind | str:
        if columns[position] is group and position not in roles:
            return _GROUPS
        return _kind_for(columns[position], roles.get(position), position in exact, settings)

    named = [position for position, name in enumerate(table.names) if name]
    named.sort(
        key=lambda position: (
            list(roles).index(position) if roles.get(position) == "target" else len(roles)
        )
    )
    kinds: list[Kind] = []
    left_out = defaultdict(list)
    for position, kind in zip(named, for_all(judge, named), strict=True):
        if isinstance(kind, str):
            left_out[kind].append(quoted(table.names[position]))
        else:
            kinds.append(kind)
    notes = [f"Left out {listed(names, 30)}: {reason}." for reason, names in left_out.items()]
    if undeclared := [i for i, reason in enumerate(left_out) if reason not in _DECLARED]:
        notes[undeclared[-1]] += " dataset.numbers or dataset.categories keeps a column."
    if len(kinds) <= len(settings.targets):
        problem = f"{table.source} has no column left to predict from: add one."
        raise UsageError(" ".join([problem, *notes]))
    is_input = 0 not in roles and any(kind.name == columns[0].name for kind in kinds)
    if settings.split == "auto" and is_input and len(kinds) > len(settings.targets) + 1:
        _ask_about_row_numbers(columns[0], columns[next(iter(roles))])
    return kinds, notes


def _ask_about_row_numbers(first: Column, target: Column) -> None:
    """In a file that is sorted by class, a row's number gives its class away."""
    blocks = sum(1 for _ in groupby(target.cells))
    is_sorted = 1 < blocks == len(set(target.cells))
    has_classes = blocks * _FEWEST_ROWS_OF_A_SORTED_CLASS <= len(target.cells)
    if is_sorted and has_classes and counts_up(first.cells):
        raise UndecidedError(
            f"Column {first} counts the rows, which are sorted by {quoted(target.name)}, so it "
            f"would give the target away. If it is a row number, add it to dataset.ignore. If it "
            "is a real input, add it to dataset.numbers.",
            ("ignore", [first.name]),
        )


def _roles(table: Table, settings: TableSettings) -> dict[int, str]:
    """The key that names each column, by position."""
    roles = {table.position(name, "dataset.target names"): "target" for name in settings.targets}
    single = {"weight": settings.weight, "text": settings.text}
    named = {role: getattr(settings, role) for role in ("ignore", "categories", "numbers")}
    for role, names in (named | {role: [name] for role, name in single.items() if name}).items():
        for name in names:
            for position in table.positions(name, f"dataset.{role} names"):
                if roles.setdefault(position, role) != role:
                    raise UsageError(
                        f"Column {quoted(name)} is in both dataset.{roles[position]} and "
                        f"dataset.{role}. Remove it from one."
                    )
    return roles


def _kind_for(
    column: Column, role: str | None, is_exact: bool, settings: TableSettings
) -> Kind | str:
    task = settings.task if role == "target" else None
    if role == "ignore":
        return _IGNORED
    if role == "weight":
        return _WEIGHTS
    if role == "text":
        return CategoryInput(column.name, is_exact=True)
    if settings.text and not task:
        return _NOT_THE_TEXT
    if role == "numbers" and settings.dates != "ignore" and (dates := date_kind(column, settings)):
        return replace(dates, cycles=[])
    if role == "numbers" or task == "regression":
        return number_kind(column)
    if not (is_exact or role == "categories" or task in ("classification", "labels")):
        return detect_kind(column, settings, True) if task else input_kind(column, settings)
    if not task:
        missing = missing_keys(missing_in(column.name, settings.missing), False)
        labels = set(map(key, column.cells)) - missing
        remedy = "Move it to dataset.ignore, merge its rare labels"
        check_label_count(column, labels, settings.max_categories, remedy)
    return CategoryInput(column.name, is_exact=True) if is_exact else label_kind(column)
