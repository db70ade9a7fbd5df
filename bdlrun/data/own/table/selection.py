"""Which columns of a table are the target and the inputs, and how each is read."""

from collections import defaultdict
from dataclasses import dataclass

from bdlrun.data.own.table.cells import Column, key, missing_keys, quoted
from bdlrun.data.own.table.kinds import (
    Kind,
    check_label_count,
    detect_kind,
    input_kind,
    number_kind,
)
from bdlrun.data.own.table.table import Table
from bdlrun.errors import UsageError
from bdlrun.settings import TableSettings
from bdlrun.support.wording import listed

_IGNORED = "named in dataset.ignore"


@dataclass(frozen=True)
class Selection:
    target: Kind
    inputs: list[Kind]
    notes: list[str]


def select_columns(table: Table, columns: list[Column], settings: TableSettings) -> Selection:
    """Kinds describe the file and not a split of it, so they are judged by all its rows."""
    roles = _roles(table, settings)
    inputs, left_out = [], defaultdict(list)
    for position, column in enumerate(columns):
        role = roles.get(position)
        if not column.name or role == "target":
            continue
        kind = _kind_for(role, column, settings)
        if isinstance(kind, str):
            left_out[kind].append(quoted(column.name))
            continue
        if not kind.is_number:
            labels = set(map(key, column.cells)) - missing_keys(settings.missing, False)
            remedy = "Add it to dataset.ignore, merge its rare labels"
            check_label_count(column, labels, settings.max_categories, remedy)
        inputs.append(kind)
    notes = [f"Left out {listed(names, 30)}: {reason}." for reason, names in left_out.items()]
    if set(left_out) - {_IGNORED}:
        notes[-1] += " dataset.numbers or dataset.categories keeps a column."
    if not inputs:
        problem = f"{table.source} has no column left to predict from: add one."
        raise UsageError(" ".join([problem, *notes]))
    target = next(columns[position] for position, role in roles.items() if role == "target")
    return Selection(_target_kind(target, settings), inputs, notes)


def _roles(table: Table, settings: TableSettings) -> dict[int, str]:
    """The key that names each column, by position."""
    roles = {table.position(str(settings.target), "dataset.target names"): "target"}
    for role in ("ignore", "categories", "numbers"):
        for name in getattr(settings, role):
            for position in table.positions(name, f"dataset.{role} names"):
                if roles.setdefault(position, role) != role:
                    raise UsageError(
                        f"Column {quoted(name)} is in both dataset.{roles[position]} and "
                        f"dataset.{role}. Remove it from one."
                    )
    return roles


def _kind_for(role: str | None, column: Column, settings: TableSettings) -> Kind | str:
    if role == "ignore":
        return _IGNORED
    if role == "categories":
        return Kind(column.name, False)
    return number_kind(column) if role == "numbers" else input_kind(column, settings)


def _target_kind(column: Column, settings: TableSettings) -> Kind:
    if settings.task == "classification":
        return Kind(column.name, False)
    if settings.task == "regression":
        return number_kind(column)
    return detect_kind(column, settings, "If these are classes, set dataset.task=classification.")
