"""Which of a file's first rows names the columns, if any does."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise, zip_longest
from pathlib import Path

from bdlrun.data.own.table.cells import Cell, Row, as_text, is_date, key, missing_keys
from bdlrun.data.own.table.numbers import readings
from bdlrun.data.own.table.options import FileOptions
from bdlrun.errors import UsageError

SAMPLED_ROWS = 200
_COLUMNS_JUDGED = 50
_MISSING = missing_keys((), among_numbers=True)
# What a cell has in common with the rest of its column: one of these two, or its very label.
_NUMBER, _DATE = 1, 2
Trait = int | str
# How much a row of whole numbers looks like names.
_DISTINCT, _SORTED, _COUNTING = 1, 2, 3
_YEARS = range(1800, 2101)


@dataclass(frozen=True)
class Header:
    names: list[Cell]
    # Whether the file has no names, so that they are 1, 2, 3.
    is_numbered: bool
    # The row of the names, else the first row of values.
    number: int
    above: list[Row]
    below: list[Row]


def filled_width(cells: Sequence[Cell]) -> int:
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell != ""), 0)


def usual(widths: Iterable[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def trait(cell: Cell) -> Trait:
    if key(cell) in _MISSING:
        return ""
    return _NUMBER if readings(cell) else _DATE if is_date(cell) else key(cell)


def words(names: Collection[str]) -> set[str]:
    """The keys of those that cannot be a column's number, nor just any value."""
    return {key(name) for name in names if not readings(name)}


def ranks(rows: list[Row], keys: set[str]) -> list[tuple[int, bool]]:
    """How many of the names each row has, and whether it is as wide as the table."""
    least, most = usual(filled_width(c) for _, c in rows), usual(len(c) for _, c in rows)
    return [
        (len(keys and keys.intersection(map(key, c))), least <= filled_width(c) <= max(least, most))
        for _, c in rows
    ]


def find_header(
    rows: list[Row], wanted: Collection[str], options: FileOptions, path: Path
) -> Header:
    """The first row of full width, or another with more of the wanted names. Never one of values.

    `rows` are the file's first, without the blank ones.
    """
    matches, fits = zip(*ranks(rows, words(wanted)), strict=True)
    first = fits.index(True)
    traits = [[trait(cell) for cell in cells[:_COLUMNS_JUDGED]] for _, cells in rows]
    columns = [Counter(filter(None, column)) for column in zip_longest(*traits)]

    def votes(index: int) -> list[int]:
        return list(map(_vote, traits[index], columns))

    has_names: bool | None = options.header == "true"
    if options.header == "auto":
        # A label would come again in the rows below.
        is_named = matches[first] > max(matches[first + 1 :], default=0)
        has_names = is_named or _are_names([c for _, c in rows[first:]], votes(first), wanted)
    if has_names is None:
        raise UsageError(
            f"Row {rows[first][0]} of {path} could hold column names or values. "
            f"{options.remedy('header', 'true', 'false')}"
        )
    candidates = [first] * has_names + [
        index
        for index, found in enumerate(matches)
        if found and options.header != "false" and (sum(cast := votes(index)) > 0 or -1 not in cast)
    ]
    if candidates:
        best = max(candidates, key=lambda index: (matches[index], fits[index], -index))
        return Header(rows[best][1], False, rows[best][0], rows[:best], rows[best + 1 :])
    start = next(index for index in range(first + 1) if index == first or -1 in votes(index))
    width = max(len(rows[first][1]), usual(len(cells) for _, cells in rows))
    names: list[Cell] = [str(number) for number in range(1, width + 1)]
    return Header(names, True, rows[start][0], rows[:start], rows[start:])


def _vote(own: Trait, column: Counter[Trait]) -> int:
    """1 if the cell stands out from its column as a name would, -1 if it is like the others."""
    others = column - Counter([own])
    if own == _NUMBER or not own:
        return -bool(own)
    commonest = max(others, key=others.__getitem__, default=own)
    if isinstance(commonest, int) and own != commonest:
        return 1
    # In free text, no cell is like another.
    return -1 if own in others else int(0 < 3 * len(others) <= others.total())


def _are_names(rows: list[list[Cell]], votes: list[int], wanted: Collection[str]) -> bool | None:
    """Of the first row. None if its numbers could be names as well as values."""
    if sum(votes) > 0 or (sum(votes) == 0 and wanted):
        return True
    alike = [vote < 0 for vote in votes]
    numbers, *below = ([as_text(cell) for cell in compress(cells, alike)] for cells in rows)
    is_from_pandas = numbers == [str(number) for number in range(len(numbers))]
    if is_from_pandas and len(numbers) > 2:
        return True
    is_wanted = not set(map(key, wanted)).isdisjoint(map(key, rows[0]))
    if not (wanted and (is_wanted or is_from_pandas or 1 in votes)):
        return False
    order = _order(numbers)
    stands_out = order > (0 if 1 in votes else max(map(_order, below), default=0))
    # Both signs make names and neither makes values.
    return stands_out if stands_out == (order >= _SORTED) else None


def _order(texts: list[str]) -> int:
    if len(texts) < 2 or len(set(filter(str.isdecimal, texts))) < len(texts):
        return 0
    steps = {after - before for before, after in pairwise(map(float, texts))}
    if min(steps) * max(steps) < 0:
        return _DISTINCT
    return _COUNTING if steps == {1} or all(float(text) in _YEARS for text in texts) else _SORTED
