"""A matrix of numbers from delimited text, however it was saved."""

import codecs
import csv
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bdlrun.data.reading import decoding, expect
from bdlrun.errors import UsageError

# In order of precedence: beside any of the first three, a comma is a decimal mark.
_DELIMITERS = ";\t|,"


@dataclass(frozen=True)
class TextTable:
    values: np.ndarray
    # A name for each column, or nothing if the file has no header.
    header: tuple[str, ...]


def read_text_table(path: Path, row_counts: Collection[int]) -> TextTable:
    """`row_counts` are the expected ones. They tell a header `0,1` from a row of values."""
    with decoding(path, "Save the numbers as delimited text, .npy or .npz."):
        lines = _content_lines(path.read_bytes())
        expect(lines, "it is empty")
    delimiter = next((mark for mark in _DELIMITERS if mark in lines[-1][1].strip()), " ")
    rows = [(number, _cells(line, delimiter)) for number, line in lines]
    rows = [(number, cells) for number, cells in rows if cells]
    has_decimal_commas = delimiter != "," and not any("." in line for _, line in lines[1:])

    header: tuple[str, ...] = ()
    while rows and not any(_is_number(cell, has_decimal_commas) for cell in rows[0][1]):
        header = tuple(rows.pop(0)[1])
    if not rows:
        raise UsageError(f"{path} holds no rows of numbers. Give a file of predictions.")
    if not header and len(rows) > 1 and _is_numeric_header(rows[0][1], len(rows), row_counts):
        header = tuple(rows.pop(0)[1])

    values = np.empty((len(rows), len(rows[0][1])))
    for row, (number, cells) in zip(values, rows, strict=True):
        row[:] = _numbers(cells, len(row), has_decimal_commas, f"Line {number} of {path}")
    # R leaves out the name of its column of row names.
    if len(header) == values.shape[1] - 1:
        header = ("", *header)
    return TextTable(values, header if len(header) == values.shape[1] else ())


def _content_lines(content: bytes) -> list[tuple[int, str]]:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    expect("\0" not in text, "it is not text")
    # numpy.savetxt writes its header behind a hash.
    lines = (line.removeprefix("#") for line in text.splitlines())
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


def _number(cell: str, has_decimal_commas: bool) -> float:
    return float(cell.replace(",", ".") if has_decimal_commas else cell)


def _is_number(cell: str, has_decimal_commas: bool) -> bool:
    try:
        _number(cell, has_decimal_commas)
    except ValueError:
        return False
    return True


def _is_numeric_header(cells: list[str], rows: int, row_counts: Collection[int]) -> bool:
    """pandas numbers unnamed columns, and classes are often named by numbers."""
    names = cells if cells[0].isdigit() else cells[1:]
    if not all(name.removeprefix("-").isdigit() for name in names) or len(set(names)) < len(names):
        return False
    counts_up = len(names) > 2 and names == [str(index) for index in range(len(names))]
    return counts_up or (rows not in row_counts and rows - 1 in row_counts)


def _numbers(cells: list[str], width: int, has_decimal_commas: bool, place: str) -> list[float]:
    if len(cells) != width:
        raise UsageError(
            f"{place} has {len(cells)} values, and the first row has {width}. Give every row "
            "the same number of values, and leave out any other lines."
        )
    try:
        return [_number(cell, has_decimal_commas) for cell in cells]
    except ValueError:
        bad = next(cell for cell in cells if not _is_number(cell, has_decimal_commas))
        raise UsageError(
            f"{place} has {bad[:40]!r} where a number belongs. Write plain numbers such as 0.25."
        ) from None
