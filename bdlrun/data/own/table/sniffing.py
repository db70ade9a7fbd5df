"""Finds a table's separator, its title and its header in the first rows of its file."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import cache
from itertools import compress, islice, pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple

from bdlrun.data.own.table.cells import Cell, Row, counts_up, filled_width, missing_keys, stripped
from bdlrun.data.own.table.dates import looks_like_date_or_time
from bdlrun.data.own.table.numbers import readings
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import as_text, label_key

# Where several fit equally well, the first wins: it is the least likely to stand inside a cell.
SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}

# The layout is judged by this many rows. Most of them must be the table's, and not its title's.
_TOP_ROWS = 200
# These limits keep the sniffing quick in a very wide table.
_HEAD_CHARACTERS = 1 << 19
_COLUMNS_JUDGED = 50
_MISSING = missing_keys("", (), among_numbers=True)
# A table that was copied from Markdown stands between such lines.
_CODE_FENCE = re.compile(r"```\w*")
_TWO_NUMBERS = re.compile(r"\d[,;|\s]+[-+]?\.?\d")
_NUMBER_WITH_A_COMMA = re.compile(r"\W{0,2}\d+(?:(?:\.\d{3})*,\d+|,\d{3}\.\d+)\W{0,2}")


class _Content(Enum):
    NUMBER = "number"
    DATE = "date"


# What a cell can have in common with the rest of its column: its content, or its very label.
_Trait = _Content | str


class _Orderliness(IntEnum):
    """How much a row of whole numbers looks like column names."""

    NONE = 0
    DISTINCT = 1
    SORTED = 2
    COUNTING = 3
    YEARS = 4


class _Fit(NamedTuple):
    """How well a row would do as the header. A greater one does better."""

    wanted_names: int
    has_full_width: bool


@dataclass(frozen=True)
class Header:
    names: list[Cell]
    # Whether the names are the file's own and not 1, 2, 3. It is None if they could be values.
    is_named: bool | None
    # The number of the row with the names or, without one, of the first row of values.
    number: int
    above: list[Row]
    below: list[Row]

    @property
    def start(self) -> int:
        """The number of the first row that can hold values."""
        return self.number + bool(self.is_named)


def text_rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Splits lines into cells. A space as the separator stands for any run of spaces and tabs.

    `pandas.read_csv` would not do: it pads a row that lacks a cell, which hides a shift of the
    later cells, and it does not say on which line a row begins.
    """
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            if len(cells) != 1 or not _CODE_FENCE.fullmatch(cells[0]):
                # Nearly all rows have no invisible characters, and `str.strip` is much faster.
                strip = str.strip if "".join(cells).isprintable() else stripped
                yield number, list(map(strip, cells))
            number = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"Row {number} of {path} has a quotation mark that does not enclose a whole cell, or a "
            f'cell that is too long ({error}). Write a mark inside a cell twice: "a ""b"" c".'
        ) from error


def top_rows(rows: Iterable[Row]) -> list[Row]:
    """Returns the first rows that are not blank."""
    return list(islice((row for row in rows if filled_width(row[1])), _TOP_ROWS))


