"""A mean over seeds with its error, and which of several means cannot be told from the best."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")
# A lead counts if it is over so many standard errors of the difference.
_STANDARD_ERRORS = 2


class Estimate(NamedTuple):
    mean: float
    # None for one value.
    standard_error: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
        return cls(statistics.fmean(values), error)


def leaders(losses: Mapping[Key, float], errors: Mapping[Key, float]) -> list[Key]:
    """The lowest, and then all that it does not clearly lead."""
    ranked = sorted(losses, key=losses.__getitem__)
    return [
        key
        for key in ranked
        if losses[key] - losses[ranked[0]]
        <= _STANDARD_ERRORS * math.hypot(errors[key], errors[ranked[0]])
    ]
