"""Choosing the step of SAE's walk, so that a chain's anchors span the prior.

A `Walk` is a function (prior, step_std, count, rng) that returns anchors, `[count, size]`.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from bdlrun.core.randomness import derive
from bdlrun.priors.density import PriorDensity

Walk = Callable[[PriorDensity, float, int, np.random.Generator], Tensor]

# A chain spans the prior if its anchors have this fraction of the prior's variance.
SPANNED = 0.8
# Coordinates walk independently, so a few simulated ones tell how far all of them go.
_COORDINATES = 4000
# This is in the prior's standard deviations. Longer steps are mostly rejected, and span less.
_LONGEST_STEP = 3.0
# The search lengthens the step by this factor until it spans the prior,
_SEARCH_FACTOR = 1.5
# and then halves the last interval this often, which leaves under 1%.
_BISECTIONS = 6


def span(prior: PriorDensity, chain: Tensor) -> float:
    """Each coordinate's variance along the chain over the prior's, averaged over coordinates."""
    relative_std = prior.marginal(chain.shape[1]).relative_std
    return (chain.var(0, correction=0) / relative_std**2).mean().item() / prior.variance


def simulation_bytes(anchors: int) -> int:
    return 2 * 4 * anchors * _COORDINATES


def expected_span(walk: Walk, prior: PriorDensity, step_std: float, anchors: int) -> float:
    """Simulates a chain with fixed random numbers, so that all seeds choose the same step."""
    return span(prior, walk(prior.marginal(_COORDINATES), step_std, anchors, derive(0, "span")))


def spanning_step_std(walk: Walk, prior: PriorDensity, anchors: int) -> float:
    """The smallest step, to 1%, whose chain spans the prior. If none does, the nearest to it."""
    spans, step = {}, prior.std * min(1, 5 / anchors)  # too short to cross the prior twice
    while step <= _LONGEST_STEP * prior.std:
        spans[step] = expected_span(walk, prior, step, anchors)
        if spans[step] >= SPANNED:
            break
        step *= _SEARCH_FACTOR
    else:
        return max(spans, key=spans.__getitem__)
    too_short = step / _SEARCH_FACTOR
    for _ in range(_BISECTIONS):
        middle = (too_short + step) / 2
        if expected_span(walk, prior, middle, anchors) >= SPANNED:
            step = middle
        else:
            too_short = middle
    return step
