"""Independent populations of particles, led from the prior to the posterior by a power beta.

A population stands for prior * likelihood ** beta. Raising beta reweighs it. When few particles
hold its weight it is resampled, and HMC moves the copies apart (Del Moral et al. 2006).
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bdlrun.backends.gradients import Point, PosteriorGradients
from bdlrun.core.devices import precise
from bdlrun.errors import NonFiniteError
from bdlrun.methods.mcmc.hmc_transition import Transition
from bdlrun.problem import Problem

# Each population's step size is adapted towards this acceptance rate.
_TARGET_ACCEPTANCE = 0.7
# A population is resampled when its effective size falls below this fraction of its particles.
_RESAMPLE_BELOW = 0.5
# At each stage the log of the mass matrix moves this far towards its noisy new estimate.
_MASS_RATE = 0.3


@dataclass
class Populations:
    """`theta` and `inverse_mass` have a row for each particle, the others for each population."""

    beta: float
    theta: Tensor
    inverse_mass: Tensor
    step_size: Tensor
    log_likelihood: Tensor
    # Each population's weights sum to 1.
    log_weights: Tensor
    # The draw from the prior that each particle descends from.
    ancestors: Tensor
    log_evidence: Tensor
    # What the reweighings alone add to the variance of `log_evidence`.
    variance: Tensor

    @classmethod
    def at(cls, problem: Problem, theta: Tensor, count: int) -> "Populations":
        """So many populations, from draws of the prior whose likelihoods are yet to be measured."""
        zeros = precise(theta.new_zeros(count, len(theta) // count))
        return cls(
            beta=0.0,
            theta=theta,
            inverse_mass=problem.prior.variances().repeat(len(theta), 1),
            step_size=theta.new_full((count, 1), 0.5 * problem.size**-0.25),
            log_likelihood=zeros,
            log_weights=zeros - math.log(zeros.shape[1]),
            ancestors=torch.arange(zeros.shape[1], device=theta.device).repeat(count, 1),
            log_evidence=zeros[:, 0].clone(),
            variance=zeros[:, 0].clone(),
        )

    def measure(self, gradients: PosteriorGradients) -> None:
        log_likelihood = precise(gradients.with_likelihood(self.theta)[0]).view_as(self.log_weights)
        self.log_likelihood = log_likelihood.where(log_likelihood.isfinite(), -math.inf)
        if not log_likelihood.isfinite().any(1).all():
            raise NonFiniteError(
                "The likelihood is not finite at any draw from the prior. Lower prior.variance, "
                "or standardise the data."
            )

    def kept_ess(self, beta: float) -> Tensor:
        """The fraction of the ESS that a rise to `beta` keeps (Zhou et al. 2016)."""
        gain = (beta - self.beta) * self.log_likelihood
        first, second = ((self.log_weights + n * gain).logsumexp(1) for n in (1, 2))
        return (2 * first - second).exp()

    def raise_to(self, beta: float, rng: np.random.Generator) -> None:
        """Reweighs the particles for the power `beta`, and resamples where that is needed."""
        particles = self.log_weights.shape[1]
        self.variance += (1 / self.kept_ess(beta) - 1) / particles
        raised = self.log_weights + (beta - self.beta) * self.log_likelihood
        self.log_evidence += raised.logsumexp(1)
        self.beta, self.log_weights = beta, raised.log_softmax(1)
        effective = (-(2 * self.log_weights).logsumexp(1)).exp()
        self._resample((effective < _RESAMPLE_BELOW * particles) | (beta == 1), rng)

    def _resample(self, wanted: Tensor, rng: np.random.Generator) -> None:
        """Systematic resampling: a particle gets copies in proportion to its weight, within one."""
        count, particles = self.log_weights.shape
        points = (rng.random((count, 1)) + np.arange(particles)) / particles
        totals = self.log_weights.exp().cumsum(1)
        chosen = torch.searchsorted(totals, torch.from_numpy(points).to(totals))
        unchanged = torch.arange(particles, device=totals.device)
        chosen = chosen.clamp(max=particles - 1).where(wanted[:, None], unchanged)
        theta = self._by_population(self.theta)
        self.theta = theta.take_along_dim(chosen[..., None], 1).flatten(0, 1)
        self.log_likelihood = self.log_likelihood.gather(1, chosen)
        self.ancestors = self.ancestors.gather(1, chosen)
        self.log_weights = self.log_weights.masked_fill(wanted[:, None], -math.log(particles))

    def move(
        self,
        gradients: PosteriorGradients,
        transition: Transition,
        moves: int,
        steps: int,
        rng: np.random.Generator,
    ) -> float:
        """Moves each particle by HMC in `moves * steps + 1` passes. Returns the acceptance rate."""
        prior, shape, theta = gradients.prior, self.log_weights.shape, self.theta
        with gradients.sharing_cores():
            point = Point(theta, *gradients(theta, beta=self.beta))
            for _ in range(moves):
                noise = torch.from_numpy(rng.standard_normal(theta.shape, np.float32)).to(theta)
                jitter, uniform = torch.from_numpy(rng.random((2, *shape), np.float32)).to(theta)
                step_size = (self.step_size * (0.5 + jitter)).view(-1, 1)
                point, probability, _ = transition(
                    point, noise, uniform.flatten(), step_size, self.inverse_mass, steps, self.beta
                )
                rates = probability.view(shape).mean(1, keepdim=True).float()
                self.step_size = self.step_size * (rates - _TARGET_ACCEPTANCE).exp()
        self.theta = point.theta
        fit = (point.log_density - prior.log_density(point.theta)).view(shape) / self.beta
        self.log_likelihood = fit.where(fit.isfinite(), -math.inf)
        # In equilibrium, a gradient's mean square is the curvature along its coordinate.
        squares = self._by_population(point.gradient).square().nan_to_num(0, 0).mean(1)
        wanted = 1 / squares.maximum(1 / prior.variances()).repeat_interleave(shape[1], 0)
        self.inverse_mass = self.inverse_mass.log().lerp(wanted.log(), _MASS_RATE).exp()
        return rates.mean().item()

    def jump(self, gradients: PosteriorGradients, rng: np.random.Generator) -> None:
        """A Metropolis move to a draw from a Gaussian that is fitted to other particles.

        It crosses the correlations that a diagonal mass cannot (Chopin 2002). Each half of a single
        population is moved by the other's Gaussian, so that no particle shapes its own proposal.
        """
        prior, middle = gradients.prior, len(self.theta) // 2
        halves = slice(middle), slice(middle, None)
        for moved, other in (halves, halves[::-1]):
            theta, others = self.theta[moved], self.theta[other].cpu().double()
            root, is_singular = torch.linalg.cholesky_ex(torch.atleast_2d(others.T.cov()))
            if is_singular:
                continue
            noise = torch.from_numpy(rng.standard_normal(theta.shape))
            proposed = (others.mean(0) + noise @ root.T).to(theta)
            gaussian = torch.distributions.MultivariateNormal(others.mean(0), scale_tril=root)
            forth, back = (gaussian.log_prob(at.cpu().double()) for at in (proposed, theta))
            fit, fit_before = gradients.with_likelihood(proposed)[0], self.log_likelihood[0, moved]
            gain = self.beta * (fit - fit_before)
            gain += prior.log_density(proposed) - prior.log_density(theta)
            accepted = torch.from_numpy(rng.random(len(theta))).log() < gain.cpu() + back - forth
            theta.copy_(proposed.where(accepted.to(theta.device)[:, None], theta))
            fit_before.copy_(fit.where(accepted.to(theta.device), fit_before))

    def _by_population(self, values: Tensor) -> Tensor:
        return values.view(*self.log_weights.shape, -1)
