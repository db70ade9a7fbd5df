"""Many minibatch steps in one call: those of `sgld.py` and `sghmc.py`, and Adam's.

Each array of `chains` has a chain in front. Rows are `[chains, steps, batch]`, and `factor` is the
population over the batch size.
"""

import math

import numpy as np

from bdlrun.backends.kernels.cpu import priors
from bdlrun.backends.kernels.cpu.gradients import Workspace, add_batch_gradients
from bdlrun.backends.kernels.simd.jit import kernel
from bdlrun.core.kernel_layout import Mlp

_EPSILON = np.float32(1e-8)


@kernel
def langevin(
    mlp: Mlp,
    chains: tuple[np.ndarray, ...],
    prior: priors.KernelPrior,
    shares: np.ndarray,
    numbers: tuple[np.float32, ...],
    table: tuple[np.ndarray, np.ndarray],
    scratch: tuple[Workspace, np.ndarray, np.ndarray],
) -> None:
    """SGLD is the case that loses all its momentum. `shares` are each step's of the peak step."""
    thetas, momenta, totals, gradients, peaks, rows, targets, noises = chains
    (factor, loss, temperature), (work, _, room) = numbers, scratch
    kept, heat = np.float32(1 - loss), np.float32(2 * loss * temperature)
    for c in range(len(thetas)):
        theta, v, g, peak, found = thetas[c], momenta[c], gradients[c], peaks[c], room[0]
        for n in range(len(shares)):
            for i in range(len(theta)):
                found[i] = 0
            batch, labels = rows[c][n : n + 1], targets[c][n : n + 1]
            add_batch_gradients(
                mlp, thetas[c : c + 1], table[0], table[1], batch, labels, work, totals[c:], room
            )
            priors.set_gradient(prior, theta, g)
            share, xi = shares[n], noises[c, n]
            for i in range(len(theta)):
                g[i] += factor * found[i]
            for i in range(len(theta)):
                h = share * peak[i]
                v[i] = kept * v[i] + h * g[i] + math.sqrt(heat * h) * xi[i]
            for i in range(len(theta)):
                theta[i] += v[i]


@kernel
def adam(
    mlp: Mlp,
    chains: tuple[np.ndarray, ...],
    prior: priors.KernelPrior,
    rates: np.ndarray,
    numbers: tuple[float, ...],
    table: tuple[np.ndarray, np.ndarray],
    scratch: tuple[Workspace, np.ndarray, np.ndarray],
) -> None:
    """As torch's does when it maximises, the first moment is that of the negated gradient."""
    thetas, first_moments, second_moments, totals, anchors, rows, targets = chains
    (factor, beta1, beta2, taken), (work, _, room) = numbers, scratch
    g, shifted, slope = room[0], room[1], room[2]
    new1, new2, weight = np.float32(1 - beta1), np.float32(1 - beta2), np.float32(1 / factor)
    for c in range(len(thetas)):
        theta, m, v, anchor = thetas[c], first_moments[c], second_moments[c], anchors[c]
        for n in range(len(rates)):
            for i in range(len(theta)):
                shifted[i] = theta[i] - anchor[i] + prior.mean[i]
            priors.set_gradient(prior, shifted, slope)
            for i in range(len(theta)):
                g[i] = weight * slope[i]
            batch, labels = rows[c][n : n + 1], targets[c][n : n + 1]
            add_batch_gradients(
                mlp, thetas[c : c + 1], table[0], table[1], batch, labels, work, totals[c:], room
            )
            lr = np.float32(rates[n] / (1 - beta1 ** (taken + n + 1)))
            correction = np.float32((1 - beta2 ** (taken + n + 1)) ** -0.5)
            for i in range(len(theta)):
                m[i] -= new1 * (g[i] + m[i])
                v[i] = np.float32(beta2) * v[i] + new2 * g[i] * g[i]
            for i in range(len(theta)):
                theta[i] -= lr * m[i] / (math.sqrt(v[i]) * correction + _EPSILON)
