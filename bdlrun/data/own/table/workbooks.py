"""Reads the rows of an .xlsx, .xls or .ods workbook.

`pandas.read_excel` holds a whole sheet in memory, and gives a spreadsheet error or a formula that
was never calculated as an empty cell. So .xlsx, the usual format, is streamed with openpyxl.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import date, datetime, time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bdlrun.data.own.table.cells import Cell, Row, as_cell, filled_width
from bdlrun.data.own.table.formats import BLOCK_BYTES, SAVE_AGAIN, unpacked
from bdlrun.data.own.table.sniffing import top_rows
from bdlrun.data.reading import ContentError
from bdlrun.errors import UsageError

_MERGE_TAG = re.compile(rb'mergeCell\s+ref=["\']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["\']')
# Blocks overlap by this many bytes, so that no tag is cut in two.
_LONGEST_TAG = 64
# A merged cell: its column counted from 0, and the numbers of its first and its last row.
Span = tuple[int, int, int]


class _Sheet(NamedTuple):
    rows: list[list[Any]]
    spans: set[Span]


class Workbook:
    """The sheets of a file. `tops` holds the first rows of each, by the sheet's name."""

    def __init__(self, path: Path, form: str) -> None:
        self.path = path
        self.is_xlsx = form == "xlsx"
        if self.is_xlsx:
            with _xlsx_sheets(path, results=True) as sheets:
                self.tops = {name: top_rows(_numbered(s.values)) for name, s in sheets.items()}
        else:
            self._sheets = _whole_sheets(path, has_spans=form == "xls")
            self.tops = {name: top_rows(_numbered(s.rows)) for name, s in self._sheets.items()}

    def row_reader(self, sheet: str, start: int) -> Callable[[], Iterator[Row]]:
        """Returns what reads a sheet. From row `start` on, a merged cell fills all its rows."""
        if self.is_xlsx:
            read = partial(_xlsx_rows, self.path, sheet)
            spans = _xlsx_spans(self.path, sheet)
        else:
            read = partial(_numbered, self._sheets[sheet].rows)
            spans = self._sheets[sheet].spans
        return lambda: _filled_down(read(), spans, start)


def _numbered(records: Iterable[Iterable[Any]]) -> Iterator[Row]:
    return enumerate((list(map(as_cell, values)) for values in records), 1)


def _filled_down(rows: Iterable[Row], spans: set[Span], start: int) -> Iterator[Row]:
    spans_by_first_row = defaultdict(list)
    for column, first, last in spans:
        if start <= first < last:
            spans_by_first_row[first].append((column, last))
    # For each column that is within a merged cell: its value, and the last row that gets it.
    merged: dict[int, tuple[Cell, int]] = {}
    for number, cells in rows:
        merged = {column: span for column, span in merged.items() if number <= span[1]}
        if merged and filled_width(cells):
            cells += [""] * (max(merged) + 1 - len(cells))
            for column, (value, _) in merged.items():
                cells[column] = value
        for column, last in spans_by_first_row.get(number, ()):
            if column < len(cells):
                merged[column] = cells[column], last
        yield number, cells


def _whole_sheets(path: Path, has_spans: bool) -> dict[str, _Sheet]:
    """Reads .xls or .ods. Only in the first can calamine find the merged cells."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    def as_in_xlsx(value: Any) -> Any:
        return datetime.combine(value, time()) if type(value) is date else value

    def read(book: CalamineWorkbook, name: str) -> _Sheet:
        sheet = book.get_sheet_by_name(name, load_merged_cells=has_spans)
        ranges = sheet.merged_cell_ranges if has_spans else []
        return _Sheet(
            [list(map(as_in_xlsx, row)) for row in sheet.to_python(skip_empty_area=False)],
            {(column, top + 1, bottom + 1) for (top, column), (bottom, _) in ranges},
        )

    with unpacked(path, f"If it has a password, remove that. {SAVE_AGAIN}") as stream:
        try:
            book = CalamineWorkbook.from_filelike(stream)
            names = [s.name for s in book.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
            return {name: read(book, name) for name in names}
        except CalamineError as error:
            raise ContentError(str(error)) from error


def _xlsx_spans(path: Path, sheet: str) -> set[Span]:
    """Searches the sheet's XML, since openpyxl lists merged cells only for a sheet in memory."""
    from openpyxl.utils import column_index_from_string

    tags, text = set(), b""
    with _xlsx_sheets(path, results=True) as sheets, sheets[sheet]._get_source() as xml:
        while block := xml.read(BLOCK_BYTES):
            text = text[-_LONGEST_TAG:] + block
            tags.update(_MERGE_TAG.findall(text))
    return {
        (column_index_from_string(letters.decode()) - 1, int(first), int(last))
        for letters, first, last in tags
    }


def _xlsx_rows(path: Path, sheet: str) -> Iterator[Row]:
    """Gives each formula's saved result, and refuses a formula that has none."""

    def rows(results: bool) -> Iterator[tuple[int, Any]]:
        with _xlsx_sheets(path, results) as sheets:
            yield from enumerate(sheets[sheet].iter_rows(), 1)

    # Reading the results as well doubles the time, so they are read only as far as formulas go.
    results = rows(results=True)
    for number, written in rows(results=False):
        has_formula = any(cell.data_type == "f" for cell in written)
        cells = next(row for found, row in results if found == number) if has_formula else written
        for cell, source in zip(cells, written, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise UsageError(
                    f"Cell {source.coordinate} of {path} has a formula that was never "
                    "calculated. Open the workbook in a spreadsheet program and save it."
                )
        yield number, [as_cell(cell.value) for cell in cells]


@contextmanager
def _xlsx_sheets(path: Path, results: bool) -> Iterator[dict[str, Any]]:
    """Opens the sheets with the saved `results` of formulas, or else with the formulas."""
    import openpyxl

    with unpacked(path) as stream:
        with warnings.catch_warnings(action="ignore"):  # They concern styles, which are not read.
            book = openpyxl.load_workbook(stream, read_only=True, data_only=results)
        for sheet in book.worksheets:
            # Some programs state a size that is too small, and the rest would be cut off.
            sheet.reset_dimensions()
        with closing(book):
            yield {sheet.title: sheet for sheet in book.worksheets}
