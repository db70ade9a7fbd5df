"""Named columns over rows that can be read again and again, a block at a time."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from bdlrun.core.wording import counted, listed
from bdlrun.data.own.table.cells import Column, Rows, frame_rows, key, quoted, tidy
from bdlrun.data.own.table.options import FileOptions
from bdlrun.errors import UsageError


@dataclass
class Table:
    source: str
    # Empty where a column has no name.
    names: list[str]
    # Each row is at least as wide as `names`, and none is blank.
    rows: Rows
    options: FileOptions
    # How the file was read. What only the rows show is added once they have all been read.
    notes: list[str] = field(default_factory=list)
    # Whether 1.234 is a fraction unless another cell says otherwise.
    prefers_points: bool = True
    # Whether the file has no header, so that the names are 1, 2, 3.
    is_numbered: bool = False
    # What to do if the names are not the ones that the user expects.
    advice: str = "Correct the name."
    # For text: all rows in one step, if they hold nothing but plain numbers. It is told
    # whether they have decimal commas.
    plain: Callable[[bool], np.ndarray] | None = None

    def positions(self, name: str, purpose: str) -> list[int]:
        """Of the columns with this very name, else of those that differ in case or spaces."""
        found = [i for i, own in enumerate(self.names) if own and own == tidy(name)]
        found = found or [i for i, own in enumerate(self.names) if own and key(own) == key(name)]
        if not found:
            names = [own for own in self.names if own]
            close = difflib.get_close_matches(name, names, n=1)
            hint = f"Did you mean {quoted(close[0])}? " if close else ""
            raise UsageError(
                f"{self.source} has no column {quoted(name)}, which {purpose}. {hint}Its columns "
                f"are {listed(map(quoted, names), 30)}. {self.advice}"
            )
        return found

    def position(self, name: str, purpose: str) -> int:
        first, *others = self.positions(name, purpose)
        if others:
            raise UsageError(
                f"Columns {first + 1} and {others[0] + 1} of {self.source} are both named "
                f"{quoted(name)}. Rename or remove one."
            )
        return first

    def blocks(self, size: int | None) -> Iterator[list[Column]]:
        rows = self.rows()
        while block := list(islice(rows, size)):
            numbers = [number for number, _ in block]
            columns = zip(*(cells for _, cells in block), strict=False)
            yield [
                Column(name, cells, numbers, self.source)
                for name, cells in zip(self.names, columns, strict=False)
            ]

    def in_order(self, layouts: Sequence[Sequence[str]]) -> "Table":
        """Under the numbers of a training file without a header, if `layouts` are given."""
        if not layouts:
            return self
        by_width, width = {len(names): names for names in layouts}, sum(map(bool, self.names))
        if width not in by_width:
            raise UsageError(
                f"{self.source} has {counted(width, 'column')}. The training file had no header, "
                "so columns count by position. Give these of its columns, in order: "
                f"{'; or '.join(listed(names, 30) for names in by_width.values())}."
            )
        self.notes.append(f"Taken in order as the training columns {listed(by_width[width], 30)}.")
        names = iter(by_width[width])
        return replace(self, names=[own and next(names) for own in self.names])


def table_of_frame(frame: Any) -> Table:
    """A pandas data frame, its rows counted from 0."""
    names = [tidy(str(name)) for name in frame.columns]
    return Table(
        "the data frame", names, partial(frame_rows, frame, 0), FileOptions(spelling='{}="{}"')
    )
