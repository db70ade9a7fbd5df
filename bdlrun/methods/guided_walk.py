"""Guided-walk Metropolis on the prior (Gustafson 1998), each coordinate on its own.

A coordinate keeps moving one way until a proposal is rejected, and then turns round. It so
crosses the prior in far fewer steps than a random walk with the same step.
"""

import numpy as np
import torch
from torch import Tensor

from bdlrun.bayes.prior import GaussianPrior

# A walk spans about 0.8 of the prior once its steps' deviations add up to this many of the prior's.
_DISTANCE_THAT_SPANS = 12.0


def first_directions(size: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.choice(np.array([-1, 1], np.int8), size))


def walk(
    prior: GaussianPrior,
    anchor: Tensor,
    direction: Tensor,
    step_std: float,
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """One step: the next anchor and directions."""
    noise = torch.from_numpy(rng.standard_normal(len(anchor), np.float32)).to(anchor.device)
    uniform = torch.from_numpy(rng.random(len(anchor), np.float32)).to(anchor.device)
    proposed = anchor + direction * noise.abs() * step_std
    accepted = uniform.log() < prior.log_ratio(proposed, anchor)
    return torch.where(accepted, proposed, anchor), torch.where(accepted, direction, -direction)


def spanning_step_std(prior: GaussianPrior, anchors: int) -> float:
    """About the smallest step with which a chain of this many anchors spans the prior."""
    return prior.std * min(1.5, _DISTANCE_THAT_SPANS / anchors)


def simulate(
    prior: GaussianPrior, step_std: float, anchors: int, size: int, rng: np.random.Generator
) -> Tensor:
    """A chain of the walk alone, `[anchors, size]`."""
    chain, direction = [prior.sample(size, rng)], first_directions(size, rng)
    while len(chain) < anchors:
        anchor, direction = walk(prior, chain[-1], direction, step_std, rng)
        chain.append(anchor)
    return torch.stack(chain)


def span(prior: GaussianPrior, chain: Tensor) -> float:
    """Each coordinate's variance along the chain over the prior's, averaged over coordinates."""
    return chain.var(0, correction=0).mean().item() / prior.variance
