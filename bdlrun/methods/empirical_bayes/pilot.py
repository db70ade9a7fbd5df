"""Sampling the groups' variances together with the weights, along two pilot chains of MCLMC.

After every few steps of the weights, the log-variances take the step of `variances.py`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.core import effort
from bdlrun.core.devices import precise
from bdlrun.core.randomness import derive_on
from bdlrun.errors import NonFiniteError
from bdlrun.likelihoods.elements import Observations, for_prediction
from bdlrun.methods.adaptation.mclmc_tuning import MclmcTuning, scale_for
from bdlrun.methods.empirical_bayes.groups import Groups
from bdlrun.methods.empirical_bayes.variances import VarianceSampler
from bdlrun.methods.mcmc.mclmc import (
    Chains,
    Dynamics,
    Integrator,
    Refreshment,
    StepRecord,
    mclmc_step,
    noise_std,
)
from bdlrun.methods.warm_start import WarmStart, mode_is_typical
from bdlrun.methods.wide_start import wide_start
from bdlrun.problem import Problem

# The slopes are averaged over this many chains, one for each of two cores.
CHAINS = 2
# In a round, the weights take this many steps, and then the variances take one.
STEPS_IN_A_ROUND = 10
# The first so many rounds move the variances quickly towards their posterior.
QUICK_ROUNDS = 150
# Later rounds are this many times as long. If the weights had too few steps to follow each change,
# the variances would keep drifting up, and the network would end by fitting the noise.
_LONGER = 3
# Before the first round, this many rounds tune only MCLMC's step size.
TUNING_ROUNDS = 20
# MCLMC's step size is tuned to this variance of the energy error, for each parameter.
_ENERGY_VARIANCE = 5e-4
# Each round moves the running mean of the stiffness this fraction of the way to its own value.
_FORGETTING = 0.1
# Once the median row's class has a log-probability this close to 0, the variances rise no further.
_LEAST_DOUBT = 1e-4
# That median is taken over this many rows.
_WATCHED_ROWS = 64
# The wide start draws its weights with this many times their usual variances.
_WIDENING = 4.0
# After it, no log-variance is further below its usual value than this, so that it can recover.
_LOWEST_OFFSET = -6.0


def lengths_of_rounds(rounds: int, is_continued: bool) -> list[int]:
    """Divides the steps of so many quick rounds among quick ones and then long ones."""
    quick = 0 if is_continued else min(rounds, QUICK_ROUNDS)
    long = math.ceil((rounds - quick) / _LONGER)
    return [STEPS_IN_A_ROUND] * quick + [_LONGER * STEPS_IN_A_ROUND] * long


class Round(NamedTuple):
    """What stays the same within a round."""

    scale: Tensor
    epsilon: Tensor
    # The prior's variance of each coordinate.
    variances: Tensor


def step_in_a_round(
    gradients: PosteriorGradients,
    old: Chains,
    refreshment: Refreshment,
    constants: Round,
    max_error: float,
) -> tuple[Chains, StepRecord]:
    """MCLMC's step, with the variances as an argument, so that it is compiled only once."""
    scale, epsilon, variances = constants
    gradients = gradients.under(gradients.prior.with_variances(variances))
    return mclmc_step(gradients, old, refreshment, Integrator(scale, epsilon), max_error)


