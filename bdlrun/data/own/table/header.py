"""Which of a file's first rows names the columns, if any does."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, compress, islice, pairwise, repeat, zip_longest

from bdlrun.data.own.table.cells import Cell, Row, as_text, counts_up, is_date, key, missing_keys
from bdlrun.data.own.table.numbers import readings

_SAMPLED_ROWS = 200
_COLUMNS_JUDGED = 50
_MISSING = missing_keys((), among_numbers=True)
# What a cell has in common with the rest of its column: one of these two, or its very label.
_NUMBER, _DATE = 1, 2
Trait = int | str
# How much a row of whole numbers looks like names.
_DISTINCT, _SORTED, _COUNTING, _YEARS = 1, 2, 3, 4


@dataclass(frozen=True)
class Header:
    names: list[Cell]
    # Whether the names are the file's own and not 1, 2, 3. None if they could also be values.
    is_named: bool | None
    # The row of the names, else the first row of values.
    number: int
    above: list[Row]
    below: list[Row]

    @property
    def start(self) -> int:
        """The number of the first row that can hold values."""
        return self.number + bool(self.is_named)


def filled_width(cells: Sequence[Cell]) -> int:
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell != ""), 0)


def sample(rows: Iterable[Row]) -> Iterator[Row]:
    return islice((row for row in rows if filled_width(row[1])), _SAMPLED_ROWS)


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


def find_header(rows: list[Row], wanted: Collection[str], chosen: str) -> Header:
    """The first row of full width, or another with more of the wanted names. Never one of values.

    `rows` are a `sample`, and `chosen` is the user's setting.
    """
    matches, fits = zip(*ranks(rows, set(map(key, wanted))), strict=True)
    worded = [count for count, _ in ranks(rows, words(wanted))]
    first, cells = fits.index(True), [cells for _, cells in rows]
    traits = [[trait(cell) for cell in row[:_COLUMNS_JUDGED]] for row in cells]
    columns = [Counter(filter(None, column)) for column in zip_longest(*traits[first + 1 :])]

    @cache
    def votes(index: int) -> list[int]:
        below = chain(columns, repeat(Counter[Trait]()))
        pairs = zip(traits[index], below, strict=False)
        return [
            _vote(own, column - Counter([own] if index > first else [])) for own, column in pairs
        ]

    def holds_wanted_names(index: int) -> bool:
        if worded[index] and (sum(votes(index)) > 0 or -1 not in votes(index)):
            return True
        # Numbers are names only if no values stand above them, and they are not columns' numbers.
        is_on_top = index > first and all(votes(i).count(-1) < 2 for i in range(first, index))
        return (
            is_on_top
            and fits[index]
            and not _has_positions(cells[index])
            and (matches[index] > 1 or bool(_are_names(cells[index:], votes(index), wanted)))
        )

    is_named: bool | None = chosen == "true"
    if chosen == "auto":
        # A label would come again in the rows below.
        is_named = worded[first] > max(worded[first + 1 :], default=0) or _are_names(
            cells[first:], votes(first), wanted
        )
    named = [i for i, n in enumerate(matches) if n and chosen != "false" and holds_wanted_names(i)]
    if named or is_named is not False:
        candidates = named if is_named is False else [*named, first]
        best = max(candidates, key=lambda index: (matches[index], fits[index], -index))
        return Header(
            cells[best], best in named or is_named, rows[best][0], rows[:best], rows[best + 1 :]
        )
    start = next(index for index in range(first + 1) if index == first or sum(votes(index)) < 0)
    width = max(len(cells[first]), usual(map(len, cells)))
    return Header(
        [*map(str, range(1, width + 1))], False, rows[start][0], rows[:start], rows[start:]
    )


def _vote(own: Trait, others: Counter[Trait]) -> int:
    """1 if the cell stands out from its column as a name would, -1 if it is like the others."""
    if not own:
        return 0
    commonest = max(others, key=others.__getitem__, default=own)
    if isinstance(commonest, int):
        return -1 if own == _NUMBER else 1 if own != commonest else -(own in others)
    # In free text, no cell is like another.
    return -1 if own in others else int(0 < 3 * len(others) <= others.total())


def _has_positions(cells: list[Cell]) -> bool:
    """Counted from 1, as a user may mean the target. pandas counts from 0."""
    keys = set(map(key, cells))
    return "0" not in keys and not keys.isdisjoint(map(str, range(1, len(cells) + 1)))


def _are_names(rows: list[list[Cell]], votes: list[int], wanted: Collection[str]) -> bool | None:
    """Of the first row. None if its numbers could be names as well as values."""
    if sum(votes) > 0 or (sum(votes) == 0 and wanted):
        return True
    alike = [vote < 0 or key(cell).isdecimal() for vote, cell in zip(votes, rows[0], strict=False)]
    numbers, *below = ([as_text(cell) for cell in compress(cells, alike)] for cells in rows)
    is_from_pandas = numbers == [str(number) for number in range(len(numbers))]
    has_corner = rows[0][0] == "" and counts_up([cells[0] for cells in rows[1:]])
    if (is_from_pandas and len(numbers) > 2) or (has_corner and "".join(numbers).isdecimal()):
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
    are_years = all(1800 <= float(text) <= 2100 for text in texts)
    return _YEARS if are_years else _COUNTING if steps == {1} else _SORTED
