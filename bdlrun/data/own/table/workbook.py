"""The rows of an .xlsx or .xls workbook."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from bdlrun.data.own.table.cells import Row, as_cell, numbered_rows
from bdlrun.data.own.table.header import sample
from bdlrun.data.own.table.text import REMEDY
from bdlrun.data.reading import decoding
from bdlrun.errors import UsageError


def unpacked_bytes(path: Path) -> int:
    with decoding(path, REMEDY), zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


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


def old_sheets(path: Path) -> dict[str, list[Row]]:
    """Only for .xls, because this engine gives spreadsheet errors as empty cells."""
    import pandas as pd

    try:
        frames = pd.read_excel(path, None, header=None, engine="calamine", na_filter=False)
    except Exception as error:  # the engine's errors differ between its versions
        raise UsageError(
            f"{path} is an old .xls workbook that is damaged, or it has a password ({error}). "
            f"{REMEDY}"
        ) from error
    return {name: [*numbered_rows(frame.astype(object).values)] for name, frame in frames.items()}


def _cells(path: Path, sheet: str, results: bool) -> Iterator[tuple[int, Any]]:
    with _sheets(path, results) as sheets:
        yield from enumerate(sheets[sheet].iter_rows(), 1)


@contextmanager
def _sheets(path: Path, results: bool) -> Iterator[dict[str, Any]]:
    """With the saved `results` of formulas, or with the formulas themselves."""
    import openpyxl

    with decoding(path, REMEDY), path.open("rb") as stream:
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            book = openpyxl.load_workbook(stream, read_only=True, data_only=results)
        for sheet in book.worksheets:
            # Some programs state a size that is too small, and the rest would be cut off.
            sheet.reset_dimensions()
        with closing(book):
            yield {sheet.title: sheet for sheet in book.worksheets}
