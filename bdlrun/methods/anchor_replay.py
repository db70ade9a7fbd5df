"""An SAE chain's anchors, made again from the seed: a run does not store them."""

import numpy as np

from bdlrun.bayes.priors import Prior
from bdlrun.methods import guided_walk
from bdlrun.support.randomness import derive


def replayed_anchors(
    prior: Prior, step_std: float, members: int, seed: int, kept: np.ndarray
) -> np.ndarray:
    """The `kept` coordinates of the first chain, `[members, kept]`. All have to walk."""
    prior = prior.of_some(len(prior.mean))  # on the CPU
    anchor = prior.sample(derive(seed, "anchor", 0))
    direction = guided_walk.first_directions(len(anchor), derive(seed, "direction", 0))
    chain = [anchor.numpy()[kept]]
    for index in range(1, members):
        rng = derive(seed, "walk", 0, index)
        anchor, direction = guided_walk.walk(prior, anchor, direction, step_std, rng)
        chain.append(anchor.numpy()[kept])
    return np.stack(chain)
