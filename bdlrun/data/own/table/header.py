"""Which of a file's first rows names the columns."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from bdlrun.data.own.table.cells import Cell, Row, key

_ROWS_SEARCHED = 100


@dataclass(frozen=True)
class Header:
    row: Row
    # How many of the wanted names it has.
    matches: int
    above: list[Row]
    below: list[Row]


def filled_width(cells: Sequence[Cell]) -> int:
    return next((len(cells) - i for i, cell in enumerate(reversed(cells)) if cell != ""), 0)


def usual(widths: Iterable[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def find_header(rows: Iterable[Row], wanted: Collection[str]) -> Header | None:
    """The first row with most of the wanted names. A title may hold one too, but is narrower."""
    top = list(islice((row for row in rows if filled_width(row[1])), _ROWS_SEARCHED))
    if not top:
        return None
    keys = {key(name) for name in wanted}
    width = usual(filled_width(cells) for _, cells in top)
    ranks = [
        (len(keys & {key(cell) for cell in cells}), filled_width(cells) >= width)
        for _, cells in top
    ]
    best = ranks.index(max(ranks))
    return Header(top[best], ranks[best][0], top[:best], top[best + 1 :])
