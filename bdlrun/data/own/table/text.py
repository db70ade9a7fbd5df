"""The lines of a text file."""

import io
from collections.abc import Iterator
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path

from bdlrun.data.own.table.compression import unpacked
from bdlrun.data.own.table.options import FileOptions
from bdlrun.errors import UsageError

# Among further code pages, a table has too few words to tell which is meant.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_BLOCK_BYTES, _BLOCKS_JUDGED = 1 << 16, 16


def text_encoding(path: Path, options: FileOptions) -> str:
    import chardet

    if options.encoding != "auto":
        return options.encoding
    # The start and the blocks beyond ASCII, since a file to predict for may exceed the memory.
    with unpacked(path) as stream:
        blocks = iter(partial(stream.read, _BLOCK_BYTES), b"")
        later = islice(filterfalse(bytes.isascii, blocks), _BLOCKS_JUDGED)
        sample = b"".join([next(blocks, b""), *later])
    found = chardet.detect(
        sample, max_bytes=_BLOCKS_JUDGED * _BLOCK_BYTES, include_encodings=_ENCODINGS
    )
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
