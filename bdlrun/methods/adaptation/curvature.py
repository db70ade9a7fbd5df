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

# A measurement costs at most one pass for the Fisher information, and one for the Hessian.
PASSES = 2
# The Fisher information is estimated from the differences of this many pairs of batches.
_PAIRS = 16
# The Hessian's largest eigenvalue is found by this many steps of power iteration.
_POWER_STEPS = 7
# Larger batches would cost more, and make the estimate no better.
_MOST_ROWS_IN_A_BATCH = 256
# Axes are found for at most this many parameters, since every step then multiplies by them.
_MOST_AXES = 200
# To find the axes, there are this many pairs of batches for each parameter, if the rows allow,
_PAIRS_AN_AXIS = 8
# and with fewer than this many, the axes would be mostly noise.
_FEWEST_PAIRS_AN_AXIS = 2


@dataclass
class Curvature:
    """All but `axes` and `variances` are `[chains, 1]`."""

    # Each chain's orthonormal basis, as columns. None means the coordinate axes.
    axes: Tensor | None
    variances: Tensor
    # The Fisher information of a typical direction in which batches differ, and of a coordinate.
    typical_fisher: Tensor
    mean_fisher: Tensor
    # These are the Hessian's.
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
    """The inverse of `along`."""
    return components if axes is None else along(axes.mT, components)


def measure(
    gradients: PosteriorGradients,
    theta: Tensor,
    rng: np.random.Generator,
    power: float = 1.0,
    find_axes: bool = False,
) -> Curvature:
    """The curvature at `theta`. With a `power` below 1, the variances stay nearer the prior's."""
    problem, order = gradients.problem, rng.permutation(gradients.problem.rows)

    def gradient(at: Tensor, rows: np.ndarray) -> Tensor:
        batch = torch.from_numpy(rows).to(theta.device).expand(len(theta), -1)
        return gradients.with_likelihood(at, batch)[1]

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
    typical_fisher = _typical_eigenvalue(differences)

    # Power iteration, in which a difference of gradients stands for a product with the Hessian.
    rows = order[: np.clip(problem.rows // (_POWER_STEPS + 1), 1, 2 * _MOST_ROWS_IN_A_BATCH)]
    here, direction = gradient(theta, rows), differences.sum(1) + 1e-3
    for _ in range(min(_POWER_STEPS, problem.rows - 1)):
        direction = torch.nn.functional.normalize(direction) / 2
        there = gradient(theta + from_axes(axes, stds * direction), rows)
        direction = 2 * stds * along(axes, here - there)
    mean_fisher = (fisher * variances).mean(1, keepdim=True)
    return Curvature(
        axes=axes,
        variances=variances,
        typical_fisher=typical_fisher,
        mean_fisher=mean_fisher,
        max_eigenvalue=direction.norm(dim=1, keepdim=True).clamp(min=1).maximum(typical_fisher),
        mean_eigenvalue=mean_fisher + (1 / prior * variances).mean(1, keepdim=True),
    )


def _typical_eigenvalue(samples: Tensor) -> Tensor:
    """tr(F^2) / tr(F), for the covariance F of the samples `[chains, pairs, parameters]`."""
    pairs, products = samples.shape[1], samples @ samples.mT
    squared_norms = products.diagonal(dim1=1, dim2=2)
    # The products of different samples estimate tr(F^2) without bias.
    off_diagonal = products.square().sum((1, 2)) - squared_norms.square().sum(1)
    trace_of_square = (off_diagonal / max(1, pairs * (pairs - 1))).clamp(min=0)
    return (trace_of_square / squared_norms.mean(1).clamp(min=1e-12))[:, None]
