"""The rows of an .xlsx, .xls or .ods workbook."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from bdlrun.data.own.table.cells import Cell, Row, Rows, as_cell, numbered_rows
from bdlrun.data.own.table.compression import REMEDY, unpacked
from bdlrun.data.own.table.header import filled_width, sample
from bdlrun.errors import UsageError

_MERGED = re.compile(rb'mergeCell\s+ref=["\']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["\']')
_BLOCK_BYTES, _LONGEST_TAG = 1 << 16, 64
# A column from 0, and the numbers of the first and the last row.
Span = tuple[int, int, int]


def samples(path: Path) -> dict[str, list[Row]]:
    """A look at each sheet. Unlike `sheet_rows`, it does not check the formulas."""
    with _sheets(path, results=True) as sheets:
        return {name: [*sample(numbered_rows(sheet.values))] for name, sheet in sheets.items()}


def sheet_rows(path: Path, sheet: str) -> Iterator[Row]:
    # A second reading doubles the time, so it starts only at the first formula.
    results = _cells(path, sheet, results=True)
    for number, written in _cells(path, sheet, results=False):
        has_formula = any(cell.data_type == "f" for cell in written)
        cells = next(row for i, row in results if i == number) if has_formula else written
        for cell, source in zip(cells, written, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise UsageError(
                    f"Cell {source.coordinate} of {path} has a formula that was never "
                    "calculated. Open the workbook in a spreadsheet program and save it."
                )
        yield number, [as_cell(cell.value) for cell in cells]


def whole_sheets(path: Path) -> dict[str, list[Row]]:
    """Not for .xlsx, because this engine gives spreadsheet errors as empty cells."""
    import pandas as pd

    with unpacked(path, f"If it has a password, remove that. {REMEDY}") as stream:
        frames = pd.read_excel(stream, None, header=None, engine="calamine", na_filter=False)
    return {name: [*numbered_rows(frame.astype(object).values)] for name, frame in frames.items()}


def merged_spans(path: Path, sheet: str, is_xlsx: bool) -> set[Span]:
    if not is_xlsx:
        from python_calamine import CalamineWorkbook

        with unpacked(path) as stream:
            ranges = (
                CalamineWorkbook.from_filelike(stream).get_sheet_by_name(sheet).merged_cell_ranges
            )
        return {(column, top + 1, bottom + 1) for (top, column), (bottom, _) in ranges or ()}
    from openpyxl.utils import column_index_from_string

    # openpyxl lists them only for a sheet that it holds in memory as a whole.
    found, text = set(), b""
    with _sheets(path, results=True) as sheets, sheets[sheet]._get_source() as source:
        while block := source.read(_BLOCK_BYTES):
            text = text[-_LONGEST_TAG:] + block
            found.update(_MERGED.findall(text))
    return {(column_index_from_string(c.decode()) - 1, int(a), int(b)) for c, a, b in found}


def filled_down(rows: Rows, spans: set[Span], start: int) -> Iterator[Row]:
    """From row `start` on, a merged cell's value is in each of its rows that is not blank."""
    beginning = defaultdict(list)
    for column, first, last in spans:
        if start <= first < last:
            beginning[first].append((column, last))
    above: dict[int, tuple[Cell, int]] = {}
    for number, cells in rows():
        above = {column: own for column, own in above.items() if number <= own[1]}
        if above and filled_width(cells):
            cells = cells + [""] * (max(above) + 1 - len(cells))
            for column, (value, _) in above.items():
                cells[column] = value
        above |= {c: (cells[c], last) for c, last in beginning.get(number, ()) if c < len(cells)}
        yield number, cells


def _cells(path: Path, sheet: str, results: bool) -> Iterator[tuple[int, Any]]:
    with _sheets(path, results) as sheets:
        yield from enumerate(sheets[sheet].iter_rows(), 1)


@contextmanager
def _sheets(path: Path, results: bool) -> Iterator[dict[str, Any]]:
    """With the saved `results` of formulas, or with the formulas themselves."""
    import openpyxl

    with unpacked(path) as stream:
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            book = openpyxl.load_workbook(stream, read_only=True, data_only=results)
        for sheet in book.worksheets:
            # Some programs state a size that is too small, and the rest would be cut off.
            sheet.reset_dimensions()
        with closing(book):
            yield {sheet.title: sheet for sheet in book.worksheets}
