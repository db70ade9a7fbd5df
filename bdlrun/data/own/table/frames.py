"""Reads the formats that name their columns and know their types, such as Parquet and JSON."""

import io
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bdlrun.data.own.table.cells import Blocks, as_cell, blocks_of_frame
from bdlrun.data.own.table.formats import FileOptions, text_encoding, text_lines, unpacked
from bdlrun.data.reading import decoding, expect
from bdlrun.errors import UsageError

# pandas reads a zero of a SAS transport file as this, the least number that the format has.
_TRANSPORT_ZERO = 16.0**-65
_TRANSPORT_TABLE_HEADER = b"HEADER RECORD*******MEMBER "
_JSON_SPACE = re.compile(r"\s*")


def read_frame(path: Path, form: str, options: FileOptions) -> pd.DataFrame:
    frame = _READERS[form](path, options)
    if frame.empty:
        raise UsageError(f"{path} has no rows. Give a table with some.")
    # An index with a name was once a column. One without a name only numbers the rows.
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    columns = [_as_written(column) for _, column in frame.items()]
    return pd.DataFrame(dict(enumerate(columns)), copy=False).set_axis(frame.columns, axis=1)


def _as_written(column: pd.Series) -> Any:
    """By way of its digits, a float32 becomes the number that was typed: -99.9, not -99.9000015."""
    if column.dtype.name.lower() not in ("float16", "float32"):
        return column.array
    singles = pa.array(column.to_numpy(np.float32, na_value=np.nan))
    return singles.cast("string").cast("float64").to_numpy()


def _read_parquet(path: Path, options: FileOptions) -> pd.DataFrame:
    # Whole numbers beside a null would otherwise become floats, and lose their last digits. In
    # nanoseconds, the timestamps of Spark and Hive would wrap around outside 1678 to 2261.
    with unpacked(path) as stream:
        return pd.read_parquet(
            stream, dtype_backend="numpy_nullable", coerce_int96_timestamp_unit="us"
        )


def _read_feather(path: Path, options: FileOptions) -> pd.DataFrame:
    with unpacked(path) as stream:
        return pd.read_feather(stream, dtype_backend="numpy_nullable")


def _read_stata(path: Path, options: FileOptions) -> pd.DataFrame:
    """Gives the values their labels itself, because pandas refuses two values with one label."""
    remedy = f"Stata converts it: export delimited {path.stem}.csv"
    with (
        unpacked(path, remedy) as stream,
        warnings.catch_warnings(action="ignore"),
        pd.read_stata(stream, convert_categoricals=False, iterator=True) as reader,
    ):
        frame, label_sets = reader.read(), reader.value_labels()
        # pandas has no public way to tell which set of labels belongs to a column.
        for name, set_name in zip(frame.columns, reader._lbllist, strict=True):
            if labels := label_sets.get(set_name):
                frame[name] = [labels.get(value, value) for value in _as_written(frame[name])]
    return frame


def _read_sas(path: Path, options: FileOptions) -> pd.DataFrame:
    encoding = "infer" if options.encoding == "auto" else options.encoding
    with unpacked(path, _sas_remedy(options)) as stream:
        frame = pd.read_sas(stream, format="sas7bdat", encoding=encoding)
        # pandas loses names in some files that R has written, and then mixes up their columns.
        expect(frame.columns.is_unique and all(frame.columns), "its column names cannot be read")
        return frame


