"""Two unlike starts for HMC's chains. Chains that start alike share a bias that none shows."""

import torch
from torch import Tensor

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.core.randomness import derive
from bdlrun.methods.mcmc.particles import Populations, Transition
from bdlrun.problem import Problem

# For each iteration of the warm-up.
_OPTIMISER_STEPS, _STAGES = 5, 2
_PARTICLES, _FEWEST_LEAPS = 12, 4


def optimised(gradients: PosteriorGradients, theta: Tensor, warmup: int) -> Tensor:
    """By Rprop, which needs no learning rate. Each chain ends at the best point that it saw."""
    best, highest, theta = theta, gradients(theta)[0], theta.clone()
    optimizer = torch.optim.Rprop([theta], lr=1e-3, maximize=True, step_sizes=(1e-8, 0.1))
    for _ in range(_OPTIMISER_STEPS * warmup):
        log_density, gradient = gradients(theta)
        best, highest = (
            theta.where((log_density > highest)[:, None], best),
            log_density.fmax(highest),
        )
        theta.grad = gradient.nan_to_num()
        optimizer.step()
    return best


def stages(warmup: int) -> int:
    return max(1, _STAGES * warmup)


def from_prior(problem: Problem, seed: int, chains: int) -> Populations:
    """A population for each chain, so that the chains stay independent."""
    theta = problem.from_prior(seed, "particles", range(chains * _PARTICLES))
    return Populations.at(problem, theta, chains)


def temper(
    particles: Populations,
    gradients: PosteriorGradients,
    transition: Transition,
    seed: int,
    left: int,
    leaps: int,
) -> Tensor:
    """The next of `left` stages, which raise the likelihood's power by equal factors.

    Returns one particle from each population.
    """
    rng, beta = derive(seed, "stage", left), particles.beta
    if beta == 0:
        particles.measure(gradients)
        known = particles.log_likelihood[particles.log_likelihood.isfinite()]
        beta = 0.1 / max(1.0, (known.max() - known.median()).item())
    particles.raise_to(beta ** (1 - 1 / left), rng)
    particles.move(gradients, transition, 1, _leaps(leaps), rng)
    # Resampling leaves the particles in order, so the first would not be a fair draw.
    return particles.theta[rng.integers(_PARTICLES) :: _PARTICLES].clone()


def passes(start: str, warmup: int, leaps: int) -> int:
    """For one chain."""
    tempering = _PARTICLES * (1 + stages(warmup) * (_leaps(leaps) + 1))
    return {"init": 0, "optimised": 2 + _OPTIMISER_STEPS * warmup, "smc": 1 + tempering}[start]


def _leaps(of_hmc: int) -> int:
    return max(_FEWEST_LEAPS, of_hmc // (2 * _PARTICLES))
