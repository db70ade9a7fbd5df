"""Guided-walk Metropolis on the prior (Gustafson 1998), each coordinate on its own.

A coordinate keeps moving one way until a proposal is rejected, and then turns round. It so
crosses the prior in far fewer steps than a random walk with the same step.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bdlrun.methods.base import Tensor, torch
from bdlrun.support.randomness import derive

if TYPE_CHECKING:
    from bdlrun.bayes.priors import Prior

SPANNED = 0.8
# Coordinates walk independently, so a few simulated ones tell how far all of them go.
_COORDINATES = 4000
# In the prior's deviations. Longer steps are mostly rejected, and span less again.
_LONGEST_STEP = 3.0
_SEARCH_FACTOR, _BISECTIONS = 1.5, 6


def first_directions(size: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.choice(np.array([-1, 1], np.int8), size))


def walk(
    prior: Prior,
    anchor: Tensor,
    direction: Tensor,
    step_std: float,
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """One step: the next anchor and directions. A narrower coordinate takes a shorter one."""
    noise = torch.from_numpy(rng.standard_normal(len(anchor), np.float32)).to(anchor.device)
    uniform = torch.from_numpy(rng.random(len(anchor), np.float32)).to(anchor.device)
    proposed = anchor + direction * noise.abs() * (step_std * prior.relative_std)
    accepted = uniform.log() < prior.log_ratio(proposed, anchor)
    return torch.where(accepted, proposed, anchor), torch.where(accepted, direction, -direction)


def simulate(
    prior: Prior, step_std: float, anchors: int, size: int, rng: np.random.Generator
) -> Tensor:
    """A chain of the walk alone, `[anchors, size]`."""
    prior = prior.of_some(size)
    chain, direction = [prior.sample(rng)], first_directions(size, rng)
    while len(chain) < anchors:
        anchor, direction = walk(prior, chain[-1], direction, step_std, rng)
        chain.append(anchor)
    return torch.stack(chain)


def span(prior: Prior, chain: Tensor) -> float:
    """Each coordinate's variance along the chain over the prior's, averaged over coordinates."""
    relative_std = prior.of_some(chain.shape[1]).relative_std
    return (chain.var(0, correction=0) / relative_std**2).mean().item() / prior.variance


def simulation_bytes(anchors: int) -> int:
    return 2 * 4 * anchors * _COORDINATES


def expected_span(prior: Prior, step_std: float, anchors: int) -> float:
    """From fixed random numbers, so that all seeds of a sweep choose the same step."""
    return span(prior, simulate(prior, step_std, anchors, _COORDINATES, derive(0, "span")))


def spanning_step_std(prior: Prior, anchors: int) -> float:
    """The smallest step, to 1%, whose chain spans the prior. If none does, the nearest to it."""
    spans, step = {}, prior.std * min(1, 5 / anchors)  # too short to cross the prior twice
    while step <= _LONGEST_STEP * prior.std:
        spans[step] = expected_span(prior, step, anchors)
        if spans[step] >= SPANNED:
            break
        step *= _SEARCH_FACTOR
    else:
        return max(spans, key=spans.__getitem__)
    too_short = step / _SEARCH_FACTOR
    for _ in range(_BISECTIONS):
        middle = (too_short + step) / 2
        if expected_span(prior, middle, anchors) >= SPANNED:
            step = middle
        else:
            too_short = middle
    return step
