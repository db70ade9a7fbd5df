"""Telling a file's format, and the formats that name their columns and have readers elsewhere."""

import io
import os
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bdlrun.data.own.table.cells import Row, Rows, frame_rows, numbered_rows, tidy
from bdlrun.data.own.table.compression import unpacked
from bdlrun.data.own.table.options import FileOptions
from bdlrun.data.own.table.text import text_encoding, text_lines
from bdlrun.data.reading import decoding, expect
from bdlrun.errors import UsageError

_SIGNATURES = re.compile(
    rb"(?P<ods>PK\x03\x04(?s:.{26})mimetype)|(?P<xlsx>PK\x03\x04)|(?P<xls>\xd0\xcf\x11\xe0)"
    rb"|(?P<Parquet>PAR1[\x00-\x08\x15\x19])|(?P<Stata><stata_dta>|[f-s][\x01\x02]\x01)"
    rb"|(?P<ARFF>(?:\xef\xbb\xbf)?(?:\s*%.*\n)*\s*(?i:@relation)\s)"
    rb"|(?P<LIBSVM>(?:#.*\n|[-+.\d]+ *\r?\n)*[-+.\d]+ +(?:qid|\d+):[-+.\deE]+(?: +\d+:| *\r?\n))"
    rb"|(?P<text>)"
)


def file_format(path: Path) -> str:
    """By content, since exports often have the wrong ending."""
    with unpacked(path) as stream:
        found = _SIGNATURES.match(stream.read(1 << 16))
    assert found is not None
    return str(found.lastgroup)


def unpacked_bytes(path: Path) -> int:
    form = file_format(path)
    with unpacked(path) as stream:
        if form in ("xlsx", "ods"):
            with zipfile.ZipFile(stream) as archive:
                return sum(member.file_size for member in archive.infolist())
        if form == "Parquet":
            from pyarrow.parquet import read_metadata

            about = read_metadata(stream)
            return about.num_rows * about.num_columns * np.dtype(float).itemsize
        return stream.seek(0, os.SEEK_END)


def read_parquet(path: Path) -> tuple[list[str], Rows]:
    import pandas as pd

    with unpacked(path) as stream:
        frame = pd.read_parquet(stream)
    # An index with a name was a column before, and one without numbers the rows.
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return _names_and_rows(frame.reset_index(named) if named else frame, path)


def read_stata(path: Path) -> tuple[list[str], Rows]:
    """A value with a label is read as that label, as Stata shows it."""
    import pandas as pd

    remedy = f"Stata converts it: export delimited {path.stem}.csv"
    with unpacked(path, remedy) as stream, warnings.catch_warnings(action="ignore"):
        frame = pd.read_stata(stream)
    return _names_and_rows(frame, path)


def _names_and_rows(frame: Any, path: Path) -> tuple[list[str], Rows]:
    if frame.empty:
        raise UsageError(f"{path} has no rows. Give a table with some.")
    # Widened by its digits, a float32 is the number that was typed: -99.9 and not -99.90000153.
    for name in frame.select_dtypes(["float16", "float32", "Float32"]):
        frame[name] = frame[name].to_numpy(np.float32, na_value=np.nan).astype(str).astype(float)
    return [tidy(str(name)) for name in frame.columns], partial(frame_rows, frame, 1)


def read_arff(path: Path, options: FileOptions) -> tuple[list[str], Rows]:
    from scipy.io.arff import loadarff

    remedy = (
        "ARFF is read unless it is sparse, or has strings or labels beyond ASCII. Weka converts "
        f"it: java weka.core.converters.CSVSaver -i {path.name} -o {path.stem}.csv"
    )
    lines = text_lines(path, text_encoding(path, options), options)
    with decoding(path, remedy):
        records, about = loadarff(io.StringIO("".join(lines), newline=None))
        expect(len(records), "it has no rows")
    return about.names(), partial(numbered_rows, records.tolist())


def read_libsvm(path: Path, wanted: Collection[str]) -> tuple[list[str], Rows]:
    """The column `label`, and `x7` for the index 7. What a row omits is 0."""
    from sklearn.datasets import load_svmlight_file

    remedy = "Each row of LIBSVM needs one label, then rising indices: 1 2:0.5."
    with unpacked(path, remedy) as stream:
        values, labels = load_svmlight_file(stream, zero_based=True)
    known = [int(name[1:]) for name in wanted if re.fullmatch(r"x\d{1,9}", name)]
    indices = np.union1d(values.indices, known).astype(int)

    def rows() -> Iterator[Row]:
        for number, (label, row) in enumerate(zip(labels.tolist(), values, strict=True), 1):
            given = dict(zip(row.indices.tolist(), row.data.tolist(), strict=True))
            yield number, [label, *(given.get(index, 0.0) for index in indices.tolist())]

    return ["label", *(f"x{index}" for index in indices)], rows
