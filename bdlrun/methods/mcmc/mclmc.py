"""Microcanonical Langevin Monte Carlo (Robnik et al. 2023; for networks, Sommer et al. 2025).

A chain in d dimensions has a position theta and a unit velocity u. Each step is `isokinetic_step`,
of the size epsilon, and then `partially_refresh`, by which u is forgotten over the distance L.

There is no Metropolis test. Instead `adaptation/mclmc_tuning.py` keeps tuning epsilon, slowly even
after the warm-up, so that the variance of `energy_error` meets a target. That controls the bias.
L is the prior's width, where the paper tunes it by the ESS. A step with a very large error is
undone, and u reversed. `whole_steps.py` does that, and for a small MLP on the CPU it lets a kernel
take the place of the functions here.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.checks import Count, enough_budget, positive, proper_share, setting
from bdlrun.core.devices import precise, sharing_cores
from bdlrun.core.randomness import derive, derive_on
from bdlrun.core.remarks import Remark
from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.adaptation.arrival import ArrivingMethod, Climb, Climber, share_of_warmup
from bdlrun.methods.adaptation.mclmc_tuning import MclmcTuning, rescalings
from bdlrun.methods.adaptation.temperature import Readings
from bdlrun.methods.base import Draws, Plan, Report, Step
from bdlrun.methods.mcmc.whole_steps import Chains, RepeatedMclmc
from bdlrun.methods.tempering import TemperedMethod

_STEPS_AT_ONCE, _NOISE_AT_ONCE = 100, 20_000_000
_GRADIENTS_FOR_A_CHAIN, _MOST_CHAINS, _READINGS = 10_000, 8, 20
# An energy error over so many, and over so many of its target deviations, is a blow-up.
_BLOW_UP, _BLOW_UP_DEVIATIONS, _MANY_BLOW_UPS = 8.0, 6.0, 0.05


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


def isokinetic_step(
    theta: Tensor,
    u: Tensor,
    g: Tensor,
    epsilon: Tensor,
    scale: Tensor,
    value_and_gradient: Callable[[Tensor], tuple[Tensor, Tensor]],
) -> tuple[Tensor, ...]:
    """A leapfrog step, with each coordinate in units of its `scale`."""
    u, first_delta_K = velocity_update(u, scale * g, epsilon / 2)
    theta = theta + epsilon * scale * u
    value, g = value_and_gradient(theta)
    u, second_delta_K = velocity_update(u, scale * g, epsilon / 2)
    return theta, u, value, g, first_delta_K + second_delta_K


def energy_error(delta_K: Tensor, log_p_before: Tensor, log_p_after: Tensor) -> Tensor:
    """The change of E = K - log p over a step, which is 0 in the exact dynamics."""
    return delta_K - (log_p_after - log_p_before)


def noise_std(epsilon: Tensor, L: Tensor, d: int) -> Tensor:
    """The paper's nu, with which u's autocorrelation falls as exp(-distance / L)."""
    return torch.sqrt(torch.expm1(2 * epsilon / L) / d)


def partially_refresh(u: Tensor, nu_z: Tensor) -> Tensor:
    """u <- (u + nu z) / |u + nu z|, for z ~ N(0, I)."""
    u = u + nu_z
    return u / u.norm(dim=1, keepdim=True)


def repeated_steps(
    gradients: PosteriorGradients, error_std: float, replay: bool = True
) -> RepeatedMclmc:
    limit = max(_BLOW_UP, _BLOW_UP_DEVIATIONS * error_std)
    return RepeatedMclmc(gradients, isokinetic_step, energy_error, partially_refresh, limit, replay)


@dataclass
class MclmcState:
    steps: int
    chains: Chains
    tuning: MclmcTuning
    # For each chain, over the steps after the warm-up: blow-ups and squared energy errors.
    sums: Tensor
    temperatures: Readings
    climb: Climb


@dataclass(kw_only=True)
class MCLMC(ArrivingMethod[MclmcState], TemperedMethod[MclmcState]):
    """Microcanonical Langevin Monte Carlo, with full gradients and no accept/reject step.

    Args:
        budget: Gradients on all the training rows, summed over the chains, warm-up included.
        usual_budget: The budget where none is given. The climb then comes on top of it.
        chains: None is one for each 10,000 of the budget, from 1 to 8.
        warmup: The share of each chain in which it is tuned, and gives no draw.
        energy_variance: The target for the variance of a step's energy error, over the number of
            parameters. Lower is more exact, and slower.
        compile: Whether to compile its steps. None does so if the run is long enough to repay it.
    """

    budget: Count = setting(None, positive)
    usual_budget: int = setting(4000, positive)
    chains: Count = setting(None, positive)
    warmup: float = setting(0.2, proper_share)
    energy_variance: float = setting(5e-4, positive)
    compile: bool | None = None

    kind = "mclmc"
    title = "MCLMC"
    version = 2
    amount_keys = ("budget", "arrival", "chains", "warmup", "compile")
    summed_metrics = ("blow_ups", "arrival_passes")
    # Of one chain, or of each pair of chains.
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
        self.climber = Climber(problem, self.arrival, share_of_warmup(self._warmup))
        self._error_std = math.sqrt(self.energy_variance * problem.size)
        self._prior_variances = problem.prior.variances()
        self.gradients = problem.full_gradients(chains)
        repeated = self.gradients.repeated(steps, self.budget * problem.rows, self.compile)
        self._take_steps = repeated_steps(repeated, self._error_std)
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
        z = [derive(self.seed, "velocity", c).standard_normal(d, "float32") for c in chains]
        u = torch.nn.functional.normalize(torch.stack([*map(torch.from_numpy, z)]).to(theta.device))
        zeros = precise(theta.new_zeros(len(theta), 1))
        return MclmcState(
            steps=0,
            chains=Chains(theta, u, zeros, torch.zeros_like(theta), torch.zeros_like(theta)),
            tuning=MclmcTuning(torch.ones_like(theta), torch.ones_like(theta[:, :1])),
            sums=zeros.repeat(1, 2),
            temperatures=Readings(),
            climb=Climb(),
        )

    def step(self, state: MclmcState) -> tuple[MclmcState, Step]:
        if self.climber.is_due(state.climb):
            self.climber.advance(state.climb, state.chains.theta, self.gradients)
            return state, Step(work=0)
        done = state.steps
        if state.steps == 0:
            self._start(state)
        is_warm, tuning, draws = state.steps >= self._warmup, state.tuning, None
        with sharing_cores(self.gradients.route.has_own_threads):
            z = self._standard_noise(state)
            epsilon, L = tuning.step_size, tuning.decoherence_length(self._prior_variances)
            nu = noise_std(epsilon, L, self.problem.size)
            state.chains, positions, readings = self._take_steps(
                state.chains, z.mul_(nu[..., None]), tuning.scale, epsilon
            )
            state.steps += positions.shape[1]
            tuning.update_step_size(readings[..., 0] / self._error_std, state.steps, self._warmup)
            if state.steps in self._rescalings(state):
                tuning.rescale(state.chains.squares, self.problem)
                state.chains.squares.zero_()
            if is_warm:
                draws = self._record(state, positions, readings)
        status = {"step": tuning.step_size.mean().item()}
        return state, Step(work=state.steps - done, draws=draws, status=status)

    def _start(self, state: MclmcState) -> None:
        log_likelihood, g = self.gradients.with_likelihood(state.chains.theta)
        if not (log_likelihood + g.sum(1)).isfinite().all():
            raise NonFiniteError(
                "The log-posterior is not finite at MCLMC's start. Standardise the data."
            )
        state.chains = state.chains._replace(
            log_likelihood=precise(log_likelihood[:, None]), gradient=g
        )
        state.steps = self.climber.charged(state.climb)
        state.tuning = MclmcTuning.at(self.climber.variances(state.climb), g)

    def _standard_noise(self, state: MclmcState) -> Tensor:
        """`[chains, steps, d]`, for as many steps as may be taken before the next tuning."""
        theta, is_warm = state.chains.theta, state.steps >= self._warmup
        count = _STEPS_AT_ONCE if is_warm else state.tuning.steps_until_next_update
        count = max(1, min(count, _NOISE_AT_ONCE // theta.numel()))
        stops = (*self._rescalings(state), self._warmup, self.plan.work)
        count = min(count, *(stop - state.steps for stop in stops if stop > state.steps))
        z = theta.new_empty(len(theta), count, self.problem.size)
        for chain, own in enumerate(z):
            own.normal_(generator=derive_on(z.device, self.seed, "mclmc", chain, state.steps))
        return z

    def _rescalings(self, state: MclmcState) -> list[int]:
        return rescalings(range(self.climber.charged(state.climb), self._warmup))

    def _record(self, state: MclmcState, positions: Tensor, readings: Tensor) -> Draws | None:
        errors, thin, chains = readings[..., 0], self.plan.thin, range(len(positions))
        state.sums += torch.stack([errors.isnan().sum(1), errors.square().nansum(1)], 1)
        stretch = max(1, (self.plan.work - self._warmup) // _READINGS)
        for some in readings[..., 1].split(stretch, 1):
            state.temperatures.add(some.mean(1).tolist())
        before = state.steps - self._warmup - positions.shape[1]
        kept = positions[:, thin - 1 - before % thin :: thin]
        indices = list(range(before // thin, before // thin + kept.shape[1]))
        labels = [chain for chain in chains for _ in indices], indices * len(chains)
        return Draws(kept.flatten(0, 1), *labels) if indices else None

    def snapshot(self, state: MclmcState) -> Draws:
        return Draws.one_per_chain(state.chains.theta, 0)

    def report(self, state: MclmcState) -> Report:
        steps, (blow_ups, errors) = state.steps - self._warmup, state.sums.sum(0).tolist()
        metrics = {
            "step_size": state.tuning.step_size.mean().item(),
            "energy_variance": errors / (steps * state.chains.theta.numel()),
            "blow_ups": int(blow_ups),
            "configurational_temperature": state.temperatures.mean,
        }
        warnings = state.temperatures.warnings("configurational", 1.0, "method.energy_variance")
        if (worst := state.sums[:, 0].max().item() / steps) > _MANY_BLOW_UPS:
            text = (
                f"A chain took back {worst:.0%} of its steps, so stiff parts of the posterior may "
                "be missed. Lower method.energy_variance, or raise method.warmup."
            )
            warnings.append(Remark("blow_ups", text))
        text = f"The step was tuned to {metrics['step_size']:.3g} of each coordinate's scale."
        report = Report(metrics=metrics, notes=[Remark("tuned", text)], warnings=warnings)
        return self.climber.reported(state.climb, report, "method.budget")
