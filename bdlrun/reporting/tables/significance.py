"""Which of several methods cannot be told from the best one."""

import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

Key = TypeVar("Key")
# The significance level. The test is two-sided, since the best is picked after looking.
LEVEL = 0.05


class Losses(NamedTuple):
    """A method's scores, of which lower is better."""

    # There is a loss for each seed, or for each fold.
    by_unit: Mapping[Any, float]
    # A standard error that all the losses have in common, so that their scatter cannot show it.
    shared_error: float = 0.0
    # The spacing of the values that a score can take, such as 1 / rows for an accuracy.
    step: float = 0.0


def leaders(losses: Mapping[Key, Losses]) -> list[Key]:
    """Lists the method with the lowest mean, and then all that it does not significantly lead.

    Hochberg's (1988) step-up procedure corrects for the number of rivals. So there is one leader
    only if it beats every rival at `LEVEL`. The list is empty if no lead has an error.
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
    """Pairs the units that both methods have. With fewer than two, the samples are separate."""
    ours, theirs = best.by_unit, rival.by_unit
    if (count := min(len(ours), len(theirs))) < 2:
        return None
    gaps = [theirs[unit] - ours[unit] for unit in ours if unit in theirs]
    if len(gaps) > 1:
        count, size = len(gaps), statistics.fmean(gaps)
        variance = statistics.variance(gaps) / count
    else:
        size = statistics.fmean(theirs.values()) - statistics.fmean(ours.values())
        variance = sum(statistics.variance(side.values()) / len(side) for side in (ours, theirs))
    # A few counts are often equal by chance, which must not pass for no error at all. Rounding to
    # a grid adds the variance of a uniform distribution over one step.
    rounding = (best.step**2 + rival.step**2) / 12 / count
    shared_error = math.hypot(best.shared_error, rival.shared_error)
    return _Lead(size, math.sqrt(variance + rounding), count - 1, shared_error)
