"""A user's name as literal text that fits its place in a figure."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from itertools import accumulate

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from bdlrun.core.escaping import for_figure

# An SVG file cannot hold these characters.
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
# Letters are measured at a large size, so that hinting hardly changes their width.
_FONT_SIZE = 100


def fitted(name: str, ems: float) -> str:
    """Escapes a name, and cuts it to `ems`. It loses its middle: names often differ at the end."""
    name = _NOT_IN_XML.sub("\ufffd", " ".join(name.split()))
    if _letters_within(name, ems) < len(name):
        room = ems - _width("…")
        head, tail = _letters_within(name, 0.6 * room), _letters_within(reversed(name), 0.4 * room)
        name = f"{name[:head]}…{name[len(name) - tail :]}"
    return for_figure(name)


def _letters_within(letters: Iterable[str], ems: float) -> int:
    return sum(width <= ems for width in accumulate(map(_width, letters)))


@cache
def _width(letter: str) -> float:
    """Measures a letter in ems. It is set between two bars, so that its side bearings count."""
    if unicodedata.east_asian_width(letter) in "WF":
        return 1.0
    font = FontProperties(family="DejaVu Sans", size=_FONT_SIZE)
    with_letter, without = (
        text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
        for text in (f"|{letter}|", "||")
    )
    return (with_letter - without) / _FONT_SIZE
