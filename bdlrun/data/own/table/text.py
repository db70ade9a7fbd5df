"""The lines of a text file."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path

from bdlrun.data.own.table.options import FileOptions
from bdlrun.data.reading import decoding
from bdlrun.errors import UsageError

REMEDY = "Save it as CSV in UTF-8, or as .xlsx."
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Windows-1252 decodes almost anything: UTF-8's byte-order mark, or a word in another alphabet.
_GARBLED = re.compile(rb"^\xef\xbb\xbf|[\xc0-\xff]{5}")
_BLOCK_BYTES = 1 << 16
_SAMPLE_BYTES = 1 << 20


def text_encoding(path: Path, options: FileOptions) -> str:
    import chardet

    if options.encoding != "auto":
        return options.encoding
    # The start and the parts beyond ASCII, since a file to predict for may exceed the memory.
    with decoding(path, REMEDY), path.open("rb") as stream:
        later = filterfalse(bytes.isascii, iter(partial(stream.read, _BLOCK_BYTES), b""))
        sample = b"".join(
            [stream.read(_BLOCK_BYTES), *islice(later, _SAMPLE_BYTES // _BLOCK_BYTES)]
        )
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)[
        "encoding"
    ]
    if found is None or (found == "Windows-1252" and _GARBLED.search(sample)):
        raise _undecodable(path, "UTF-8, UTF-16 or Windows-1252 throughout", options)
    return found.replace("ascii", "utf-8")


def text_lines(path: Path, encoding: str, options: FileOptions) -> Iterator[str]:
    with decoding(path, REMEDY):
        try:
            with path.open(encoding=encoding, newline="") as stream:
                yield stream.readline().removeprefix("\ufeff")
                yield from stream
        except (UnicodeError, LookupError) as error:
            raise _undecodable(path, f"{encoding} ({error})", options) from error


def _undecodable(path: Path, tried: str, options: FileOptions) -> UsageError:
    return UsageError(
        f"{path} is not text in {tried}. It may have another encoding, such as cp1250, cp1251 "
        f"or shift_jis. {options.remedy('encoding', 'NAME')}"
    )
