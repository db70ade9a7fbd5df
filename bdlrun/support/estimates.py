"""A mean over seeds, with its error."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Estimate(NamedTuple):
    mean: float
    # None for one value.
    standard_error: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
        return cls(statistics.fmean(values), error)
