"""Taking many steps of HMC or MCLMC at once: in a kernel, compiled, or one after another.

The steps themselves stand in `hmc.py` and `mclmc.py`. The kernels compute the same for an MLP,
and tests hold the two equal. To try out a change to a step, set `gradients.kernels` to None.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.backends.replay import Replay
from bdlrun.methods.adaptation.temperature import configurational_temperature


class RepeatedLeapfrog:
    def __init__(
        self, gradients: PosteriorGradients, leapfrog: Callable[..., tuple[Tensor, Tensor]]
    ) -> None:
        def step(*tensors: Tensor) -> tuple[Tensor, Tensor]:
            theta, p, epsilon, M_inv, beta, *axes = tensors
            return leapfrog(
                theta,
                p,
                epsilon,
                M_inv,
                lambda at: gradients.with_likelihood(at, beta=beta)[1],
                *axes,
            )

        self._gradients = gradients
        self._replayed = Replay(gradients.problem, gradients.fused(step))

    def __call__(
        self,
        theta: Tensor,
        p: Tensor,
        epsilon: Tensor,
        M_inv: Tensor,
        beta: float,
        times: int,
        axes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """It may overwrite `theta` and `p`."""
        problem, kernels = self._gradients.problem, self._gradients.kernels
        if kernels and axes is None:
            problem.rows_seen += times * len(theta) * problem.rows
            kernels.leapfrog([theta, p, epsilon, epsilon * M_inv], times, beta)
        else:
            inputs = [epsilon, M_inv, theta.new_full((), beta), *([] if axes is None else [axes])]
            theta, p = self._replayed([theta, p], inputs, times)
        return theta, p


class Chains(NamedTuple):
    """MCLMC's chains. `squares` sums their squared gradients, from which the scales are tuned."""

    theta: Tensor
    velocity: Tensor
    log_likelihood: Tensor
    gradient: Tensor
    squares: Tensor


class RepeatedMclmc:
    """A step whose energy error is above `limit` has blown up, and is taken back."""

    def __init__(
        self,
        gradients: PosteriorGradients,
        dynamics: Callable[..., tuple[Tensor, ...]],
        energy_error: Callable[[Tensor, Tensor, Tensor], Tensor],
        refresh: Callable[[Tensor, Tensor], Tensor],
        limit: float,
        replay: bool = True,
    ) -> None:
        self._gradients, self._dynamics, self._refresh = gradients, dynamics, refresh
        self._energy_error, self._limit = energy_error, limit
        self._replayed = Replay(gradients.problem, gradients.fused(self._step), replay)

    def __call__(
        self, chains: Chains, noise: Tensor, scale: Tensor, epsilon: Tensor
    ) -> tuple[Chains, Tensor, Tensor]:
        """A step for each row of `noise[chains, steps, d]`. It may overwrite all it is given.

        Returns the chains, each step's position, and its energy error and temperature. The error
        is NaN where the step was taken back.
        """
        problem, kernels = self._gradients.problem, self._gradients.kernels
        positions, readings = noise, chains.log_likelihood.new_zeros(*noise.shape[:2], 2)
        if kernels:
            problem.rows_seen += noise.shape[:2].numel() * problem.rows
            kernels.microcanonical([*chains, scale, epsilon, positions, readings], self._limit)
            return chains, positions, readings
        for n in range(noise.shape[1]):
            *state, readings[:, n] = self._replayed(
                [*chains, readings[:, n]], [noise[:, n], scale, epsilon]
            )
            chains = Chains(*state)
            positions[:, n] = chains.theta
        return chains, positions, readings

    def _step(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        old, (noise, scale, epsilon) = Chains(*tensors[:5]), tensors[6:]
        prior = self._gradients.prior
        theta, u, log_likelihood, g, delta_K = self._dynamics(
            old.theta, old.velocity, old.gradient, epsilon, scale, self._gradients.with_likelihood
        )
        before = old.log_likelihood + prior.log_density(old.theta)[:, None]
        error = self._energy_error(
            delta_K, before, (log_likelihood + prior.log_density(theta))[:, None]
        )
        sound = error.abs() < self._limit
        theta, g = theta.where(sound, old.theta), g.where(sound, old.gradient)
        temperature = configurational_temperature(theta, g, prior.mean)[:, None]
        return (
            theta,
            # After a blow-up the chain turns round, as a rejected trajectory does.
            self._refresh(u.where(sound, -old.velocity), noise),
            log_likelihood[:, None].where(sound, old.log_likelihood),
            g,
            old.squares.addcmul(g, g),
            torch.cat([error.where(sound, math.nan), temperature], 1),
        )
