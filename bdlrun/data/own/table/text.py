"""The lines of a text file."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import charset_normalizer

from bdlrun.data.own.table.options import FileOptions
from bdlrun.data.reading import decoding
from bdlrun.errors import UsageError

REMEDY = "Save it as CSV in UTF-8, or as .xlsx."
_RANKS = {"utf_32": 0, "utf_16": 0, "utf_8": 0, "cp1252": 1, "utf_16_le": 2, "utf_16_be": 2}
# Control characters, or UTF-8's byte-order mark before bytes that are not UTF-8.
_NOT_TEXT = re.compile("[\x01-\x08]|^\xef\xbb\xbf")
_BLOCK_BYTES = 1 << 16
_SAMPLE_BYTES = 1 << 20


def text_encoding(path: Path, options: FileOptions) -> str:
    if options.encoding != "auto":
        return options.encoding
    # The library expects prose, and its own threshold and ranking fail on tables full of signs.
    matches = charset_normalizer.from_bytes(
        _sample(path), cp_isolation=list(_RANKS), threshold=1.0, preemptive_behaviour=False
    )
    found = min(matches, key=lambda match: _RANKS[match.encoding], default=None)
    if found is None or _NOT_TEXT.search(str(found), endpos=4096):
        raise _undecodable(path, "UTF-8, UTF-16 or Windows-1252 throughout", options)
    return found.encoding.replace("_", "-")


def text_lines(path: Path, encoding: str, options: FileOptions) -> Iterator[str]:
    with decoding(path, REMEDY):
        try:
            with path.open(encoding=encoding, newline="") as stream:
                yield stream.readline().removeprefix("\ufeff")
                yield from stream
        except (UnicodeError, LookupError) as error:
            raise _undecodable(path, f"{encoding} ({error})", options) from error


def _sample(path: Path) -> bytes:
    """The start and the parts beyond ASCII, since a file to predict for may exceed the memory."""
    with decoding(path, REMEDY), path.open("rb") as stream:
        sample = stream.read(_BLOCK_BYTES)
        for block in iter(partial(stream.read, _BLOCK_BYTES), b""):
            if len(sample) > _SAMPLE_BYTES and sample[-2:].isascii():  # not inside a character
                break
            sample += b"" if block.isascii() else block
    return sample


def _undecodable(path: Path, tried: str, options: FileOptions) -> UsageError:
    return UsageError(
        f"{path} is not text in {tried}. It may have another encoding, such as cp1250, cp1251 "
        f"or shift_jis. {options.remedy('encoding', 'NAME')}"
    )
