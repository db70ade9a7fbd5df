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
    """Turns the velocity in place, over half the `step`. Returns the kinetic energy's change."""
    squares = e_u = 0.0
    for i in range(len(velocity)):
        force = np.float64(scale[i] * gradient[i])
        squares += force * force
        e_u += force * velocity[i]
    norm, d_less_1 = math.sqrt(squares) + 1e-20, len(velocity) - 1
    e_u, delta = e_u / norm, norm * step / (2 * d_less_1)
    zeta = math.exp(-delta)
    denominator = 1 + e_u + (1 - e_u) * zeta * zeta
    of_u = np.float32(2 * zeta / denominator)
    of_e = np.float32((1 - zeta) * (1 + zeta + e_u * (1 - zeta)) / (denominator * norm))
    for i in range(len(velocity)):
        velocity[i] = of_u * velocity[i] + of_e * scale[i] * gradient[i]
    return d_less_1 * (delta + np.log(denominator / 2))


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
    max_error: float,
    all_rows: tuple[np.ndarray, np.ndarray, int],
    scratch: tuple[Workspace, np.ndarray, np.ndarray],
) -> None:
    """Takes a step for each row of noise, and writes the new position over that row.

    A step's two `readings` are its energy error, which is NaN if it diverged, and its temperature.
    """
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
    work, new_log_likelihood, vectors = scratch
    new_theta, new_gradient, new_velocity = vectors[0], vectors[1], vectors[2]
    for c in range(len(thetas)):
        theta, velocity, gradient, scale = thetas[c], velocities[c], gradients[c], scales[c]
        step, square, log_prior = steps[c, 0], squares[c], priors.log_density(prior, theta)
        for n in range(noises_then_positions.shape[1]):
            row = noises_then_positions[c, n]
            for i in range(len(theta)):
                new_velocity[i] = velocity[i]
            error = _velocity_update(new_velocity, scale, gradient, step)
            for i in range(len(theta)):
                new_theta[i] = theta[i] + scale[i] * step * new_velocity[i]
            priors.set_gradient(prior, new_theta, new_gradient)
            new_log_likelihood[0], new_log_prior = 0, priors.log_density(prior, new_theta)
            add_full_gradients(
                mlp, vectors[:1], inputs, targets, rows, work, new_log_likelihood, vectors[1:2]
            )
            error += _velocity_update(new_velocity, scale, new_gradient, step)
            error -= new_log_likelihood[0] - log_likelihoods[c, 0] + new_log_prior - log_prior
            if abs(error) < max_error:
                log_likelihoods[c, 0], log_prior = new_log_likelihood[0], new_log_prior
                for i in range(len(theta)):
                    theta[i], gradient[i] = new_theta[i], new_gradient[i]
                    velocity[i] = new_velocity[i] + row[i]
            else:
                error = np.nan
                for i in range(len(theta)):
                    velocity[i] = row[i] - velocity[i]
            _normalise(velocity)
            for i in range(len(theta)):
                row[i] = theta[i]
                square[i] += gradient[i] * gradient[i]
            readings[c, n, 0], readings[c, n, 1] = error, _temperature(theta, prior.mean, gradient)