def _read_sas_transport(path: Path, options: FileOptions) -> pd.DataFrame:
    # This format does not say how its text is encoded.
    encoding = "utf-8" if options.encoding == "auto" else options.encoding
    with unpacked(path, _sas_remedy(options)) as stream:
        content = stream.read()
        expect(len(content) % 80 == 0, "it is cut short")
        expect(content.count(_TRANSPORT_TABLE_HEADER) == 1, "it is not one table of version 5")
        reader = pd.read_sas(io.BytesIO(content), format="xport", encoding=encoding, iterator=True)
        # pandas takes blank text in the last rows for the file's padding, and would drop them.
        filled_bytes = len(content.rstrip(b" ")) - reader.record_start
        reader.nobs = -(-filled_bytes // reader.record_length)
        return reader.read().replace(_TRANSPORT_ZERO, 0.0) if reader.nobs > 0 else pd.DataFrame()


def _sas_remedy(options: FileOptions) -> str:
    return (
        "SAS converts it to CSV with PROC EXPORT. If the fault is in decoding its text, it may "
        f"have another encoding, such as cp1252. {options.remedy('encoding', 'NAME')}"
    )


def _read_json(path: Path, options: FileOptions) -> pd.DataFrame:
    """Reads a list of records, or a record on each line. A nested field is named `outer.inner`.

    `pandas.read_json` would round long identifiers beside a null, and guess at dates and numbers.
    """
    remedy = (
        'JSON is read as a list of records, such as [{"area": 50, "price": 9}], or with one record '
        "on each line. pandas writes that with to_json(orient='records')."
    )
    text = "".join(text_lines(path, text_encoding(path, options), options))
    with decoding(path, remedy):
        records = list(_json_values(text))
        if len(records) == 1:
            records = _records_within(records[0])
        for number, record in enumerate(records, 1):
            expect(isinstance(record, dict), f"its entry {number} is not a record")
        return pd.json_normalize(records)


def _json_values(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(parse_int=lambda digits: as_cell(int(digits)))
    end = 0
    while (start := _JSON_SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        value, end = decoder.raw_decode(text, start)
        yield value


def _records_within(value: list[Any] | dict[str, Any]) -> list[Any]:
    """A file's only value is the list of records, or holds it as {"data": [...]}, or is one."""
    if isinstance(value, list):
        return value
    nested = [field for field in value.values() if isinstance(field, list | dict)]
    lists = [field for field in nested if isinstance(field, list) and field]
    if tables := [field for field in lists if isinstance(field[0], dict)]:
        expect(len(tables) == 1, "it holds several lists of records")
        return tables[0]
    expect(len(nested) < len(value), "it holds no records")
    return [value]


def _read_arff(path: Path, options: FileOptions) -> pd.DataFrame:
    from scipy.io.arff import loadarff

    remedy = (
        "ARFF is read unless it is sparse, or has strings or labels beyond ASCII. Weka converts "
        f"it: java weka.core.converters.CSVSaver -i {path.name} -o {path.stem}.csv"
    )
    lines = text_lines(path, text_encoding(path, options), options)
    with decoding(path, remedy):
        records, _ = loadarff(io.StringIO("".join(lines), newline=None))
        return pd.DataFrame(records.tolist(), columns=records.dtype.names)


_READERS: dict[str, Callable[[Path, FileOptions], pd.DataFrame]] = {
    "Parquet": _read_parquet,
    "Feather": _read_feather,
    "Stata": _read_stata,
    "SAS": _read_sas,
    "SAS transport": _read_sas_transport,
    "JSON": _read_json,
    "ARFF": _read_arff,
}


def read_libsvm(path: Path, wanted: Collection[str]) -> tuple[list[str], Blocks, int]:
    """Returns the names, the cells and the number of rows.

    The names are `label`, and `x7` for the index 7. What a row omits is 0, so a wanted column is
    there even if no row of this file has it.
    """
    from scipy.sparse import csr_array
    from sklearn.datasets import load_svmlight_file

    remedy = "Each row of LIBSVM needs one label, then rising indices: 1 2:0.5."
    with unpacked(path, remedy) as stream:
        values, labels = load_svmlight_file(stream, zero_based=True)
    wanted_indices = [int(name[1:]) for name in wanted if re.fullmatch(r"x\d{1,9}", name)]
    indices = np.union1d(values.indices, wanted_indices).astype(int)
    positions = np.searchsorted(indices, values.indices)
    inputs = csr_array((values.data, positions, values.indptr), (len(labels), len(indices)))

    def blocks(size: int) -> Iterator[pd.DataFrame]:
        for start in range(0, len(labels), size):
            rows = slice(start, start + size)
            dense = pd.DataFrame(np.column_stack([labels[rows], inputs[rows].toarray()]))
            yield from blocks_of_frame(dense, start + 1, size)

    return ["label", *(f"x{index}" for index in indices)], blocks, len(labels)
