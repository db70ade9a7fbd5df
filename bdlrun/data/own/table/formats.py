"""Telling a file's format, and the formats of machine learning, which have readers elsewhere."""

import io
import re
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from bdlrun.data.own.table.cells import Row, Rows, numbered_rows
from bdlrun.data.own.table.options import FileOptions
from bdlrun.data.own.table.text import REMEDY, text_encoding, text_lines
from bdlrun.data.reading import decoding, expect

_SIGNATURES = re.compile(
    rb"(?P<xlsx>PK\x03\x04)|(?P<xls>\xd0\xcf\x11\xe0)"
    rb"|(?P<packed>\x1f\x8b|BZh\d1AY|\xfd7zXZ)"
    rb"|(?P<ARFF>(?:\xef\xbb\xbf)?(?:\s*%.*\n)*\s*(?i:@relation)\s)"
    rb"|(?P<LIBSVM>(?:#.*\n|[-+.\d]+ *\r?\n)*[-+.\d]+ +(?:qid|\d+):[-+.\deE]+(?: +\d+:| *\r?\n))"
    rb"|(?P<text>)"
)


def file_format(path: Path) -> str:
    """By content, since exports often have the wrong ending."""
    with decoding(path, REMEDY), path.open("rb") as stream:
        found = _SIGNATURES.match(stream.read(1 << 16))
        assert found is not None
        expect(found.lastgroup != "packed", "it is neither text nor a workbook, but compressed")
    return str(found.lastgroup)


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

    with decoding(path, "Each row of LIBSVM needs one label, then rising indices: 1 2:0.5."):
        values, labels = load_svmlight_file(str(path), zero_based=True)
    known = [int(name[1:]) for name in wanted if re.fullmatch(r"x\d{1,9}", name)]
    indices = np.union1d(values.indices, known).astype(int)

    def rows() -> Iterator[Row]:
        for number, (label, row) in enumerate(zip(labels.tolist(), values, strict=True), 1):
            given = dict(zip(row.indices.tolist(), row.data.tolist(), strict=True))
            yield number, [label, *(given.get(index, 0.0) for index in indices.tolist())]

    return ["label", *(f"x{index}" for index in indices)], rows
