"""Named columns over rows that can be read again and again, a block at a time."""

import difflib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from bdlrun.data.own.table import delimited, workbook
from bdlrun.data.own.table.cells import Column, Row, as_text, key, quoted, tidy
from bdlrun.data.own.table.header import Header, filled_width, find_header, usual
from bdlrun.data.own.table.numbers import readings
from bdlrun.errors import UsageError
from bdlrun.support.wording import counted, listed


@dataclass
class Table:
    source: str
    # Empty where a column has no name.
    names: list[str]
    # Each row is at least as wide as `names`, and none is blank.
    rows: Callable[[], Iterator[Row]]
    # Whether 1.234 is a fraction unless another cell says otherwise.
    prefers_points: bool = True
    # How the file was read. What only the rows show is added once they have all been read.
    notes: list[str] = field(default_factory=list)

    def positions(self, name: str, purpose: str) -> list[int]:
        """Of the columns with this very name, else of those that differ in case or spaces."""
        found = [i for i, own in enumerate(self.names) if own and own == tidy(name)]
        found = found or [i for i, own in enumerate(self.names) if own and key(own) == key(name)]
        if found:
            return found
        names = [own for own in self.names if own]
        close = difflib.get_close_matches(name, names, n=1)
        hint = f"Did you mean {quoted(close[0])}? " if close else ""
        raise UsageError(
            f"{self.source} has no column {quoted(name)}, which {purpose}. {hint}Its columns are "
            f"{listed(map(quoted, names), 30)}. Correct the name, or add a row of column names."
        )

    def position(self, name: str, purpose: str) -> int:
        first, *others = self.positions(name, purpose)
        if others:
            raise UsageError(
                f"Columns {first + 1} and {others[0] + 1} of {self.source} are both named "
                f"{quoted(name)}. Rename or remove one."
            )
        return first

    def blocks(self, size: int) -> Iterator[list[Column]]:
        rows = self.rows()
        while block := list(islice(rows, size)):
            numbers = [number for number, _ in block]
            columns = zip(*(cells for _, cells in block), strict=False)
            yield [
                Column(name, cells, numbers, self.source)
                for name, cells in zip(self.names, columns, strict=False)
            ]


def open_table(path: Path, wanted: Collection[str], sheet: str | None, sheet_option: str) -> Table:
    """`wanted` are names of columns. They show the right sheet, separator and header."""
    lengths: set[int] | None = None
    if workbook.is_workbook(path):
        sheet, header = workbook.choose_sheet(path, sheet, wanted, sheet_option)
        all_rows = partial(workbook.sheet_rows, path, sheet)
        form, prefers_points = f"sheet {quoted(sheet)}", False
    else:
        encoding = delimited.text_encoding(path)
        separator = delimited.find_separator(path, encoding, wanted)
        all_rows = partial(delimited.text_rows, path, encoding, separator)
        header = find_header(all_rows(), wanted)
        form = f"{encoding} text separated by {delimited.SEPARATORS[separator]}"
        prefers_points = separator == ","
        lengths = _row_lengths(header) if header else None
    if header is None:
        raise UsageError(f"{path} is empty. Give a table with a row of column names.")
    _refuse_values_above(header, path)

    number, cells = header.row
    above = [quoted(" ".join(map(as_text, row)).strip()) for _, row in header.above]
    skipped = f" Skipped above it: {listed(above, 3)}." if above else ""
    notes = [f"Read {path.name} as {form}, with the column names in row {number}.{skipped}"]
    names = [tidy(cell) for cell in cells[: filled_width(cells)]]
    body = partial(_body, all_rows, header, lengths, path, notes)
    return Table(str(path), names, body, prefers_points, notes)


def table_of_frame(frame: Any) -> Table:
    """A pandas data frame, its rows counted from 0."""

    def rows() -> Iterator[Row]:
        for start in range(0, len(frame), 1000):
            part = frame.iloc[start : start + 1000].astype(object)
            for number, values in enumerate(part.where(part.notna(), None).to_numpy(), start):
                plain = (value.item() if hasattr(value, "item") else value for value in values)
                yield number, [workbook.as_cell(value) for value in plain]

    return Table("the data frame", [tidy(str(name)) for name in frame.columns], rows)


def _row_lengths(header: Header) -> set[int]:
    """Rows may end in a separator that the header lacks, but a stray one would shift the cells."""
    names = header.row[1]
    lengths = {len(names), filled_width(names), usual(len(cells) for _, cells in header.below)}
    return {length for length in lengths if length >= filled_width(names)}


def _refuse_values_above(header: Header, path: Path) -> None:
    width = filled_width(header.row[1])
    for number, cells in header.above if header.matches else ():
        numbers = sum(readings(cell) is not None for cell in cells)
        if width > 2 and filled_width(cells) == width and 2 * numbers >= width:
            raise UsageError(
                f"Row {number} of {path} holds values, above the column names in row "
                f"{header.row[0]}. Move the names to the top, or remove the rows above them."
            )


def _body(
    all_rows: Callable[[], Iterator[Row]],
    header: Header,
    lengths: set[int] | None,
    path: Path,
    notes: list[str],
) -> Iterator[Row]:
    """`lengths` are those that a row of text may have. A workbook's rows can have any."""
    start, names = header.row
    width, rows, blank, waiting = filled_width(names), 0, 0, 0
    gaps, unnamed = [i for i in range(width) if names[i] == ""], set()
    for number, cells in all_rows():
        if number <= start:
            continue
        filled = filled_width(cells)
        if not filled:
            waiting += 1
            continue
        if lengths is not None and (len(cells) not in lengths or filled > len(names)):
            raise UsageError(
                f"Row {number} of {path} has {counted(len(cells), 'cell')}, and the header in row "
                f"{start} has {len(names)}. Put quotes around cells that hold the separator, and "
                "remove lines that are not part of the table."
            )
        cells += [""] * (width - len(cells))
        unnamed |= {i + 1 for i in (*gaps, *range(width, filled)) if cells[i] != ""}
        rows, blank, waiting = rows + 1, blank + waiting, 0
        yield number, cells
    if not rows:
        raise UsageError(f"{path} has no rows below its column names in row {start}. Add some.")
    found = [f"Skipped {counted(blank, 'blank row')} inside {path.name}."] if blank else []
    if unnamed:
        found.append(f"Left out for want of a name: column {listed(sorted(unnamed))}.")
    notes += [note for note in found if note not in notes]
