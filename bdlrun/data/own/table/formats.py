"""Unpacks a file, tells its format, and reads it as lines of text or as a data frame."""

import bz2
import gzip
import io
import lzma
import os
import re
import tarfile
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import pandas as pd

from bdlrun.core.wording import listed
from bdlrun.data.own.table.cells import Blocks, blocks_of_frame
from bdlrun.data.reading import decoding, expect
from bdlrun.errors import UsageError

SAVE_AGAIN = "Save it as CSV in UTF-8, or as .xlsx."

_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_TAR_SIGNATURE = re.compile(rb".{257}ustar(\x00|  \x00)", re.DOTALL)
# A workbook of Excel or OpenDocument is itself a zip archive, with one of these members.
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}
# This admits .csv.gz.tar.gz. An archive can be made to hold itself, so there has to be a limit.
_MOST_LAYERS = 3
# How a file of each format begins. The first that matches wins.
_SIGNATURES = {
    "ods": rb"PK\x03\x04(?s:.{26})mimetype",
    "xlsx": rb"PK\x03\x04",
    "xls": rb"\xd0\xcf\x11\xe0",
    "Parquet": rb"PAR1[\x00-\x08\x15\x19]",
    "Stata": rb"<stata_dta>|[f-s][\x01\x02]\x01",
    "ARFF": rb"(?:\xef\xbb\xbf)?(?:\s*%.*\n)*\s*(?i:@relation)\s",
    "LIBSVM": rb"(?:#.*\n|[-+.\d]+ *\r?\n)*[-+.\d]+ +(?:qid|\d+):[-+.\deE]+(?: +\d+:| *\r?\n)",
}
# A table has too few words to tell further code pages apart.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Files are looked at in blocks of this size, since one to predict for may exceed the memory.
BLOCK_BYTES = 1 << 16
# The encoding is judged by this many blocks, which is a megabyte.
_BLOCKS_JUDGED = 16


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """What the user says about a file, and how they would say more."""

    sheet: str | None = None
    header: str = "auto"
    encoding: str = "auto"
    # How the user gives an option: "dataset.{}={}" or "--{} {}". It is empty if they cannot.
    syntax: str = ""
    sheet_key: str = "sheet"

    def remedy(self, option: str, *values: str) -> str:
        if not self.syntax:
            return "Save it as CSV in UTF-8, with a row of column names and plain numbers."
        return f"Add {' or '.join(self.syntax.format(option, value) for value in values)}."


@contextmanager
def unpacked(path: Path, remedy: str = SAVE_AGAIN) -> Iterator[IO[bytes]]:
    """Opens a file that is plain, compressed or alone in an archive, without writing to disk.

    A library's failure inside the block is reported as damage to the file, with this remedy.
    """
    with decoding(path, remedy), ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        for _ in range(_MOST_LAYERS):
            if (inner := _inner_stream(stream, path, stack)) is None:
                break
            stream = stack.enter_context(inner)
        stream.seek(0)
        yield stream


def _inner_stream(stream: IO[bytes], path: Path, stack: ExitStack) -> IO[bytes] | None:
    start = stream.read(tarfile.BLOCKSIZE)
    stream.seek(0)
    for signature, decompress in _DECOMPRESSORS.items():
        if re.match(signature, start):
            return decompress(stream)
    if _TAR_SIGNATURE.match(start):
        tar = stack.enter_context(tarfile.TarFile(fileobj=stream))
        return tar.extractfile(_only_file((entry.name for entry in tar if entry.isfile()), path))
    if start.startswith(b"PK\x03\x04"):
        archive = stack.enter_context(zipfile.ZipFile(stream))
        names = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
        if _WORKBOOK_MEMBERS.isdisjoint(names):
            return archive.open(_only_file(names, path))
    return None


