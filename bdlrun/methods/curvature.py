"""How stiff and how noisy the log-posterior is around each chain, from two passes at most.

The gradients of small batches give the diagonal of the empirical Fisher information. With the
prior's precision added, its inverse is each coordinate's variance if all others are held. The other
figures are in units of those variances, so that none of them depends on the scale of the data.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from bdlrun.methods.base import Tensor, torch

if TYPE_CHECKING:
    from bdlrun.bayes.gradients import PosteriorGradients

PASSES = 2
_PAIRS, _POWER_STEPS, _MOST_ROWS_IN_A_BATCH = 16, 7, 256


@dataclass
class Curvature:
    """All but `variances` are `[chains, 1]`."""

    variances: Tensor
    # The Fisher information of a typical direction in which batches differ, and of a coordinate.
    typical: Tensor
    average: Tensor
    # The Hessian's largest eigenvalue.
    largest: Tensor


def measure(
    gradients: "PosteriorGradients", theta: Tensor, rng: np.random.Generator, power: float = 1.0
) -> Curvature:
    """With a `power` below 1, the variances stay nearer to the prior's."""
    problem, order = gradients.problem, rng.permutation(gradients.problem.rows)

    def gradient(at: Tensor, rows: np.ndarray) -> Tensor:
        own = torch.from_numpy(rows).to(theta.device).expand(len(theta), -1)
        return gradients.ascent(at, own)[1]

    pairs = min(_PAIRS, problem.rows // 2)
    size = min(problem.rows // (2 * pairs), _MOST_ROWS_IN_A_BATCH)
    batches = order[: 2 * pairs * size].reshape(pairs, 2, size)
    # The differences are independent, and their covariance is the Fisher information.
    differences = torch.stack([gradient(theta, a) - gradient(theta, b) for a, b in batches], 1)
    differences *= (size / problem.rows / 2) ** 0.5
    fisher = differences.square().mean(1)
    variances = (prior := problem.prior.variances()) / (fisher * prior + 1) ** power
    stds = variances.sqrt()
    differences *= stds[:, None]
    products = differences @ differences.mT
    own = products.diagonal(dim1=1, dim2=2)
    others = (products.square().sum((1, 2)) - own.square().sum(1)) / max(1, pairs * (pairs - 1))

    rows = order[: np.clip(problem.rows // (_POWER_STEPS + 1), 1, 2 * _MOST_ROWS_IN_A_BATCH)]
    here, direction = gradient(theta, rows), differences.sum(1) + 1e-3
    for _ in range(min(_POWER_STEPS, problem.rows - 1)):
        direction = torch.nn.functional.normalize(direction) / 2
        direction = 2 * stds * (here - gradient(theta + stds * direction, rows))
    typical = (others.clamp(min=0) / own.mean(1).clamp(min=1e-12))[:, None]
    largest = direction.norm(dim=1, keepdim=True).clamp(min=1).maximum(typical)
    return Curvature(variances, typical, (fisher * variances).mean(1, keepdim=True), largest)
