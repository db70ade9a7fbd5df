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

# Adam's epsilon, as in `methods/training/adam.py`.
_EPSILON = np.float32(1e-8)


@kernel
def langevin(
    mlp: Mlp,
    chains: tuple[np.ndarray, ...],
    prior: priors.KernelPrior,
    fractions: np.ndarray,
    numbers: tuple[np.float32, ...],
    table: tuple[np.ndarray, np.ndarray],
    scratch: tuple[Workspace, np.ndarray, np.ndarray],
) -> None:
    """SGHMC's steps, each of a fraction of the peak size. SGLD is the case of friction 1."""
    thetas, momenta, totals, gradients, peaks, rows, targets, noises = chains
    (factor, friction, temperature), (work, _, vectors) = numbers, scratch
    kept, heat = np.float32(1 - friction), np.float32(2 * friction * temperature)
    for c in range(len(thetas)):
        theta, v, g, peak, of_batch = thetas[c], momenta[c], gradients[c], peaks[c], vectors[0]
        for n in range(len(fractions)):
            for i in range(len(theta)):
                of_batch[i] = 0
            batch, batch_targets = rows[c][n : n + 1], targets[c][n : n + 1]
            add_batch_gradients(
                mlp,
                thetas[c : c + 1],
                table[0],
                table[1],
                batch,
                batch_targets,
                work,
                totals[c:],
                vectors,
            )
            priors.set_gradient(prior, theta, g)
            fraction, xi = fractions[n], noises[c, n]
            for i in range(len(theta)):
                g[i] += factor * of_batch[i]
            for i in range(len(theta)):
                h = fraction * peak[i]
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
    """Adam's steps. As in torch when it maximises, the first moment is that of -g."""
    thetas, first_moments, second_moments, totals, anchors, rows, targets = chains
    (factor, beta1, beta2, taken), (work, _, vectors) = numbers, scratch
    g, shifted, of_prior = vectors[0], vectors[1], vectors[2]
    rate_of_m, rate_of_v, weight = (
        np.float32(1 - beta1),
        np.float32(1 - beta2),
        np.float32(1 / factor),
    )
    for c in range(len(thetas)):
        theta, m, v, anchor = thetas[c], first_moments[c], second_moments[c], anchors[c]
        for n in range(len(rates)):
            for i in range(len(theta)):
                shifted[i] = theta[i] - anchor[i] + prior.mean[i]
            priors.set_gradient(prior, shifted, of_prior)
            for i in range(len(theta)):
                g[i] = weight * of_prior[i]
            batch, batch_targets = rows[c][n : n + 1], targets[c][n : n + 1]
            add_batch_gradients(
                mlp,
                thetas[c : c + 1],
                table[0],
                table[1],
                batch,
                batch_targets,
                work,
                totals[c:],
                vectors,
            )
            lr = np.float32(rates[n] / (1 - beta1 ** (taken + n + 1)))
            correction = np.float32((1 - beta2 ** (taken + n + 1)) ** -0.5)
            for i in range(len(theta)):
                m[i] -= rate_of_m * (g[i] + m[i])
                v[i] = np.float32(beta2) * v[i] + rate_of_v * g[i] * g[i]
            for i in range(len(theta)):
                theta[i] -= lr * m[i] / (math.sqrt(v[i]) * correction + _EPSILON)
