"""A table that holds nothing but numbers, whose columns need no names."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from bdlrun.data.own.table.cells import Column, as_text
from bdlrun.data.own.table.files import open_table
from bdlrun.data.own.table.marks import decimal_marks
from bdlrun.data.own.table.numbers import read_numbers
from bdlrun.data.own.table.options import FileOptions
from bdlrun.data.own.table.table import Table


def open_matrix(
    path: Path, options: FileOptions, row_counts: Collection[int] = ()
) -> tuple[Table, list[Column]]:
    """`row_counts` are the expected ones. They tell a header `0,1` from a row of values."""
    table = open_table(path, (), options)
    columns = next(table.blocks(None))
    top, rows = [as_text(column.cells[0]) for column in columns], len(columns[0].rows)
    has_extra_row = table.is_numbered and rows not in row_counts and rows - 1 in row_counts
    if has_extra_row and len(set(top)) == len(top) and not set("".join(top)) & set(".,"):
        return open_matrix(path, replace(options, header="true"))
    # A separator at the end of each row makes no column.
    return table, columns[:-1] if set(columns[-1].cells) == {""} else columns


def as_matrix(table: Table, columns: list[Column], decimal: str = "auto") -> np.ndarray:
    marks = decimal_marks(replace(table, prefers_points=True), [columns], (), decimal)
    pairs = zip(columns, marks, strict=True)
    return np.column_stack([read_numbers(column, mark, "", ()) for column, mark in pairs])
