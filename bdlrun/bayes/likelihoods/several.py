"""Several targets that are independent, given the network's outputs.

The outputs are the first of each target, such as all the means, and then the second of each.
"""

import numpy as np
from torch import Tensor, distributions

from bdlrun.bayes.likelihoods.base import Likelihood


class Several(Likelihood):
    def __init__(self, each: Likelihood, count: int) -> None:
        self.each, self.count, self.task = each, count, each.task
        self.outputs, self.shared_noises = count * each.outputs, count * each.shared_noises
        self.is_unbounded = each.is_unbounded

    def by_target(self, outputs: Tensor) -> Tensor:
        """`[..., targets, outputs of one]`."""
        return outputs.unflatten(-1, (self.each.outputs, self.count)).mT

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        each = self.each.distribution(self.by_target(outputs))
        return distributions.Independent(each, 1, validate_args=False)

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.each.log_prob(self.by_target(outputs), targets).sum(-1)

    def allows(self, targets: Tensor) -> Tensor:
        return self.each.allows(targets)

    def target_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray | None:
        noise = self.each.target_noise(rows * self.count, rng)
        return None if noise is None else noise.reshape(rows, self.count)
