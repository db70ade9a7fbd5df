"""A small table of houses, and ways to save it."""

import csv
import datetime
import io
from pathlib import Path

import numpy as np
import openpyxl

from bdlrun.data import load_dataset
from bdlrun.settings import TableSettings

HEADER = ["id", "sold", "area", "rooms", "town", "price"]
TOWNS = ("Zürich", "Bern", "New York")
ROWS = [
    [
        f"H{i}",
        datetime.date(2024, 1 + i % 12, 1 + i),
        "" if i in (3, 9) else 900.25 + 37 * i,
        i % 5 - 1,
        TOWNS[i % 3],
        1000.5 + 1111 * (7 * i % 24),
    ]
    for i in range(24)
]


def as_csv(rows, separator=",", end="\n", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end, **options).writerows(rows)
    return text.getvalue()


def save(path, content):
    if isinstance(content, list):
        content = as_csv(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append([None if cell == "" else cell for cell in row])
    book.save(path)
    return path


def changed(change, *columns):
    """The table with `change` applied to the filled cells of these columns."""
    body = [[change(c) if i in columns and c != "" else c for i, c in enumerate(r)] for r in ROWS]
    return [HEADER, *body]


def with_cell(row, column, cell):
    """Rows count as in a spreadsheet, with the header as 1."""
    rows = [list(cells) for cells in (HEADER, *ROWS)]
    rows[row - 1][HEADER.index(column)] = cell
    return rows


def load(path, target="price", **keys):
    return load_dataset(TableSettings(path=str(path), target=target, **keys), Path())


def whole(dataset):
    """All rows, each with its target last, sorted."""
    parts = (np.c_[split.inputs, split.targets] for split in (dataset.train, dataset.test))
    return sorted(np.vstack(list(parts)).tolist())
