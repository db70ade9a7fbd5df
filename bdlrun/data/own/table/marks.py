"""Which decimal mark each column of numbers uses."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from bdlrun.core.wording import listed
from bdlrun.data.own.table.cells import Column, key, quoted
from bdlrun.data.own.table.decisions import UndecidedError, for_all
from bdlrun.data.own.table.numbers import readings
from bdlrun.data.own.table.table import Table

# A column's first cell that needs a "point" or a "comma", and its first that reads both ways,
# under the sign that it holds: "." for 1.234 and "," for 1,234.
Evidence = dict[str, str]
_MARKS = ("point", "comma")


def decimal_marks(
    table: Table, blocks: Iterable[list[Column]], missing: Collection[str], chosen: str
) -> list[str]:
    """For each column of the blocks: as chosen, or by its own cells, or by the other columns'."""
    columns: dict[tuple[int, str], Evidence] = defaultdict(dict)
    for block in blocks:
        for index, column in enumerate(block):
            _add_evidence(columns[index, column.name], column, missing)
    in_file = [mark for mark in _MARKS if any(mark in seen for seen in columns.values())]
    remarks: dict[str, list[str]] = defaultdict(list)

    def settle(name: str, seen: Evidence) -> str:
        mark = chosen if chosen != "auto" else _mark(name, seen, in_file, table)
        if mark == "comma" or "," in seen:
            remarks["a decimal comma" if mark == "comma" else "commas between thousands"] += [name]
        return mark

    marks = for_all(settle, (name for _, name in columns), columns.values())
    table.notes += [
        f"Read with {remark}: {listed(map(quoted, names))}." for remark, names in remarks.items()
    ]
    return marks


def _add_evidence(seen: Evidence, column: Column, missing: Collection[str]) -> None:
    for index, cell in enumerate(column.cells):
        # Only a sign that is not yet known to mark decimals can tell anything new.
        is_telling = isinstance(cell, str) and (
            ("." in cell and "point" not in seen)
            or ("," in cell and "comma" not in seen)
            or not cell.isascii()
        )
        if is_telling and (found := readings(cell)) and found.point != found.comma:
            sign = "," if "," in str(cell) else "."
            clue = "comma" if found.point is None else "point" if found.comma is None else sign
            if clue not in seen and key(cell) not in missing:
                seen[clue] = column.describe(index)


def _mark(name: str, seen: Evidence, in_file: list[str], table: Table) -> str:
    needed = [clue for clue in seen if clue in _MARKS]
    if len(needed) > 1:
        raise UndecidedError(
            f"Column {quoted(name)} of {table.source} mixes decimal marks: it has "
            f"{seen[needed[0]]} and {seen[needed[1]]}. Write all its numbers one way.",
            ("ignore", [name]),
        )
    if needed or not seen:
        return next(iter(needed), "point")
    if len(in_file) == 1 or (table.prefers_points and not in_file and "," not in seen):
        return next(iter(in_file), "point")
    raise UndecidedError(
        f"Column {quoted(name)} of {table.source} has {next(iter(seen.values()))}, where the "
        "sign could mark decimals or thousands. " + table.options.remedy("decimal", *_MARKS),
        ("decimal", "comma" if "," in seen and not table.prefers_points else "point"),
    )
