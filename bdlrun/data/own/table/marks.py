"""Which decimal mark each column of numbers uses."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from bdlrun.data.own.table.cells import Column, key, quoted
from bdlrun.data.own.table.decisions import UndecidedError, for_all
from bdlrun.data.own.table.numbers import readings
from bdlrun.data.own.table.table import Table
from bdlrun.support.wording import listed


@dataclass
class _Evidence:
    """A column's first cell that needs a point, that needs a comma, and that reads both ways."""

    name: str = ""
    needs: dict[str, str] = field(default_factory=dict)
    # By the sign that the cell holds: 1.234 or 1,234.
    unclear: dict[str, str] = field(default_factory=dict)

    def add(self, column: Column, missing: Collection[str]) -> None:
        self.name = column.name
        for index, cell in enumerate(column.cells):
            if not isinstance(cell, str) or cell.isdecimal():
                continue
            found = None if "point" in self.needs and "," not in cell else readings(cell)
            if found is None or found.point == found.comma:
                continue
            seen = self.needs if found.point is None or found.comma is None else self.unclear
            is_comma = found.point is None or (seen is self.unclear and "," in cell)
            mark = "comma" if is_comma else "point"
            if mark not in seen and key(cell) not in missing:
                seen[mark] = column.describe(index)


def decimal_marks(
    table: Table, blocks: Iterable[list[Column]], missing: Collection[str], chosen: str
) -> list[str]:
    """For each column of the blocks: as chosen, or by its own cells, or by the other columns'."""
    columns: dict[int, _Evidence] = defaultdict(_Evidence)
    for block in blocks:
        for index, column in enumerate(block):
            columns[index].add(column, missing)
    in_file = {mark for evidence in columns.values() for mark in evidence.needs}
    remarks = defaultdict(list)

    def settle(evidence: _Evidence) -> str:
        mark = chosen if chosen != "auto" else _mark(evidence, in_file, table)
        if mark == "comma" or "comma" in evidence.unclear:
            remark = "a decimal comma" if mark == "comma" else "commas between thousands"
            remarks[remark].append(quoted(evidence.name))
        return mark

    marks = for_all(settle, columns.values())
    table.notes += [f"Read with {remark}: {listed(names)}." for remark, names in remarks.items()]
    return marks


def _mark(evidence: _Evidence, in_file: set[str], table: Table) -> str:
    column = f"Column {quoted(evidence.name)} of {table.source}"
    has_comma = "comma" in evidence.unclear
    if len(evidence.needs) > 1:
        raise UndecidedError(
            f"{column} mixes decimal marks: it has {' and '.join(evidence.needs.values())}. Write "
            "all its numbers one way.",
            ("ignore", [evidence.name]),
        )
    if evidence.needs or not evidence.unclear:
        return next(iter(evidence.needs), "point")
    if len(in_file) == 1 or (table.prefers_points and not in_file and not has_comma):
        return next(iter(in_file), "point")
    raise UndecidedError(
        f"{column} has {next(iter(evidence.unclear.values()))}, where the sign could mark "
        f"decimals or thousands. {table.options.remedy('decimal', 'point', 'comma')}",
        ("decimal", "comma" if has_comma and not table.prefers_points else "point"),
    )
