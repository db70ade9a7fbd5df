"""How stiff and how noisy the log-posterior is around each chain, from two passes at most.

The gradients of small batches give the diagonal of the empirical Fisher information. With the
prior's precision added, its inverse is each coordinate's variance if all others are held. The other
figures are in units of those variances, so that none of them depends on the scale of the data.

A small linear model's curvature is the same everywhere, or nearly so. It can be measured along its
own axes, which undoes the correlations that inputs off centre bring about.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.backends.log_likelihood import LogLikelihood

PASSES = 2
_PAIRS, _POWER_STEPS, _MOST_ROWS_IN_A_BATCH = 16, 7, 256
# To estimate eigenvectors: the most parameters, and the fewest and most batch pairs per parameter.
_MOST_AXES, _FEWEST_PAIRS_AN_AXIS, _PAIRS_AN_AXIS = 200, 2, 8


@dataclass
class Curvature:
    """All but `axes` and `variances` are `[chains, 1]`."""

    # Each chain's orthonormal basis, as columns. None means the coordinate axes.
    axes: Tensor | None
    variances: Tensor
    # The Fisher information of a typical direction in which batches differ, and of a coordinate.
    typical_fisher: Tensor
    mean_fisher: Tensor
    # Of the Hessian.
    max_eigenvalue: Tensor
    mean_eigenvalue: Tensor


def is_small_linear_model(problem: LogLikelihood) -> bool:
    matrices = sum(len(slot.shape) > 1 for slot in problem.network.slots)
    most = min(_MOST_AXES, problem.rows // (2 * _FEWEST_PAIRS_AN_AXIS))
    return matrices <= 1 and problem.size <= most


def along(axes: Tensor | None, vectors: Tensor) -> Tensor:
    """A vector for each chain, as its components along the axes."""
    return vectors if axes is None else (vectors[:, None] @ axes)[:, 0]


def from_axes(axes: Tensor | None, components: Tensor) -> Tensor:
    return components if axes is None else along(axes.mT, components)


def measure(
    gradients: PosteriorGradients,
    theta: Tensor,
    rng: np.random.Generator,
    power: float = 1.0,
    find_axes: bool = False,
) -> Curvature:
    """With a `power` below 1, the variances stay nearer to the prior's."""
    problem, order = gradients.problem, rng.permutation(gradients.problem.rows)

    def gradient(at: Tensor, rows: np.ndarray) -> Tensor:
        own = torch.from_numpy(rows).to(theta.device).expand(len(theta), -1)
        return gradients.with_likelihood(at, own)[1]

    pairs = min(_PAIRS_AN_AXIS * problem.size if find_axes else _PAIRS, problem.rows // 2)
    size = min(problem.rows // (2 * pairs), _MOST_ROWS_IN_A_BATCH)
    batches = order[: 2 * pairs * size].reshape(pairs, 2, size)
    # The differences are independent, and their covariance is the Fisher information.
    differences = torch.stack([gradient(theta, a) - gradient(theta, b) for a, b in batches], 1)
    differences *= (size / problem.rows / 2 / problem.typical_weight) ** 0.5
    axes, prior = None, gradients.prior.variances()
    if find_axes:
        exact = differences.cpu().double()
        precision = exact.mT @ exact / pairs + (1 / prior).cpu().diag()
        axes = torch.linalg.eigh(precision.nan_to_num(0, 0, 0))[1].to(theta).contiguous()
        differences, prior = differences @ axes, 1 / ((1 / prior) @ axes.square())
    fisher = differences.square().mean(1)
    variances = prior / (fisher * prior + 1) ** power
    stds = variances.sqrt()
    differences *= stds[:, None]
    products = differences @ differences.mT
    own = products.diagonal(dim1=1, dim2=2)
    others = (products.square().sum((1, 2)) - own.square().sum(1)) / max(1, pairs * (pairs - 1))

    rows = order[: np.clip(problem.rows // (_POWER_STEPS + 1), 1, 2 * _MOST_ROWS_IN_A_BATCH)]
    here, direction = gradient(theta, rows), differences.sum(1) + 1e-3
    for _ in range(min(_POWER_STEPS, problem.rows - 1)):
        direction = torch.nn.functional.normalize(direction) / 2
        there = gradient(theta + from_axes(axes, stds * direction), rows)
        direction = 2 * stds * along(axes, here - there)
    typical = (others.clamp(min=0) / own.mean(1).clamp(min=1e-12))[:, None]
    largest = direction.norm(dim=1, keepdim=True).clamp(min=1).maximum(typical)
    average, of_prior = ((each * variances).mean(1, keepdim=True) for each in (fisher, 1 / prior))
    return Curvature(axes, variances, typical, average, largest, average + of_prior)
