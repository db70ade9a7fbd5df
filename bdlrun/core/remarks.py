"""Notes and warnings. Programs go by the code, and people read the text."""

from collections.abc import Iterable
from typing import NamedTuple

Filed = dict[str, str]


class Remark(NamedTuple):
    code: str
    text: str


def filed(level: str, source: str, remarks: Iterable[Remark]) -> list[Filed]:
    """As `run.json` holds them.

    The level is `note` or `warning`. The source is `data`, `model`, `reference`, `method` or `run`.
    """
    return [{"level": level, "source": source, **each._asdict()} for each in dict.fromkeys(remarks)]