class Pilot:
    """The two chains. Their seed is fixed, so that all runs of a problem get the same prior."""

    def __init__(self, problem: Problem, groups: Groups) -> None:
        self._problem, self._groups = problem, groups
        self._sampler = VarianceSampler(groups, groups.first_guess)
        self._gradients = problem.full_gradients(CHAINS).under(groups.prior_at(groups.first_guess))
        self._watched_rows = problem.some_rows(_WATCHED_ROWS)
        self._has_classes = for_prediction(problem.likelihood).task == "classification"

    @property
    def log_variances(self) -> np.ndarray:
        return self._sampler.log_variances

    def _set_variances(self, log_variances: np.ndarray) -> None:
        self._sampler.log_variances = log_variances
        self._gradients = self._gradients.under(self._groups.prior_at(log_variances))

    def rounds(self, theta: Tensor, lengths: Sequence[int]) -> Iterator[Tensor]:
        """Yields the chains' positions after each round, when `log_variances` is up to date."""
        problem, d = self._problem, self._problem.size
        generator = derive_on(problem.device, 0, "pilot's velocity")
        velocity = normalize(torch.empty_like(theta).normal_(generator=generator))
        log_likelihood, gradient = self._gradients.with_likelihood(theta)
        if not (log_likelihood + gradient.sum(1)).isfinite().all():
            raise NonFiniteError(
                "The log-posterior is not finite at the start. Standardise the data."
            )
        variances = self._gradients.prior.variances()
        tuning = MclmcTuning.at(variances, gradient)
        error_std = math.sqrt(_ENERGY_VARIANCE * d)
        # The running mean square of each coordinate's gradient, in units of its prior's precision.
        stiffness = torch.ones_like(theta)

        lengths = [STEPS_IN_A_ROUND] * TUNING_ROUNDS + list(lengths)
        calls = sum(lengths)
        self._gradients = self._gradients.repeated(calls, calls * CHAINS * problem.rows)
        dynamics = Dynamics(self._gradients, error_std, step_in_a_round)
        for round_number, steps in enumerate(lengths, -TUNING_ROUNDS):
            nu = noise_std(tuning.step_size, tuning.decoherence_length(variances), d)
            noise = theta.new_empty(CHAINS, steps, d).normal_(generator=generator)
            noise.mul_(nu[..., None])
            squares = torch.zeros_like(gradient)
            chains = Chains(theta, velocity, precise(log_likelihood[:, None]), gradient, squares)
            dynamics.scan.gradients = self._gradients
            constants = Round(tuning.scale, tuning.step_size, variances)
            with self._gradients.sharing_cores():
                chains, record = dynamics(chains, noise, constants)
                theta, velocity = chains.theta, chains.velocity
                tuning.update_step_size(record.energy_error / error_std, 0, 1)
                measured = chains.squares * variances / steps
                stiffness = stiffness.lerp(measured, _FORGETTING)
                if round_number >= 0:
                    theta = self._step_variances(theta, chains.gradient)
                log_likelihood, gradient = self._gradients.with_likelihood(theta)
                variances = self._gradients.prior.variances()
                tuning.scale = scale_for(stiffness / variances, variances, problem)
            if round_number >= 0:
                yield theta

    def start_at(self, theta: Tensor, log_variances: np.ndarray) -> Tensor:
        """Goes on from where other pilot chains ended."""
        self._set_variances(log_variances)
        return theta.clone()

    def start_wide(self) -> Tensor:
        """The chains' first positions, fitted from wide weights. The variances then suit those."""
        problem, groups = self._problem, self._groups
        widening = math.log(_WIDENING) * ~groups.is_held
        theta = wide_start(
            problem,
            groups.prior_at(groups.first_guess + widening),
            0,
            CHAINS,
            effort.current().wide_steps,
        )
        fitted = groups.log_means((theta - problem.prior.mean).square().numpy(force=True))
        fitted = np.maximum(fitted, groups.usual + _LOWEST_OFFSET)
        # The fit held the weights of a predicted noise at 0, so it says nothing about theirs.
        self._set_variances(np.where(groups.is_of_noise, groups.first_guess, fitted))
        return theta

    def start_small(self, rounds: int) -> Tensor:
        """The chains' first positions, after a warm start that costs at most half the rounds."""
        problem, groups = self._problem, self._groups
        theta = problem.initial_within(self._gradients.prior, 0, range(CHAINS))
        if not problem.is_started:
            theta = theta * groups.by_coordinate(np.exp((self.log_variances - groups.usual) / 2), 1)
        if mode_is_typical(problem):
            WarmStart(problem, "within", rounds * STEPS_IN_A_ROUND // 2).run(theta, self._gradients)
        return theta

    def _step_variances(self, theta: Tensor, gradient: Tensor) -> Tensor:
        """Moves the variances, and returns the weights, stretched to suit them."""
        prior, sampler = self._gradients.prior, self._sampler
        w, of_prior = theta - prior.mean, torch.zeros_like(gradient)
        prior.add_gradient(of_prior, theta, 1.0, None)
        arrays = [each.numpy(force=True) for each in (w, of_prior, gradient - of_prior)]
        if self._has_classes and sampler.ceiling is None and self._is_too_sure(theta):
            sampler.stop_rising(arrays[0])
        stretch = sampler.step(*arrays)
        self._set_variances(sampler.log_variances)
        return theta + w * self._groups.by_coordinate(stretch, 0)

    @torch.no_grad()
    def _is_too_sure(self, theta: Tensor) -> bool:
        """Classes that can be separated set the variances no limit, so those would drift up."""
        problem = self._problem
        inputs, targets = self._watched_rows
        seen = Observations.of(problem.likelihood, targets)
        likelihood, targets = seen.likelihood, seen.targets
        outputs = seen.outputs(problem.network, theta, inputs)
        log_probs = likelihood.unweighted.log_prob(outputs, likelihood.without_weights(targets))
        return log_probs.median().item() > -_LEAST_DOUBT
