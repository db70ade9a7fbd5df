"""The rows of an .xlsx or .xls workbook."""

import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import Any

from bdlrun.data.own.table.cells import Row, as_cell, numbered_rows
from bdlrun.data.own.table.text import REMEDY
from bdlrun.data.reading import decoding
from bdlrun.errors import UsageError

_FORMULA_END = b"f>"


def unpacked_bytes(path: Path) -> int:
    with decoding(path, REMEDY), zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def sheets(path: Path) -> Iterator[tuple[str, Iterable[Row]]]:
    """For a look at each sheet: unlike `sheet_rows`, it does not check the formulas."""
    with _opened(path, values=True) as book:
        yield from ((sheet.title, _rows(sheet, None, path)) for sheet in book.worksheets)


def sheet_rows(path: Path, sheet: str) -> Iterator[Row]:
    with ExitStack() as stack:
        values = stack.enter_context(_opened(path, values=True))[sheet]
        # A second reading doubles the time, so only workbooks with formulas get one.
        formulas = stack.enter_context(_opened(path, False))[sheet] if _has_formulas(path) else None
        yield from _rows(values, formulas, path)


def old_sheets(path: Path) -> dict[str, list[Row]]:
    import pandas as pd

    try:
        frames = pd.read_excel(path, None, header=None, engine="calamine", na_filter=False)
    except Exception as error:  # the engine's errors differ between its versions
        raise UsageError(
            f"{path} is an old .xls workbook that is damaged, or it has a password ({error}). "
            f"{REMEDY}"
        ) from error
    return {name: numbered_rows(frame.astype(object).values) for name, frame in frames.items()}


@contextmanager
def _opened(path: Path, values: bool) -> Iterator[Any]:
    import openpyxl

    with decoding(path, REMEDY), path.open("rb") as stream:
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            book = openpyxl.load_workbook(stream, read_only=True, data_only=values)
        with closing(book):
            yield book


def _has_formulas(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if "worksheets/" in name:
                with archive.open(name) as stream:
                    blocks = chain([b""], iter(partial(stream.read, 1 << 20), b""))
                    if any(_FORMULA_END in last[-1:] + block for last, block in pairwise(blocks)):
                        return True
    return False


def _rows(values: Any, formulas: Any, path: Path) -> Iterator[Row]:
    with decoding(path, REMEDY):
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
