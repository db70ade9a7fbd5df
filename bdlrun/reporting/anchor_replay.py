"""An SAE chain's anchors, made again from the seed: a run does not store them."""

import numpy as np

from bdlrun.bayes.prior import GaussianPrior
from bdlrun.methods import guided_walk
from bdlrun.randomness import derive


def replayed_anchors(
    prior: GaussianPrior, step_std: float, members: int, size: int, seed: int, kept: np.ndarray
) -> np.ndarray:
    """The `kept` coordinates of the first chain, `[members, kept]`. All `size` have to walk."""
    anchor = prior.sample(size, derive(seed, "anchor", 0))
    direction = guided_walk.first_directions(size, derive(seed, "direction", 0))
    chain = [anchor.numpy()[kept]]
    for link in range(1, members):
        rng = derive(seed, "walk", 0, link)
        anchor, direction = guided_walk.walk(prior, anchor, direction, step_std, rng)
        chain.append(anchor.numpy()[kept])
    return np.stack(chain)
