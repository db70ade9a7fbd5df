"""A matrix of numbers from delimited text, however it was saved."""

import codecs
import csv
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bdlrun.data.reading import decoding, expect
from bdlrun.errors import UsageError

# In order of precedence: beside any of the first three, a comma is a decimal mark.
_DELIMITERS = ";\t|,"
_GROUPED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class TextTable:
    path: Path
    # A name for each column, or nothing if the file has no header.
    header: tuple[str, ...]
    # Line numbers and cells. All rows have the same length.
    rows: list[tuple[int, list[str]]]

    @property
    def width(self) -> int:
        return len(self.rows[0][1])

    def column(self, index: int) -> list[str]:
        return [cells[index] for _, cells in self.rows]

    def select(self, columns: Sequence[int]) -> "TextTable":
        header = tuple(self.header[index] for index in columns) if self.header else ()
        rows = [(line, [cells[index] for index in columns]) for line, cells in self.rows]
        return replace(self, header=header, rows=rows)

    def numbers(self) -> np.ndarray:
        has_decimal_commas = self._has_decimal_commas()
        values = np.empty((len(self.rows), self.width))
        for row, (line, cells) in zip(values, self.rows, strict=True):
            texts = [cell.replace(",", ".") for cell in cells] if has_decimal_commas else cells
            try:
                row[:] = [float(text) for text in texts]
            except ValueError:
                bad = next(text for text in texts if not _is_number(text))
                raise UsageError(
                    f"Line {line} of {self.path} has {bad[:40]!r} where a number belongs. Write "
                    "plain numbers such as 0.25, and leave out other columns and lines."
                ) from None
        return values

    def _has_decimal_commas(self) -> bool:
        """False also where a comma may group thousands, which then fails to parse."""
        all_cells = [cell for _, cells in self.rows for cell in cells]
        if any("." in cell for cell in all_cells):
            return False
        return any("," in cell and not _GROUPED_THOUSANDS.fullmatch(cell) for cell in all_cells)


def read_text_table(path: Path, row_counts: Collection[int]) -> TextTable:
    """`row_counts` are the expected ones. They tell a header `0,1` from a row of values."""
    with decoding(path, "Save the numbers as delimited text, .npy or .npz."):
        lines = _content_lines(path.read_bytes())
        expect(lines, "it is empty")
        # From the middle, which is neither a title nor a footnote.
        typical = lines[len(lines) // 2][1].strip()
        delimiter = next((mark for mark in _DELIMITERS if mark in typical), " ")
        rows = [(number, cells) for number, line in lines if (cells := _cells(line, delimiter))]
        top_lines = []
        while rows and not any(_is_number(cell.replace(",", ".")) for cell in rows[0][1]):
            top_lines.append(rows.pop(0)[1])
        expect(rows, "it has no rows of numbers")
    if len(rows) > 1 and _is_numeric_header(rows[0][1], len(rows), row_counts):
        top_lines.append(rows.pop(0)[1])

    first_line, width = rows[0][0], len(rows[0][1])
    for line, cells in rows:
        if len(cells) != width:
            raise UsageError(
                f"Line {line} of {path} has {len(cells)} values, and line {first_line} has "
                f"{width}. Give every row the same number of values, and leave out other lines."
            )
    return TextTable(path, _header(top_lines, width, path), rows)


def _header(top_lines: list[list[str]], width: int, path: Path) -> tuple[str, ...]:
    """The one line above the numbers that names the columns. The others are titles."""
    headers = [cells for cells in top_lines if len(cells) == width]
    if len(headers) > 1:
        raise UsageError(f"{path} has {len(headers)} header lines. Keep only the column names.")
    if headers:
        return tuple(headers[0])
    # R leaves out the name of its column of row names.
    if top_lines and len(top_lines[-1]) == width - 1 > 1:
        return ("", *top_lines[-1])
    return ()


def _content_lines(content: bytes) -> list[tuple[int, str]]:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    expect("\0" not in text, "it is not text")
    # numpy.savetxt writes its header behind a hash.
    lines = (line.removeprefix("#") for line in text.replace("\N{MINUS SIGN}", "-").splitlines())
    blank = _DELIMITERS + " \x1a"
    return [(number, line) for number, line in enumerate(lines, start=1) if line.strip(blank)]


def _cells(line: str, delimiter: str) -> list[str]:
    if '"' in line:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = line.split(None if delimiter == " " else delimiter)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _is_numeric_header(cells: list[str], rows: int, row_counts: Collection[int]) -> bool:
    """pandas numbers unnamed columns, and classes are often named by numbers."""
    names = [cell for cell in cells if _is_number(cell.replace(",", "."))]
    if not all(name.removeprefix("-").isdigit() for name in names) or len(set(names)) < len(names):
        return False
    counts_up = len(names) > 2 and names == [str(index) for index in range(len(names))]
    return counts_up or (rows not in row_counts and rows - 1 in row_counts)
