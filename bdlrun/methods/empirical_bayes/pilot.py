"""Sampling the groups' variances together with the weights, along two pilot chains of MCLMC.

After every few steps of the weights, the log-variances take a step of Langevin dynamics. For a
group of n weights w with the variance v, the log-evidence's slope in log v is the posterior mean of
either of these:

    centred        -(n + sum w d log-prior / d w) / 2, or for a Gaussian (sum w^2 / v - n) / 2
    non-centred    sum w d log-likelihood / d w / 2

The first is precise where the data determines the weights. The second is precise where it does not,
so it lets a useless input's variance fall quickly. Each group mixes the two by their own noise.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.core.devices import precise, sharing_cores
from bdlrun.core.randomness import derive_on
from bdlrun.errors import NonFiniteError
from bdlrun.methods.adaptation.arrival import Climb, Climber, mode_is_near_the_bulk
from bdlrun.methods.adaptation.mclmc_tuning import MclmcTuning, scale_for
from bdlrun.methods.empirical_bayes.groups import Groups
from bdlrun.methods.empirical_bayes.hyperprior import Hyperprior
from bdlrun.methods.mcmc import mclmc
from bdlrun.methods.mcmc.whole_steps import Chains
from bdlrun.problem import Problem

CHAINS, STEPS_IN_A_ROUND = 2, 10
# In these first rounds only MCLMC's step is tuned.
_TUNING_ROUNDS = 20
# How far each round moves the running means, and the Langevin step in units of the slope's noise.
_FORGETTING, _LANGEVIN_STEP = 0.1, 1.0
_ROUNDS_TO_HALVE_FORGETTING = 30
_ENERGY_VARIANCE = 5e-4
# Once the median row's class is this sure, the variances rise no further.
_LEAST_DOUBT, _WATCHED_ROWS = 1e-4, 64


class Pilot:
    """Its seed is fixed, so that all runs of a problem get one prior."""

    def __init__(self, problem: Problem, groups: Groups) -> None:
        self._problem, self._groups, self._sizes = problem, groups, groups.sizes
        self._hyperprior, self._noise = Hyperprior(groups.is_of_input), groups.sizes / 2
        self._route = problem.full_gradients(CHAINS).route
        self._generator = derive_on(torch.device("cpu"), 0, "pilot")
        self._watched = problem.some_rows(_WATCHED_ROWS)
        self._ceiling: Tensor | None = None
        self._set(groups.first_guess)

    def _set(self, log_v: Tensor) -> None:
        self.log_v, prior = log_v, self._groups.prior_at(log_v)
        self._gradients = PosteriorGradients(self._problem, prior, self._route, self._problem.rows)

    def rounds(self, count: int) -> Iterator[Tensor]:
        """The chains' positions after each round. `log_v` follows."""
        problem, d = self._problem, self._problem.size
        theta = problem.initial_within(self._gradients.prior, 0, range(CHAINS))
        if not problem.is_started:
            gains = ((self.log_v - self._groups.usual) / 2).exp()
            theta = theta * self._groups.spread(gains, torch.ones_like(theta[0]))
        if mode_is_near_the_bulk(problem):
            climber, climb = Climber(problem, "within", count * STEPS_IN_A_ROUND // 2), Climb()
            while climber.is_due(climb):
                climber.advance(climb, theta, self._gradients)
        generator = derive_on(problem.device, 0, "pilot's velocity")
        u = normalize(torch.empty_like(theta).normal_(generator=generator))
        fit, g = self._gradients.with_likelihood(theta)
        if not (fit + g.sum(1)).isfinite().all():
            raise NonFiniteError(
                "The log-posterior is not finite at the start. Standardise the data."
            )
        tuning = MclmcTuning.at(self._gradients.prior.variances(), g)
        error_std, stiffness = math.sqrt(_ENERGY_VARIANCE * d), torch.ones_like(theta)
        for done in range(-_TUNING_ROUNDS, count):
            steps, variances = STEPS_IN_A_ROUND, self._gradients.prior.variances()
            z = theta.new_empty(CHAINS, steps, d).normal_(generator=generator)
            nu = mclmc.noise_std(tuning.step_size, tuning.decoherence_length(variances), d)
            chains = Chains(theta, u, precise(fit[:, None]), g, torch.zeros_like(g))
            # The prior changes each round, which would take a new CUDA graph.
            take_steps = mclmc.repeated_steps(self._gradients, error_std, replay=False)
            with sharing_cores(self._route.has_own_threads):
                chains, _, readings = take_steps(
                    chains, z.mul_(nu[..., None]), tuning.scale, tuning.step_size
                )
                theta, u = chains.theta, chains.velocity
                tuning.update_step_size(readings[..., 0] / error_std, 0, 1)
                stiffness = stiffness.lerp(chains.squares * variances / steps, _FORGETTING)
                if done >= 0:
                    theta = self._step_variances(theta, chains.gradient, done)
                fit, g = self._gradients.with_likelihood(theta)
                variances = self._gradients.prior.variances()
                tuning.scale = scale_for(stiffness / variances, variances, problem)
            if done >= 0:
                yield theta

    def _step_variances(self, theta: Tensor, g: Tensor, done: int) -> Tensor:
        """Returns the weights, which follow their variance as far as they are non-centred."""
        groups, prior, n = self._groups, self._gradients.prior, self._sizes
        w, of_prior = theta - prior.mean, torch.zeros_like(g)
        prior.add_gradient(of_prior, theta, 1.0, None)
        centred = -(n + groups.sums(w * of_prior)) / 2
        non_centred = groups.sums(w * (g - of_prior)) / 2
        # The step adapts ever more slowly, as one that followed the state would favour large v.
        forgetting = _FORGETTING / (1 + done / _ROUNDS_TO_HALVE_FORGETTING)
        self._noise = self._noise.lerp(non_centred.square().mean(0), forgetting)
        centring = self._noise / (self._noise + n / 2)  # n / 2 is the centred slope's noise

        offsets = self.log_v - groups.usual
        self._hyperprior.refit(offsets)
        slope = non_centred.mean(0).lerp(centred.mean(0), centring)
        slope += self._hyperprior.slope(offsets)
        h = _LANGEVIN_STEP / (centring * n / 2 + self._hyperprior.information())
        xi = torch.randn(len(h), generator=self._generator, device="cpu")
        change = (h / 2 * slope + h.sqrt() * xi).clamp(-1, 1) * ~groups.is_held
        if self._ceiling is None and self._is_too_sure(theta):
            self._ceiling = self._highest_so_far(w)
        if self._ceiling is not None:
            change = change.minimum(self._ceiling - self.log_v)
        self._set(self.log_v + change)
        stretch = ((1 - centring) * change / 2).expm1()
        return theta + w * groups.spread(stretch, torch.zeros_like(prior.mean))

    def _highest_so_far(self, w: Tensor) -> Tensor:
        """With room for weights that were given. All inputs get that of the highest."""
        groups = self._groups
        mean_squares = groups.sums(w.square()).mean(0) / self._sizes
        log_v = self.log_v.maximum(groups.usual).maximum(mean_squares.log())
        return log_v.where(groups.is_of_input, -math.inf).max().where(groups.is_of_input, log_v)

    @torch.no_grad()
    def _is_too_sure(self, theta: Tensor) -> bool:
        """Classes that can be separated set the variances no limit, and they would drift up."""
        (inputs, targets), likelihood = self._watched, self._problem.likelihood
        if likelihood.task != "classification":
            return False
        outputs = self._problem.network.outputs(theta, inputs)
        log_probs = likelihood.unweighted.log_prob(outputs, likelihood.without_weights(targets))
        return log_probs.median().item() > -_LEAST_DOUBT
