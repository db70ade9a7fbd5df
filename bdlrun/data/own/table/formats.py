"""Unpacks a file, tells its format, and reads it as lines of text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from bdlrun.core.wording import listed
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
    "Feather": rb"ARROW1\x00\x00|FEA1\x00",
    "SAS": rb"\x00{12}\xc2\xea\x81\x60",
    "SAS transport": rb"HEADER RECORD\*{7}LIB",
    "JSON": rb'[\xef\xbb\xbf\xff\xfe\x00\s]*(?:(?:```|//).*\n)*[\[{][\x00\s]*[\[\]{}"]',
    "Stata": rb"<stata_dta>|[f-s][\x01\x02]\x01",
    "ARFF": rb"(?:\xef\xbb\xbf)?(?:\s*%.*\n)*\s*(?i:@relation)\s",
    "LIBSVM": rb"(?:#.*\n|[-+.\d]+ *\r?\n)*[-+.\d]+ +(?:qid|\d+):[-+.\deE]+(?: +\d+:| *\r?\n)",
}
# A file is read in one of these encodings without a question.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# A table has too few words to tell these Russian and Chinese code pages apart, so the user must.
_CODE_PAGES = ("cp1251", "koi8-r", "cp866", "gb18030", "big5hkscs")
# Their words have several bytes beyond ASCII. A lone one is an accent, or a sign such as °.
_WORD_IN_A_CODE_PAGE = re.compile(rb"[\x80-\xff][@-~]?[\x80-\xff][@-z\x80-\xff]{0,21}")
# A table's numbers would drown its few words, so the middle of each stretch of ASCII is not judged.
# An even number of bytes is cut, which keeps UTF-16 in step.
_MIDDLE_OF_ASCII = re.compile(rb"(?<=[\t-~])(?:[\t-~]{2})+(?=[\t-~])")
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


def is_larger_than(path: Path, most_bytes: int) -> bool:
    """Judges a file's content, without holding it in memory or unpacking more than the limit."""
    form = file_format(path)
    with unpacked(path) as stream:
        if form in ("xlsx", "ods"):
            with zipfile.ZipFile(stream) as archive:
                return sum(member.file_size for member in archive.infolist()) > most_bytes
        if form == "Parquet":
            from pyarrow.parquet import read_metadata

            metadata = read_metadata(stream)
            return metadata.num_rows * metadata.num_columns * np.dtype(float).itemsize > most_bytes
        stream.seek(most_bytes)
        return bool(stream.read(1))


def count_lines(path: Path) -> int:
    with unpacked(path) as stream:
        return sum(block.count(b"\n") for block in iter(partial(stream.read, BLOCK_BYTES), b""))


def text_encoding(path: Path, options: FileOptions) -> str:
    """Returns the user's encoding, or detects it in the first block and those beyond ASCII."""
    import chardet

    if options.encoding != "auto":
        return options.encoding
    with unpacked(path) as stream:
        blocks = iter(partial(stream.read, BLOCK_BYTES), b"")
        first = next(blocks, b"")
        chosen = [first, *islice(filterfalse(bytes.isascii, blocks), _BLOCKS_JUDGED)]
    parts = [_MIDDLE_OF_ASCII.sub(b"", block) for block in chosen]
    word = _WORD_IN_A_CODE_PAGE.search(sample := b"".join(parts))
    encoding = chardet.detect(
        sample,
        # The block beyond this limit tells chardet that a character may be cut at the limit.
        max_bytes=sum(map(len, parts[:_BLOCKS_JUDGED])) or 1,
        include_encodings=_ENCODINGS + (_CODE_PAGES if word else ()),
    )["encoding"]
    if encoding is None:
        raise UsageError(
            f"{path} is not text, nor in another format that bdlrun reads: Excel, OpenDocument, "
            "Parquet, Feather, Stata or SAS, plain or packed with zip, gzip, bzip2 or xz. Save it "
            "as CSV."
        )
    if word and codecs.lookup(encoding).name.startswith(("big5", *_CODE_PAGES)):
        readings = (
            f"{word[0].decode(name, 'replace')!r} in {name}" for name in (*_CODE_PAGES, "cp1252")
        )
        raise UsageError(
            f"{path} seems to be in a Russian or Chinese encoding. One of its words reads "
            f"{', '.join(readings)}. Which is right? {options.remedy('encoding', 'NAME')}"
        )
    return encoding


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