def usual_width(widths: Iterable[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def find_separator(path: Path, lines: Iterable[str], wanted: Collection[str]) -> str:
    """Returns the one that shows the wanted names, gives rows one width, and parts the numbers."""
    head, characters = [], 0
    for line in lines:
        head.append(line)
        if (characters := characters + len(line)) >= _HEAD_CHARACTERS:
            break

    def merit(separator: str) -> tuple[float, ...]:
        readable: list[Row] = []
        with suppress(UsageError):  # Under the wrong separator, quotation marks seem misplaced.
            filled = (row for row in text_rows(path, head, separator) if filled_width(row[1]))
            readable.extend(islice(filled, _TOP_ROWS))
        return _merit(readable, separator, wanted) if readable else (0,)

    return max(SEPARATORS, key=merit)


def _merit(rows: list[Row], separator: str, wanted: Collection[str]) -> tuple[float, ...]:
    fits = _fits(rows, [len(names) for names in _names_in(rows, _words(wanted))])
    body = [cells for _, cells in rows[fits.index(max(fits)) :]]
    width, least_width = len(body[0]), filled_width(body[0])
    agreeing = sum(least_width <= len(cells) and filled_width(cells) <= width for cells in body)
    unparted = sum(any(map(_holds_two_numbers, cells[:20])) for cells in body)
    # The words of a title stand between spaces, and tabs that align columns come in runs.
    is_doubtful = separator == " " or (separator == "\t" and agreeing < len(body))
    names = 0 if is_doubtful else max(fits).wanted_names
    # Spaces part a table's tabs too, and must not win by also parting its title.
    title_rows = len(rows) - len(body) if separator == "\t" else 0
    # A lone column counts as CSV, where 1.234 has a decimal point.
    is_lone_column = width == 1 and separator == ","
    return names, names > 0 or width > 1, title_rows + agreeing - unparted / 2, is_lone_column


def _holds_two_numbers(cell: Cell) -> bool:
    start = as_text(cell)[:40]
    return _TWO_NUMBERS.search(start) is not None and isinstance(trait_of(start), str)


def align_header(
    rows: list[Row], lines: Iterable[str], separator: str, wanted: Collection[str]
) -> None:
    """Mends, in place, a header that is one cell too long or too short for the rows below it.

    NumPy writes a hash before the names, and R writes no name for its column of row names.
    """
    head = list(islice(lines, rows[-1][0]))
    # R puts row names in quotation marks, unless it is told not to.
    are_quoted = all(head[number - 1].startswith('"') for number, _ in rows[-2:])
    if separator == "," and wanted and not are_quoted and _may_have_stray_commas(rows, head):
        return
    width = usual_width(filled_width(cells) for _, cells in rows[1:])
    for index, ((_, cells), (_, next_cells)) in enumerate(pairwise(rows)):
        is_title = not any(map(readings, next_cells)) and any(map(readings, rows[-1][1]))
        if not is_title and cells[0] == "#" and filled_width(cells) == width + 1:
            del cells[0]
        elif not is_title and 1 < filled_width(cells) == width - 1:
            first_cells = [below[0] for _, below in rows[index + 1 :]]
            if _stands_over_row_names(cells, first_cells, are_quoted):
                cells.insert(0, "")
        if filled_width(cells) == width:
            return


def _may_have_stray_commas(rows: list[Row], lines: list[str]) -> bool:
    """Whether each row could owe a cell to a comma inside a phrase or a number."""
    width = usual_width(len(cells) for _, cells in rows)
    full_rows = {number: cells for number, cells in rows if len(cells) == width}
    return all(", " in lines[number - 1] for number in full_rows) or any(
        all(map(_NUMBER_WITH_A_COMMA.fullmatch, map("{},{}".format, left, right)))
        for left, right in pairwise(zip(*full_rows.values(), strict=True))
    )


def _stands_over_row_names(cells: list[Cell], first_cells: list[Cell], are_quoted: bool) -> bool:
    has_fractions = any("." in as_text(cell) and readings(cell) for cell in first_cells)
    if len(set(first_cells)) < len(first_cells) or (has_fractions and not are_quoted):
        return False
    # A row with numbers is likelier to be values that lack a cell, unless row numbers follow.
    numbers = [as_text(cell) for cell in cells if readings(cell)]
    return not numbers or (counts_up(first_cells) and "".join(numbers).isdecimal())


def find_header(rows: list[Row], wanted: Collection[str], setting: str) -> Header:
    """Finds the header among the `top_rows`. `setting` is the user's: auto, true or false.

    It is the first row of full width, or another that has more of the wanted names. A row that
    looks like the rows below it is never one.
    """
    found, words = _names_in(rows, set(map(label_key, wanted))), _words(wanted)
    fits = _fits(rows, [len(names) for names in found])
    wanted_words = [len(names & words) for names in found]
    first = [fit.has_full_width for fit in fits].index(True)
    cells = [row for _, row in rows]
    traits = [[trait_of(cell) for cell in row[:_COLUMNS_JUDGED]] for row in cells]
    columns = [Counter(filter(None, column)) for column in zip_longest(*traits[first + 1 :])]
    columns += [Counter()] * _COLUMNS_JUDGED

    @cache
    def votes(index: int) -> list[int]:
        # A row that is among the counted ones must not vote for its own likeness.
        return [
            _vote(trait, column - Counter([trait] if index > first else []))
            for trait, column in zip(traits[index], columns, strict=False)
        ]

    def holds_wanted_names(index: int) -> bool:
        if setting == "false" or not fits[index].wanted_names:
            return False
        if wanted_words[index] and (sum(votes(index)) > 0 or -1 not in votes(index)):
            return True
        # Numbers are names only if no values stand above them, and if they are not positions.
        is_on_top = index > first and all(votes(i).count(-1) < 2 for i in range(first, index))
        if not is_on_top or not fits[index].has_full_width or _has_positions(cells[index]):
            return False
        return fits[index].wanted_names > 1 or bool(_are_names(cells[index:], votes(index), wanted))

    is_first_named: bool | None = setting == "true"
    if setting == "auto":
        # A wanted word that is a label and not a name would come again in the rows below.
        has_unique_word = wanted_words[first] > max(wanted_words[first + 1 :], default=0)
        is_first_named = has_unique_word or _are_names(cells[first:], votes(first), wanted)
    with_names = list(filter(holds_wanted_names, range(len(rows))))
    if candidates := with_names + ([] if is_first_named is False else [first]):
        best = max(candidates, key=lambda index: (fits[index], -index))
        is_named = best in with_names or is_first_named
        return Header(cells[best], is_named, rows[best][0], rows[:best], rows[best + 1 :])
    # Rows of values whose last cells are empty may stand above the first row of full width.
    start = next((index for index in range(first) if sum(votes(index)) < 0), first)
    width = max(len(cells[first]), usual_width(map(len, cells)))
    numbers: list[Cell] = [str(number) for number in range(1, width + 1)]
    return Header(numbers, False, rows[start][0], rows[:start], rows[start:])


def _words(names: Collection[str]) -> set[str]:
    """Returns the keys of the names that are not numbers, which could be positions or values."""
    return {label_key(name) for name in names if not readings(name)}


def _names_in(rows: list[Row], keys: set[str]) -> list[set[str]]:
    """Returns which of the keys each row has."""
    return [keys and keys.intersection(map(label_key, cells)) for _, cells in rows]


def _fits(rows: list[Row], name_counts: list[int]) -> list[_Fit]:
    least = usual_width(filled_width(cells) for _, cells in rows)
    most = max(least, usual_width(len(cells) for _, cells in rows))
    are_full = (least <= filled_width(cells) <= most for _, cells in rows)
    return list(map(_Fit, name_counts, are_full))


def trait_of(cell: Cell) -> _Trait:
    """Returns "" for a missing value."""
    if label_key(cell) in _MISSING:
        return ""
    if readings(cell):
        return _Content.NUMBER
    return _Content.DATE if looks_like_date_or_time(cell) else label_key(cell)


def _vote(trait: _Trait, others: Counter[_Trait]) -> int:
    """Returns 1 if a cell stands out from its column as a name would, and -1 if it blends in."""
    if not trait:
        return 0
    commonest = max(others, key=others.__getitem__, default=trait)
    if isinstance(commonest, _Content):
        if trait is _Content.NUMBER:
            return -1
        return 1 if trait != commonest else -int(trait in others)
    if trait in others:
        return -1
    # A new label stands out only where labels recur. In free text, no cell is like another.
    return int(0 < 3 * len(others) <= others.total())


def _has_positions(cells: list[Cell]) -> bool:
    """Whether a row has a column's position, counted from 1 as by a user and not as by pandas."""
    keys = set(map(label_key, cells))
    return "0" not in keys and not keys.isdisjoint(map(str, range(1, len(cells) + 1)))


def _are_names(rows: list[list[Cell]], votes: list[int], wanted: Collection[str]) -> bool | None:
    """Whether the first row holds names. None means that its numbers could be either."""
    if sum(votes) > 0 or (sum(votes) == 0 and wanted):
        return True
    first = rows[0]
    blends_in = [
        vote < 0 or label_key(c).isdecimal() for vote, c in zip(votes, first, strict=False)
    ]
    numbers, *below = ([as_text(cell) for cell in compress(row, blends_in)] for row in rows)
    # pandas numbers unnamed columns from 0, and leaves the cell above its index empty.
    counts_from_zero = numbers == [str(number) for number in range(len(numbers))]
    has_index = first[0] == "" and counts_up([row[0] for row in rows[1:]])
    if (counts_from_zero and len(numbers) > 2) or (has_index and "".join(numbers).isdecimal()):
        return True
    has_wanted = not set(map(label_key, wanted)).isdisjoint(map(label_key, first))
    if not (wanted and (has_wanted or counts_from_zero or 1 in votes)):
        return False
    orderliness = _orderliness(numbers)
    stands_out = orderliness > (0 if 1 in votes else max(map(_orderliness, below), default=0))
    is_sorted = orderliness >= _Orderliness.SORTED
    # Both signs mean names, neither means values, and one alone leaves it open.
    return stands_out if stands_out == is_sorted else None


def _orderliness(texts: list[str]) -> _Orderliness:
    if len(texts) < 2 or len(set(filter(str.isdecimal, texts))) < len(texts):
        return _Orderliness.NONE
    steps = {after - before for before, after in pairwise(map(float, texts))}
    if min(steps) * max(steps) < 0:
        return _Orderliness.DISTINCT
    if all(1800 <= float(text) <= 2100 for text in texts):
        return _Orderliness.YEARS
    return _Orderliness.COUNTING if steps == {1} else _Orderliness.SORTED
