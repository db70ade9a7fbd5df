"""The rows of a text file, whatever its encoding, line ends and separator."""

import codecs
import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from bdlrun.data.own.table.cells import Row, stripped
from bdlrun.data.own.table.header import find_header
from bdlrun.data.reading import decoding, expect
from bdlrun.errors import UsageError

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
REMEDY = "Save it as CSV in UTF-8, or as .xlsx."
# UTF-32's mark begins like UTF-16's, so it comes first.
_MARKED_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "UTF-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "UTF-16"),
)
_ROWS_SAMPLED = 200
_BLOCK_BYTES = 1 << 20
_CONTROL_BYTES = re.compile(rb"[\x01-\x08]")
_CODE_FENCE = re.compile(r"```\w*")


def text_encoding(path: Path) -> str:
    with decoding(path, REMEDY), path.open("rb") as stream:
        head = stream.read(4096)
        for marks, encoding in _MARKED_ENCODINGS:
            if head.startswith(marks):
                return encoding
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 20:
            return "UTF-16-BE" if even > odd else "UTF-16-LE"
        expect(not _CONTROL_BYTES.search(head), "it is neither text nor an .xlsx workbook")
        stream.seek(0)
        try:
            for _ in codecs.iterdecode(iter(partial(stream.read, _BLOCK_BYTES), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            expect(not head.startswith(codecs.BOM_UTF8), "it mixes UTF-8 with another encoding")
            return "Windows-1252"
        return "UTF-8"


def text_lines(path: Path, encoding: str) -> Iterator[str]:
    codec = "utf-8-sig" if encoding == "UTF-8" else encoding
    with decoding(path, REMEDY), path.open(encoding=codec, newline="") as stream:
        yield from stream


def text_rows(path: Path, encoding: str, separator: str) -> Iterator[Row]:
    lines = text_lines(path, encoding)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            if not (len(cells) == 1 and _CODE_FENCE.fullmatch(cells[0])):
                yield start, [stripped(cell) for cell in cells]
            start = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"Row {start} of {path} has a quotation mark that does not enclose a whole cell, or a "
            f'cell that is too long ({error}). Write a mark inside a cell twice: "a ""b"" c".'
        ) from error


def find_separator(path: Path, encoding: str, wanted: Collection[str]) -> str:
    """The one that shows the wanted names, and gives the rows as many cells as the header."""

    def fit(separator: str) -> tuple[float, ...]:
        sample: list[Row] = []
        with suppress(UsageError):  # under the wrong separator, quotes seem misplaced
            sample.extend(islice(text_rows(path, encoding, separator), _ROWS_SAMPLED))
        header = find_header(sample, wanted)
        if header is None:
            return (0,)
        width = len(header.row[1])
        agreeing = sum(len(cells) == width for _, cells in header.below)
        splits = header.matches > 0 or width > 1
        return header.matches, splits, agreeing / max(len(header.below), 1), width

    return max(SEPARATORS, key=fit)