def _only_file(names: Iterable[str], path: Path) -> str:
    # macOS adds hidden files to the archives that it makes.
    visible = [name for name in names if not PurePosixPath(name).name.startswith(".")]
    expect(visible, "it is an archive without files")
    if len(visible) > 1:
        raise UsageError(
            f"{path} holds several files: {listed(visible, 10)}. Unpack it, and name the table."
        )
    return visible[0]


def file_format(path: Path) -> str:
    """Tells the format by the content, since exports often have the wrong extension."""
    with unpacked(path) as stream:
        start = stream.read(BLOCK_BYTES)
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, start)), "text")


def unpacked_bytes(path: Path) -> int:
    """Returns the size of a file's content, without holding that in memory."""
    form = file_format(path)
    with unpacked(path) as stream:
        if form in ("xlsx", "ods"):
            with zipfile.ZipFile(stream) as archive:
                return sum(member.file_size for member in archive.infolist())
        if form == "Parquet":
            from pyarrow.parquet import read_metadata

            metadata = read_metadata(stream)
            return metadata.num_rows * metadata.num_columns * np.dtype(float).itemsize
        return stream.seek(0, os.SEEK_END)


def text_encoding(path: Path, options: FileOptions) -> str:
    """Returns the user's encoding, or detects it in the first block and those beyond ASCII."""
    import chardet

    if options.encoding != "auto":
        return options.encoding
    with unpacked(path) as stream:
        blocks = iter(partial(stream.read, BLOCK_BYTES), b"")
        first = next(blocks, b"")
        sample = b"".join([first, *islice(filterfalse(bytes.isascii, blocks), _BLOCKS_JUDGED)])
    most_bytes = _BLOCKS_JUDGED * BLOCK_BYTES
    found = chardet.detect(sample, max_bytes=most_bytes, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise UsageError(
            f"{path} is not text, nor in another format that bdlrun reads: Excel, OpenDocument, "
            "Parquet or Stata, plain or packed with zip, gzip, bzip2 or xz. Save it as CSV."
        )
    return found["encoding"]


def text_lines(path: Path, encoding: str, options: FileOptions) -> Iterator[str]:
    with unpacked(path) as stream:
        try:
            with io.TextIOWrapper(stream, encoding, newline="") as text:
                yield text.readline().removeprefix("\ufeff")
                yield from text
        except (UnicodeError, LookupError) as error:
            raise UsageError(
                f"{path} is not text in {encoding} ({error}). It may have another encoding, such "
                f"as cp1250, cp1251 or shift_jis. {options.remedy('encoding', 'NAME')}"
            ) from error


def read_frame(path: Path, form: str, options: FileOptions) -> pd.DataFrame:
    """Reads Parquet, Stata or ARFF, which name their columns and know their types."""
    if form == "Parquet":
        frame = _read_parquet(path)
    else:
        frame = _read_stata(path) if form == "Stata" else _read_arff(path, options)
    if frame.empty:
        raise UsageError(f"{path} has no rows. Give a table with some.")
    # By way of its digits, a float32 becomes the number that was typed: -99.9, not -99.90000153.
    for name in frame.select_dtypes(["float16", "float32", "Float32"]):
        frame[name] = frame[name].to_numpy(np.float32, na_value=np.nan).astype(str).astype(float)
    return frame


def _read_parquet(path: Path) -> pd.DataFrame:
    with unpacked(path) as stream:
        frame = pd.read_parquet(stream)
    # An index with a name was once a column. One without a name only numbers the rows.
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def _read_stata(path: Path) -> pd.DataFrame:
    remedy = f"Stata converts it: export delimited {path.stem}.csv"
    with unpacked(path, remedy) as stream, warnings.catch_warnings(action="ignore"):
        return pd.read_stata(stream)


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


def read_libsvm(path: Path, wanted: Collection[str]) -> tuple[list[str], Blocks]:
    """Returns the names and the cells: the column `label`, and `x7` for the index 7.

    What a row omits is 0, so a wanted column is there even if no row of this file has it.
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

    return ["label", *(f"x{index}" for index in indices)], blocks
