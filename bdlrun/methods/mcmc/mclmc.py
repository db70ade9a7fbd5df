"""Microcanonical Langevin Monte Carlo (Robnik et al. 2023; for networks, Sommer et al. 2025).

A chain in d dimensions has a position theta and a unit velocity u. Each step is a leapfrog step of
the size epsilon, and then a partial refreshment, by which u is forgotten over the distance L.

There is no Metropolis test. Instead `adaptation/mclmc_tuning.py` keeps tuning epsilon, slowly even
after the warm-up, so that the variance of the energy error meets a target. That controls the bias.
L is the prior's width, where the paper tunes it by the ESS. A step that diverges is rejected.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.backends.scan import Scan
from bdlrun.checks import Count, enough_budget, positive, proper_fraction, setting
from bdlrun.core.devices import precise
from bdlrun.core.randomness import derive, derive_on
from bdlrun.core.remarks import Remark
from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.adaptation.mclmc_tuning import MclmcTuning, rescalings
from bdlrun.methods.adaptation.temperature import Readings, configurational_temperature
from bdlrun.methods.base import Draws, Phase, Plan, Report, Step
from bdlrun.methods.warm_start import WarmStartedMethod, WarmStartState, part_of_warmup

# A step diverges when its energy error exceeds both this many nats
_DIVERGENT_ERROR = 8.0
# and this many of the standard deviations that the tuning aims at.
_DIVERGENT_DEVIATIONS = 6.0
# The run warns of a chain that has a larger fraction of divergent steps.
_MANY_DIVERGENCES = 0.05
# After the warm-up, the step size is updated after this many steps.
_STEPS_AT_ONCE = 100
# At most this many random numbers are drawn in advance, which bounds the memory.
_NOISE_AT_ONCE = 20_000_000
# By default there is one chain for so many gradients of the budget,
_GRADIENTS_FOR_A_CHAIN = 10_000
# up to this many chains. A larger budget is better spent on making them longer.
_MOST_CHAINS = 8
# Each chain's temperature is averaged over at least this many stretches, to estimate its error.
_READINGS = 20


class Chains(NamedTuple):
    theta: Tensor
    velocity: Tensor
    log_likelihood: Tensor
    gradient: Tensor
    # The sum of the squared gradients, from which the scales are tuned.
    squares: Tensor


class Refreshment(NamedTuple):
    # nu z, for z ~ N(0, I).
    noise: Tensor


class Integrator(NamedTuple):
    # Each coordinate's unit of length.
    scale: Tensor
    epsilon: Tensor


class StepRecord(NamedTuple):
    theta: Tensor
    # This is NaN where the step diverged.
    energy_error: Tensor
    temperature: Tensor


def velocity_update(u: Tensor, g: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
    """Turns u towards the gradient g. Returns it, and the change of the kinetic energy.

    With e = g / |g| and delta = epsilon |g| / (d - 1), that is

        u <- (u + (sinh delta + e.u (cosh delta - 1)) e) / (cosh delta + e.u sinh delta)
        delta_K = (d - 1) log(cosh delta + e.u sinh delta).

    Both parts of the fraction are multiplied by 2 zeta = 2 exp(-delta) here, so none overflows.
    """
    d, g_norm = u.shape[1], g.norm(dim=1, keepdim=True) + 1e-20
    e_u = precise((u * g).sum(1, keepdim=True) / g_norm)
    delta = precise(epsilon * g_norm) / (d - 1)
    zeta = torch.exp(-delta)
    denominator = 1 + e_u + (1 - e_u) * zeta**2
    of_u = 2 * zeta / denominator
    of_e = (1 - zeta) * (1 + zeta + e_u * (1 - zeta)) / denominator
    delta_K = (d - 1) * (delta + torch.log(denominator / 2))
    return of_u.float() * u + (of_e / g_norm).float() * g, delta_K


def mclmc_step(
    gradients: PosteriorGradients,
    old: Chains,
    refreshment: Refreshment,
    integrator: Integrator,
    max_error: float,
) -> tuple[Chains, StepRecord]:
    """A leapfrog step, its rejection if it diverges, and the refreshment of the velocity."""
    prior, (scale, epsilon) = gradients.prior, integrator
    u, first_delta_K = velocity_update(old.velocity, scale * old.gradient, epsilon / 2)
    theta = old.theta + epsilon * scale * u
    log_likelihood, g = gradients.with_likelihood(theta)
    u, second_delta_K = velocity_update(u, scale * g, epsilon / 2)

    # The energy E = K - log p does not change in the exact dynamics.
    log_p_before = old.log_likelihood + prior.log_density(old.theta)[:, None]
    log_p_after = (log_likelihood + prior.log_density(theta))[:, None]
    energy_error = first_delta_K + second_delta_K - (log_p_after - log_p_before)

    # A chain whose step diverged stays where it was and turns round, as after a rejection in HMC.
    accepted = energy_error.abs() < max_error
    theta, g = theta.where(accepted, old.theta), g.where(accepted, old.gradient)
    log_likelihood = log_likelihood[:, None].where(accepted, old.log_likelihood)
    u = u.where(accepted, -old.velocity)

    u = u + refreshment.noise
    u = u / u.norm(dim=1, keepdim=True)

    temperature = configurational_temperature(theta, g, prior.mean)
    record = StepRecord(theta, energy_error.where(accepted, math.nan)[:, 0], precise(temperature))
    return Chains(theta, u, log_likelihood, g, old.squares.addcmul(g, g)), record


def noise_std(epsilon: Tensor, L: Tensor, d: int) -> Tensor:
    """The paper's nu, with which u's autocorrelation falls as exp(-distance / L)."""
    return torch.sqrt(torch.expm1(2 * epsilon / L) / d)


class Dynamics:
    """Repeats `mclmc_step`, for energy errors that are tuned to the deviation `error_std`."""

    def __init__(
        self,
        gradients: PosteriorGradients,
        error_std: float,
        step: Callable[..., tuple[Chains, StepRecord]] = mclmc_step,
    ) -> None:
        max_error = max(_DIVERGENT_ERROR, _DIVERGENT_DEVIATIONS * error_std)
        self.scan = Scan(gradients, step, kernel="mclmc", record=StepRecord, max_error=max_error)

    def __call__(self, chains: Chains, noise: Tensor, constants: Any) -> tuple[Chains, StepRecord]:
        """The noise and the records are `[chains, steps, ...]`. It may overwrite its arguments."""
        chains, records = self.scan(chains, Refreshment(noise.transpose(0, 1)), constants)
        return chains, StepRecord(*(by_step.transpose(0, 1) for by_step in records))


@dataclass
class MclmcState:
    # This is 0 until the chains have started. It includes the steps that paid for the warm start.
    steps: int
    chains: Chains
    tuning: MclmcTuning
    # These are sums for each chain, over its steps after the warm-up.
    divergences: Tensor
    squared_errors: Tensor
    temperatures: Readings
    warm_start: WarmStartState
    has_started: bool = False

    @property
    def theta(self) -> Tensor:
        return self.chains.theta


@dataclass(kw_only=True)
class MCLMC(WarmStartedMethod[MclmcState]):
    """Microcanonical Langevin Monte Carlo, with full gradients and no accept/reject step.

    Args:
        budget: Gradients on all the training rows, summed over the chains, warm-up included.
        usual_budget: The budget where none is given. The warm start then comes on top of it.
        chains: None is one for each 10,000 of the budget, from 1 to 8.
        warmup: The fraction of each chain in which it is tuned, and gives no draw.
        energy_variance: The target for the variance of a step's energy error, over the number of
            parameters. Lower is more exact, and slower.
        temperature: It aims at the posterior to the power 1 / temperature.
        compile: Whether to compile its steps. None does so if the run is long enough to repay it.
    """

    budget: Count = setting(None, positive)
    usual_budget: int = setting(4000, positive)
    chains: Count = setting(None, positive)
    warmup: float = setting(0.2, proper_fraction)
    energy_variance: float = setting(5e-4, positive)
    temperature: float = setting(1.0, positive)
    compile: bool | None = None

    kind = "mclmc"
    title = "MCLMC"
    version = 2
    amount_keys = ("budget", "arrival", "chains", "warmup", "compile")
    summed_metrics = ("blow_ups", "arrival_passes")
    # The steps are thinned to at most this many draws for a single chain, or for each pair.
    most_draws = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_length(budget=self.usual_budget)
        if self.chains is None:
            self.chains = min(max(1, self.budget // _GRADIENTS_FOR_A_CHAIN), _MOST_CHAINS)
        enough_budget(self.budget, 3 * self.chains, "method.chains")

    def prepare(self) -> Plan:
        problem, chains = self.problem, self.chains
        if problem.size < 2:
            raise UsageError("MCLMC needs two parameters or more. Use method=hmc.")
        steps = self.budget // chains - 1  # the start takes a gradient too
        self._warmup = min(math.ceil(self.warmup * steps), steps - 1)
        thin = math.ceil((steps - self._warmup) * chains / (self.most_draws * max(1, chains / 2)))
        self.warm_start = self.plan_warm_start(part_of_warmup(self._warmup))
        self._error_std = math.sqrt(self.energy_variance * problem.size)
        self._prior_variances = problem.prior.variances()
        self.gradients = problem.full_gradients(chains)
        repeated = self.gradients.repeated(steps, self.budget * problem.rows, self.compile)
        self.dynamics = Dynamics(repeated, self._error_std)
        return Plan(
            chains=chains,
            draws_per_chain=(steps - self._warmup) // thin,
            work=steps,
            unit="step",
            is_mcmc=True,
            thin=thin,
            execution=repeated.route.description,
            shorten_with="method.budget",
        )

    def init(self) -> MclmcState:
        chains, d = range(self.chains), self.problem.size
        theta = self.problem.initial(self.seed, chains)
        z = [derive(self.seed, "velocity", chain).standard_normal(d, "float32") for chain in chains]
        u = torch.nn.functional.normalize(torch.stack([*map(torch.from_numpy, z)]).to(theta.device))
        zeros = precise(theta.new_zeros(len(theta)))
        return MclmcState(
            steps=0,
            chains=Chains(
                theta, u, zeros[:, None], torch.zeros_like(theta), torch.zeros_like(theta)
            ),
            tuning=MclmcTuning(torch.ones_like(theta), torch.ones_like(theta[:, :1])),
            divergences=zeros.clone(),
            squared_errors=zeros.clone(),
            temperatures=Readings(),
            warm_start=WarmStartState(),
        )

    def phases(self) -> list[Phase[MclmcState]]:
        return [
            self.warm_start.phase(self.gradients),
            Phase("start", self._start, lambda state: state.has_started),
            Phase("warm-up", self._warm_up, self._is_warm, backend=self.gradients),
            Phase("sampling", self._sample, backend=self.gradients),
        ]

    def work_done(self, state: MclmcState) -> int:
        return state.steps

    def _is_warm(self, state: MclmcState) -> bool:
        return state.steps >= self._warmup

    def _start(self, state: MclmcState) -> None:
        log_likelihood, g = self.gradients.with_likelihood(state.theta)
        if not (log_likelihood + g.sum(1)).isfinite().all():
            raise NonFiniteError(
                "The log-posterior is not finite at MCLMC's start. Standardise the data."
            )
        state.chains = state.chains._replace(
            log_likelihood=precise(log_likelihood[:, None]), gradient=g
        )
        state.tuning = MclmcTuning.at(self.warm_start.variances(state.warm_start), g)
        state.steps, state.has_started = self.warm_start.charged(state.warm_start), True

    def _warm_up(self, state: MclmcState) -> Step:
        tuning = state.tuning
        rescale_at = rescalings(range(self.warm_start.charged(state.warm_start), self._warmup))
        stop = min(step for step in (*rescale_at, self._warmup) if step > state.steps)
        self.take_steps(state, min(tuning.steps_until_next_update, stop - state.steps))
        if state.steps in rescale_at:
            tuning.rescale(state.chains.squares, self.problem)
            state.chains.squares.zero_()
        return Step(status={"step": tuning.step_size.mean().item()})

    def _sample(self, state: MclmcState) -> Step:
        steps_before = state.steps - self._warmup
        record = self.take_steps(state, min(_STEPS_AT_ONCE, self.plan.work - state.steps))
        state.divergences += record.energy_error.isnan().sum(1)
        state.squared_errors += record.energy_error.square().nansum(1)
        stretch = max(1, (self.plan.work - self._warmup) // _READINGS)
        for temperatures in record.temperature.split(stretch, 1):
            state.temperatures.add(temperatures.mean(1).tolist())
        status = {"step": state.tuning.step_size.mean().item()}
        return Step(draws=self._thinned(record.theta, steps_before), status=status)

    def take_steps(self, state: MclmcState, most: int) -> StepRecord:
        """Takes up to `most` steps, none of which waits for the host, and updates the step size."""
        theta, tuning = state.theta, state.tuning
        steps = max(1, min(most, _NOISE_AT_ONCE // theta.numel()))
        z = theta.new_empty(len(theta), steps, self.problem.size)
        for chain, noise in enumerate(z):
            noise.normal_(generator=derive_on(z.device, self.seed, "mclmc", chain, state.steps))
        epsilon, L = tuning.step_size, tuning.decoherence_length(self._prior_variances)
        nu_z = z.mul_(noise_std(epsilon, L, self.problem.size)[..., None])
        state.chains, record = self.dynamics(state.chains, nu_z, Integrator(tuning.scale, epsilon))
        state.steps += steps
        tuning.update_step_size(record.energy_error / self._error_std, state.steps, self._warmup)
        return record

    def _thinned(self, positions: Tensor, steps_before: int) -> Draws | None:
        """The draws among `[chains, steps, d]`, which follow so many steps of the sampling."""
        thin, chains = self.plan.thin, range(len(positions))
        kept = positions[:, thin - 1 - steps_before % thin :: thin]
        indices = [steps_before // thin + number for number in range(kept.shape[1])]
        labels = [chain for chain in chains for _ in indices], indices * len(chains)
        return Draws(kept.flatten(0, 1), *labels) if indices else None

    def restart_chains(self, state: MclmcState, chains: Tensor, source: int) -> None:
        """Moves the marked chains to where another one is. Their own noise soon parts them."""
        for values in (*state.chains, state.tuning.scale, state.tuning.step_size):
            values[chains] = values[source].clone()

    def snapshot(self, state: MclmcState) -> Draws:
        return Draws.one_per_chain(state.theta, 0)

    def report(self, state: MclmcState) -> Report:
        steps = state.steps - self._warmup
        metrics = {
            "step_size": state.tuning.step_size.mean().item(),
            "energy_variance": state.squared_errors.sum().item() / (steps * state.theta.numel()),
            "blow_ups": int(state.divergences.sum()),
            "configurational_temperature": state.temperatures.mean,
        }
        warnings = state.temperatures.warnings("configurational", 1.0, "method.energy_variance")
        if (worst := state.divergences.max().item() / steps) > _MANY_DIVERGENCES:
            text = (
                f"In one chain {worst:.0%} of the steps diverged, so stiff parts of the posterior "
                "may be missed. Lower method.energy_variance, or raise method.warmup."
            )
            warnings.append(Remark("blow_ups", text))
        text = f"MCLMC tuned its step size to {metrics['step_size']:.3g}."
        report = Report(metrics=metrics, notes=[Remark("tuned", text)], warnings=warnings)
        return self.warm_start.reported(state.warm_start, report, "method.budget")
