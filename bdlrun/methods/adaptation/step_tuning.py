"""The automatic step of SGHMC and SGLD, from the training rows alone.

Each coordinate's step follows its measured curvature. Their common factor is the largest at which
the batches' noise stays small beside the injected noise, and the stiffest direction is stable. A
chain that blows up all the same goes back, and halves its step.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.core.devices import precise
from bdlrun.errors import NonFiniteError
from bdlrun.methods.adaptation import curvature
from bdlrun.problem import Problem

# Limits on minibatch noise / injected noise: in a typical noisy direction, and averaged over all
# coordinates. The _AVERAGE_ limits bound the relative excess of the sampled variance.
_TYPICAL_NOISE, _AVERAGE_NOISE = 2.5, 0.06
# A few directions may be noisier, as long as they cost a training row less than this, in nats.
_HARMLESS_LOSS = 0.03
# The step times the Hessian's largest eigenvalue, and times the average coordinate's curvature.
_STIFFEST, _AVERAGE_STIFFNESS = 1.0, (0.02, 0.2)
# A chain of few steps gains more by mixing than it loses by bias. So within that range, its step
# lets it relax so many times in the burn-in.
_RELAXATIONS = 8
# The preconditioner's exponent: 0 scales h by the prior variances, 1 by the conditional ones.
_PRECONDITIONER_POWER = 0.5
_TUNINGS, _MOST_HALVINGS = 3, 20
PASSES = _TUNINGS * curvature.PASSES


@dataclass
class TunedStep:
    # h at the top of a cycle, and the share of it that blow-ups have left each chain.
    step: Tensor
    step_factor: Tensor
    # Where the last epoch without a blow-up began, and that epoch's log-posterior.
    last_sound: Tensor
    log_density: Tensor
    blow_ups: int = 0
    # The basis of `step` and the momentum. None means the coordinate axes.
    axes: Tensor | None = None

    @classmethod
    def at(cls, theta: Tensor) -> "TunedStep":
        log_density = precise(theta.new_full((len(theta),), -math.inf))
        return cls(
            torch.zeros_like(theta), torch.ones_like(theta[:, :1]), theta.clone(), log_density
        )

    @staticmethod
    def epochs(first: int, stop: int) -> set[int]:
        """Those of a burn-in that begin with a tuning."""
        return {first, (3 * first + stop - 1) // 4, stop - 1}

    def tune(
        self,
        gradients: PosteriorGradients,
        theta: Tensor,
        noise: float,
        burn_in_steps: float,
        rng: np.random.Generator,
    ) -> None:
        """Set h. Minibatch noise variance / injected variance = `noise` * h * Fisher."""
        is_linear = curvature.is_small_linear_model(gradients.problem)
        found = curvature.measure(
            gradients, theta, rng, 1 if is_linear else _PRECONDITIONER_POWER, is_linear
        )
        problem = gradients.problem
        self.axes, noise = found.axes, noise * problem.typical_weight + 1e-12
        harmless = 2 * _HARMLESS_LOSS * problem.rows * problem.typical_weight / problem.size
        limits = (
            (_TYPICAL_NOISE / found.typical_fisher).maximum(harmless / found.mean_fisher) / noise,
            _AVERAGE_NOISE / (noise * found.mean_fisher),
            _STIFFEST / found.max_eigenvalue,
            np.clip(_RELAXATIONS / burn_in_steps, *_AVERAGE_STIFFNESS).item()
            / found.mean_eigenvalue,
        )
        share = torch.stack(limits).amin(0)
        self.step = self.step_factor * share * found.variances
        self.last_sound = theta.clone().where(self.log_density.isinf()[:, None], self.last_sound)

    def are_sound(
        self,
        problem: Problem,
        theta: Tensor,
        before: Tensor,
        log_likelihood: Tensor,
        temperature: float,
    ) -> Tensor:
        """Which chains did not blow up in an epoch from `before`, with this log-likelihood."""
        prior, hotter = problem.prior.log_density, max(1, temperature)
        slack: Tensor | float = problem.rows * problem.typical_weight / 10
        log_density, log_likelihood_before = (
            log_likelihood + prior(theta),
            self.log_density - prior(before),
        )
        if problem.source.are_augmented:  # each epoch has other rows, which fit better or worse
            slack = slack + 10 * log_likelihood_before.abs() / problem.rows**0.5
        # In equilibrium the log-posterior is 1/2 nat per parameter below its maximum, and the
        # log-likelihood 1/2 nat per parameter that the data determines. Both are tested, since a
        # network that predicts its noise can blow up and still pass the first test.
        sound = log_density.isfinite() & (
            log_density > self.log_density - hotter * (problem.size + 20) - slack
        )
        determined = min(problem.size, problem.rows)
        return sound & (
            log_likelihood > log_likelihood_before - hotter * (determined / 4 + 20) - slack
        )

    def take_back_blow_ups(
        self,
        problem: Problem,
        theta: Tensor,
        before: Tensor,
        log_likelihood: Tensor,
        temperature: float,
    ) -> Tensor:
        """A chain that blew up goes back, and halves its step. Returns which did not."""
        sound = self.are_sound(problem, theta, before, log_likelihood, temperature)
        log_density = log_likelihood + problem.prior.log_density(theta)
        self.log_density, own = log_density.where(sound, self.log_density), sound[:, None]
        self.last_sound = before.where(own, self.last_sound)
        if not sound.all():
            theta.copy_(theta.where(own, self.last_sound))
            self.step, self.step_factor = (
                each.where(own, each / 2) for each in (self.step, self.step_factor)
            )
            self.blow_ups += int((~sound).sum())
            if self.step_factor.min() < 2**-_MOST_HALVINGS:
                raise NonFiniteError(
                    "The chain blows up however short its step. Standardise the data, or lower "
                    "prior.variance."
                )
        return sound
