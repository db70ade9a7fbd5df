"""The rows of an .xlsx workbook."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from bdlrun.data.own.table.cells import Cell, Row, key, quoted, stripped
from bdlrun.data.own.table.delimited import REMEDY
from bdlrun.data.own.table.header import Header, find_header
from bdlrun.data.reading import decoding, expect
from bdlrun.errors import UsageError
from bdlrun.support.wording import listed

_OLD_EXCEL_MARK = b"\xd0\xcf\x11\xe0"
_FORMULA_END = b"f>"


def is_workbook(path: Path) -> bool:
    """By content, since exports often have the wrong ending."""
    with decoding(path, REMEDY), path.open("rb") as stream:
        head = stream.read(4)
        expect(head != _OLD_EXCEL_MARK, "it is an old .xls workbook, or has a password")
    return head == b"PK\x03\x04"


def unpacked_bytes(path: Path) -> int:
    with decoding(path, REMEDY), zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def choose_sheet(
    path: Path, chosen: str | None, wanted: Collection[str], option: str
) -> tuple[str, Header | None]:
    """The sheet that was asked for, else the only one with the wanted columns."""
    with _opened(path, values=True) as book:
        names = [sheet.title for sheet in book.worksheets]
        expect(names, "it has no sheet of cells")
        candidates = [name for name in names if chosen is None or key(name) == key(chosen)]
        headers = {name: find_header(_rows(book[name]), wanted) for name in candidates}
    if not candidates:
        raise UsageError(
            f"{path} has no sheet {chosen!r}. Choose from {listed(map(quoted, names), 20)}."
        )
    ranks = {
        name: (header.matches, len(header.row[1]) > 1) if header else (-1, False)
        for name, header in headers.items()
    }
    best = [name for name in candidates if ranks[name] == max(ranks.values())]
    if len(best) > 1 and ranks[best[0]][0] > 0:
        raise UsageError(
            f"Several sheets of {path} have the columns: {listed(map(quoted, best))}. Choose one "
            f"with {option}NAME."
        )
    return best[0], headers[best[0]]


def sheet_rows(path: Path, sheet: str) -> Iterator[Row]:
    with ExitStack() as stack:
        values = stack.enter_context(_opened(path, values=True))[sheet]
        # A second reading doubles the time, so only workbooks with formulas get one.
        formulas = stack.enter_context(_opened(path, False))[sheet] if _has_formulas(path) else None
        yield from _rows(values, formulas, path)


@contextmanager
def _opened(path: Path, values: bool) -> Iterator[Any]:
    import openpyxl

    with decoding(path, REMEDY), path.open("rb") as stream:
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
                book = openpyxl.load_workbook(stream, read_only=True, data_only=values)
            with closing(book):
                yield book
        except ParseError as error:
            raise ValueError(str(error)) from error


def _has_formulas(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if "worksheets/" in name:
                with archive.open(name) as stream:
                    tail = b""
                    for block in iter(partial(stream.read, 1 << 20), b""):
                        if _FORMULA_END in tail + block:
                            return True
                        tail = block[-1:]
    return False


def _rows(values: Any, formulas: Any = None, path: Path | None = None) -> Iterator[Row]:
    sources = _all_cells(formulas) if formulas is not None else repeat(())
    for number, (cells, source) in enumerate(zip(_all_cells(values), sources, strict=False), 1):
        for cell, written in zip(cells, source, strict=False):
            if written.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise UsageError(
                    f"Cell {written.coordinate} of {path} has a formula that was never "
                    "calculated. Open the workbook in a spreadsheet program and save it."
                )
        yield number, [as_cell(cell.value) for cell in cells]


def _all_cells(sheet: Any) -> Iterator[Any]:
    # Some programs state a size that is too small, and the rest would be cut off.
    sheet.reset_dimensions()
    return sheet.iter_rows()


def as_cell(value: Any) -> Cell:
    if isinstance(value, int | float) and not isinstance(value, bool):
        # Longer whole numbers are identifiers, whose last digits a float would lose.
        return str(value) if isinstance(value, int) and abs(value) > 2**53 else value
    return "" if value is None else stripped(str(value))
