"""HMC's inner leapfrog steps for a small MLP, where Python between gradients costs too much."""

import math
from typing import NamedTuple

import numpy as np

from bdlrun.kernels.cpu.gradients import Workspace, add_full_gradients
from bdlrun.kernels.layout import CENTRED_GAUSSIAN, LAPLACE, STUDENT_T, Mlp
from bdlrun.kernels.simd.jit import kernel


class KernelPrior(NamedTuple):
    family: int
    # Of the centred Gaussian. The others go by each coordinate's mean and 1 / deviation.
    precision: np.float32
    df: np.float32
    mean: np.ndarray
    inverse_std: np.ndarray


@kernel
def _set_prior_gradient(prior: KernelPrior, theta: np.ndarray, gradient: np.ndarray) -> None:
    if prior.family == CENTRED_GAUSSIAN:
        for i in range(len(theta)):
            gradient[i] = -prior.precision * theta[i]
        return
    for i in range(len(theta)):
        slope = value = (theta[i] - prior.mean[i]) * prior.inverse_std[i]
        if prior.family == LAPLACE:
            slope = np.float32(math.sqrt(2)) * np.sign(value)
        elif prior.family == STUDENT_T:
            slope = (prior.df + 1) * value / (prior.df - 2 + value * value)
        gradient[i] = -slope * prior.inverse_std[i]


@kernel
def leapfrog(
    mlp: Mlp,
    chains: tuple[np.ndarray, ...],
    prior: KernelPrior,
    steps: int,
    all_rows: tuple[np.ndarray, np.ndarray, int],
    scratch: tuple[Workspace, np.ndarray, np.ndarray],
) -> None:
    thetas, momenta, step_sizes, position_steps = chains
    inputs, targets, rows = all_rows
    work, log_likelihoods, gradients = scratch
    for c in range(len(thetas)):
        theta, momentum, position_step, gradient = (
            thetas[c],
            momenta[c],
            position_steps[c],
            gradients[0],
        )
        step_size = step_sizes[c, 0]
        for _ in range(steps):
            _set_prior_gradient(prior, theta, gradient)
            add_full_gradients(
                mlp, thetas[c : c + 1], inputs, targets, rows, work, log_likelihoods, gradients
            )
            for i in range(len(theta)):
                momentum[i] += step_size * gradient[i]
                theta[i] += position_step[i] * momentum[i]
