"""MCLMC's steps for a small MLP. `methods/mcmc/mclmc.py` has the same in torch."""

import math

import numpy as np

from bdlrun.backends.kernels.cpu import priors
from bdlrun.backends.kernels.cpu.gradients import Workspace, add_full_gradients
from bdlrun.backends.kernels.simd.jit import kernel, summing
from bdlrun.core.kernel_layout import Mlp


@summing
def _velocity_update(
    velocity: np.ndarray, scale: np.ndarray, gradient: np.ndarray, step: float
) -> float:
    """For half of the `step`, in place. Returns the change of the kinetic energy."""
    squares = along = 0.0
    for i in range(len(velocity)):
        force = np.float64(scale[i] * gradient[i])
        squares += force * force
        along += force * velocity[i]
    strength, freedom = math.sqrt(squares) + 1e-20, len(velocity) - 1
    along, delta = along / strength, strength * step / (2 * freedom)
    z = math.exp(-delta)
    length = 1 + along + (1 - along) * z * z
    kept = np.float32(2 * z / length)
    towards = np.float32((1 - z) * (1 + z + along * (1 - z)) / (length * strength))
    for i in range(len(velocity)):
        velocity[i] = kept * velocity[i] + towards * scale[i] * gradient[i]
    return freedom * (delta + np.log(length / 2))


@summing
def _normalise(values: np.ndarray) -> None:
    squares = 0.0
    for i in range(len(values)):
        squares += values[i] * values[i]
    factor = np.float32(1 / math.sqrt(squares))
    for i in range(len(values)):
        values[i] *= factor


@summing
def _temperature(theta: np.ndarray, mean: np.ndarray, gradient: np.ndarray) -> float:
    total = 0.0
    for i in range(len(theta)):
        total -= (theta[i] - mean[i]) * gradient[i]
    return total / len(theta)


@kernel
def advance(
    mlp: Mlp,
    chains: tuple[np.ndarray, ...],
    prior: priors.KernelPrior,
    limit: float,
    all_rows: tuple[np.ndarray, np.ndarray, int],
    scratch: tuple[Workspace, np.ndarray, np.ndarray],
) -> None:
    (
        thetas,
        velocities,
        log_likelihoods,
        gradients,
        squares,
        scales,
        steps,
        noises_then_positions,
        readings,
    ) = chains
    inputs, targets, rows = all_rows
    work, found, room = scratch
    moved, slope, turned = room[0], room[1], room[2]
    for c in range(len(thetas)):
        theta, velocity, gradient, scale = thetas[c], velocities[c], gradients[c], scales[c]
        step, square, log_prior = steps[c, 0], squares[c], priors.log_density(prior, theta)
        for n in range(noises_then_positions.shape[1]):
            row = noises_then_positions[c, n]
            for i in range(len(theta)):
                turned[i] = velocity[i]
            error = _velocity_update(turned, scale, gradient, step)
            for i in range(len(theta)):
                moved[i] = theta[i] + scale[i] * step * turned[i]
            priors.set_gradient(prior, moved, slope)
            found[0], new_prior = 0, priors.log_density(prior, moved)
            add_full_gradients(mlp, room[:1], inputs, targets, rows, work, found, room[1:2])
            error += _velocity_update(turned, scale, slope, step)
            error -= found[0] - log_likelihoods[c, 0] + new_prior - log_prior
            if abs(error) < limit:
                log_likelihoods[c, 0], log_prior = found[0], new_prior
                for i in range(len(theta)):
                    theta[i], gradient[i], velocity[i] = moved[i], slope[i], turned[i] + row[i]
            else:
                error = np.nan
                for i in range(len(theta)):
                    velocity[i] = row[i] - velocity[i]
            _normalise(velocity)
            for i in range(len(theta)):
                row[i] = theta[i]
                square[i] += gradient[i] * gradient[i]
            readings[c, n, 0], readings[c, n, 1] = error, _temperature(theta, prior.mean, gradient)
