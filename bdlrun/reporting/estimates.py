"""A mean over seeds or folds with its error, and which of several cannot be told from the best."""

import math
import statistics
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")
# Two-sided, since the best is picked after looking.
LEVEL = 0.05


class Estimate(NamedTuple):
    mean: float
    # None for one value.
    standard_error: float | None

    @classmethod
    def of(cls, values: Collection[float]) -> "Estimate":
        error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
        return cls(statistics.fmean(values), error)


class Losses(NamedTuple):
    """A method's scores, of which lower is better."""

    # By seed, or by fold.
    by_unit: Mapping[Hashable, float]
    # A standard error that they all have in common, so that their scatter cannot show it.
    shared_error: float = 0.0
    # The spacing of the values that a score can take, as 1 / rows for an accuracy.
    step: float = 0.0


def leaders(losses: Mapping[Key, Losses]) -> list[Key]:
    """The lowest mean, and then all that it does not significantly lead.

    Hochberg's (1988) step-up procedure corrects for the number of rivals. So there is one leader
    only if it beats every rival at `LEVEL`. There is none if no lead has an error.
    """
    ranked = sorted(losses, key=lambda key: statistics.fmean(losses[key].by_unit.values()))
    leads = {key: lead for key in ranked[1:] if (lead := _lead(losses[ranked[0]], losses[key]))}
    if not leads:
        return []
    for divisor in range(1, len(ranked)):
        beaten = {key for key, lead in leads.items() if lead.is_significant(LEVEL / divisor)}
        if len(ranked) - len(beaten) <= divisor:
            return [key for key in ranked if key not in beaten]
    return ranked


class _Lead(NamedTuple):
    size: float
    standard_error: float
    degrees_of_freedom: int
    shared_error: float

    def is_significant(self, level: float) -> bool:
        """Each error has its own quantile. Satterthwaite's joint one is too lax for few seeds."""
        from scipy.special import ndtri, stdtrit

        t, z = stdtrit(self.degrees_of_freedom, 1 - level / 2), ndtri(1 - level / 2)
        return self.size > math.hypot(t * self.standard_error, z * self.shared_error)


def _lead(best: Losses, rival: Losses) -> _Lead | None:
    """Student's paired t over the units that both have, or else the t of two separate samples."""
    ours, theirs = best.by_unit, rival.by_unit
    if (count := min(len(ours), len(theirs))) < 2:
        return None
    gaps = [theirs[unit] - ours[unit] for unit in ours if unit in theirs]
    if len(gaps) > 1:
        count, size = len(gaps), statistics.fmean(gaps)
        variance = statistics.variance(gaps) / count
    else:
        size = statistics.fmean(theirs.values()) - statistics.fmean(ours.values())
        variance = sum(statistics.variance(each.values()) / len(each) for each in (ours, theirs))
    # A few counts are often equal by chance, which must not pass for no error at all.
    rounding = (best.step**2 + rival.step**2) / 12 / count
    shared_error = math.hypot(best.shared_error, rival.shared_error)
    return _Lead(size, math.sqrt(variance + rounding), count - 1, shared_error)
