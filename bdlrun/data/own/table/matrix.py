"""A table that holds nothing but numbers, whose columns need no names."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from bdlrun.data.own.table.cells import Column, as_text
from bdlrun.data.own.table.files import open_table
from bdlrun.data.own.table.marks import decimal_marks
from bdlrun.data.own.table.numbers import LARGEST, read_numbers, readings
from bdlrun.data.own.table.options import FileOptions
from bdlrun.data.own.table.table import Table


def open_matrix(
    path: Path, options: FileOptions, row_counts: Collection[int] = (), decimal: str = "auto"
) -> tuple[Table, list[Column]]:
    """`row_counts` are the expected ones. They tell a header `0,1` from a row of values."""
    table = open_table(path, (), options)
    columns = _plain_columns(table, decimal) or next(table.blocks(None))
    top, rows = list(map(as_text, next(table.rows())[1])), len(columns[0].rows)
    has_extra_row = table.is_numbered and rows not in row_counts and rows - 1 in row_counts
    if has_extra_row and len(set(top)) == len(top) and not set("".join(top)) & set(".,"):
        return open_matrix(path, replace(options, header="true"), (), decimal)
    # A separator at the end of each row makes no column.
    return table, columns if any(cell != "" for cell in columns[-1].cells) else columns[:-1]


def as_matrix(table: Table, columns: list[Column], decimal: str = "auto") -> np.ndarray:
    if isinstance(columns[0].cells, np.ndarray):
        return np.column_stack([column.cells for column in columns])
    marks = decimal_marks(replace(table, prefers_points=True), [columns], (), decimal)
    pairs = zip(columns, marks, strict=True)
    return np.column_stack([read_numbers(column, mark, "", ()) for column, mark in pairs])


def _plain_columns(table: Table, decimal: str) -> list[Column]:
    """Columns of finished values. Nothing if the cells must be read, or blamed, one by one."""
    first, cells = next(table.rows())
    needs_comma = any(found and found.point is None for found in map(readings, cells))
    has_commas = decimal == "comma" or (decimal == "auto" and needs_comma)
    with suppress(ValueError):
        values = table.plain(has_commas) if table.plain else np.empty((0, 0))
        if (np.abs(values) <= LARGEST).all():
            rows, pairs = range(first, first + len(values)), zip(table.names, values.T, strict=True)
            return [Column(name, cast(Any, own), rows, table.source) for name, own in pairs]
    return []
