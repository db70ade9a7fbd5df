"""The rows of a text file, whatever its line ends and separator."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import accumulate, islice, takewhile
from pathlib import Path

import numpy as np

from bdlrun.data.own.table.cells import Cell, Row, as_text, stripped
from bdlrun.data.own.table.header import filled_width, ranks, sample, trait, words
from bdlrun.errors import UsageError

# Where several fit equally, the first wins: it is the least likely to stand inside a cell.
SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}
Lines = Callable[[], Iterator[str]]

_HEAD_CHARACTERS = 1 << 19
_CODE_FENCE = re.compile(r"```\w*")
_TWO_NUMBERS = re.compile(r"\d[,;|\s]+[-+]?\.?\d")


def text_rows(path: Path, lines: Lines, separator: str) -> Iterator[Row]:
    """A space stands for any run of spaces and tabs."""
    texts = lines()
    if separator == " ":
        texts = (line.replace("\t", " ").strip() + "\n" for line in texts)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            if not (len(cells) == 1 and _CODE_FENCE.fullmatch(cells[0])):
                # Nearly all rows have no invisible characters, and `str.strip` is much faster.
                yield (
                    start,
                    list(map(str.strip if "".join(cells).isprintable() else stripped, cells)),
                )
            start = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"Row {start} of {path} has a quotation mark that does not enclose a whole cell, or a "
            f'cell that is too long ({error}). Write a mark inside a cell twice: "a ""b"" c".'
        ) from error


def lines_of(lines: Lines, rows: list[Row]) -> list[str]:
    """The line on which each of these rows begins, as it was written."""
    head = list(islice(lines(), rows[-1][0]))
    return [head[number - 1] for number, _ in rows]


def plain_numbers(lines: Lines, separator: str, start: int, has_commas: bool) -> np.ndarray:
    """The rows from `start` on, quickly. A ValueError unless all cells are plain numbers."""
    rest: Iterator[str] = islice(lines(), start - 1, None)
    if has_commas:  # then a point groups thousands, which is not plain
        rest = (line.replace(".", "?").replace(",", ".") for line in rest)
    return np.loadtxt(
        rest, delimiter=separator.strip(" ") or None, comments=None, quotechar='"', ndmin=2
    )


def find_separator(path: Path, lines: Lines, wanted: Collection[str]) -> str:
    """The one that shows the wanted names, gives all rows one width, and parts the numbers."""
    sizes = takewhile(
        lambda size: size < _HEAD_CHARACTERS, accumulate(map(len, lines()), initial=0)
    )
    head = [line for _, line in zip(sizes, lines(), strict=False)]

    def fit(separator: str) -> tuple[float, ...]:
        rows: list[Row] = []
        with suppress(UsageError):  # under the wrong separator, quotes seem misplaced
            rows.extend(sample(text_rows(path, head.__iter__, separator)))
        if not rows:
            return (0,)
        ranked = ranks(rows, words(wanted))
        body = [cells for _, cells in rows[ranked.index(max(ranked)) :]]
        width, least = len(body[0]), filled_width(body[0])
        agreeing = sum(least <= len(cells) and filled_width(cells) <= width for cells in body)
        unparted = sum(any(map(_is_unparted, cells[:20])) for cells in body)
        # Words of a title stand between spaces, and tabs that align columns come in runs.
        is_doubtful = separator == " " or (separator == "\t" and agreeing < len(body))
        matches = 0 if is_doubtful else max(ranked)[0]
        # Spaces part a table's tabs too, and must not win by also parting its title.
        titles = len(rows) - len(body) if separator == "\t" else 0
        score = titles + agreeing - unparted / 2
        # A lone column counts as CSV, where 1.234 is a fraction.
        return matches, matches > 0 or width > 1, score, width == 1 and separator == ","

    return max(SEPARATORS, key=fit)


def _is_unparted(cell: Cell) -> bool:
    text = as_text(cell)[:40]
    return _TWO_NUMBERS.search(text) is not None and isinstance(trait(text), str)
