"""Microcanonical Langevin Monte Carlo (Robnik et al. 2023; for networks, Sommer et al. 2025).

A chain has a unit velocity u. A step turns u half-way towards the full gradient g, moves theta by
the step size times u, and turns again. With e = g / |g| and t = |g| step / (2 (d - 1)), a turn is

    u <- (u + (sinh t + u.e (cosh t - 1)) e) / (cosh t + u.e sinh t),

and costs the kinetic energy (d - 1) log(cosh t + u.e sinh t). Then u is blurred by noise. Nothing
is accepted or rejected. The step size is tuned until the energy error's variance for each
coordinate meets a target, which bounds the bias. A step that blows up is taken back.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.arrival import Arrival, Climb, share_of_warmup
from bdlrun.methods.base import Draws, Method, Plan, Problem, Remark, Report, Step, Tensor, torch
from bdlrun.methods.temperature import Readings
from bdlrun.settings.checks import enough_budget, positive, proper_share, setting
from bdlrun.settings.method import ArrivalSettings, Length
from bdlrun.support.devices import precise, sharing_cores
from bdlrun.support.randomness import derive, derive_on

_STEPS_AT_ONCE, _NOISE_AT_ONCE = 100, 20_000_000
# Steps between two tunings: at first after a new scale, for how many steps, and later.
_QUICK_BLOCK, _QUICK_STEPS, _BLOCK = 4, 40, 20
_GRADIENTS_FOR_A_CHAIN, _MOST_CHAINS, _MOST_DRAWS = 10_000, 8, 1000
_MOST_STEPS_TO_FORGET, _READINGS = 1000, 20
# An energy error over so many, and over so many of its target deviations, is a blow-up.
_BLOW_UP, _BLOW_UP_DEVIATIONS, _MANY_BLOW_UPS = 8.0, 6.0, 0.05
# What a squared error counts for at most, in its target's units.
_MOST_EXCESS, _LATE_GAIN = 25, 2e-4
# The scales are renewed at these shares of the warm-up.
_RESCALINGS = (0.1, 0.25, 0.5, 0.75)


@dataclass(kw_only=True)
class MclmcSettings(ArrivalSettings):
    kind: str = "mclmc"
    # Gradients on all the training rows, summed over the chains, warm-up included. Left out, it
    # is `usual_budget`.
    budget: Length = setting(None, positive)
    usual_budget: int = setting(4000, positive)
    # None is one for each 10,000 of the budget, from 1 to 8.
    chains: int | None = setting(None, positive)
    # The share of each chain in which it is tuned, and gives no draw.
    warmup: float = setting(0.2, proper_share)
    # The variance of a step's energy error, over the number of parameters.
    energy_variance: float = setting(5e-4, positive)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_length(budget=self.usual_budget)
        self.chains = self.chains or min(
            max(1, self.budget // _GRADIENTS_FOR_A_CHAIN), _MOST_CHAINS
        )
        enough_budget(self.budget, 3 * self.chains, "method.chains")


@dataclass
class MclmcState:
    steps: int
    theta: Tensor
    velocity: Tensor
    log_likelihood: Tensor
    gradient: Tensor
    # Each coordinate's unit of length, and the sum of squared gradients that the next comes from.
    scale: Tensor
    squares: Tensor
    step_size: Tensor
    since_rescaling: int
    # For each chain, over the steps after the warm-up: blow-ups and squared energy errors.
    sums: Tensor
    temperatures: Readings
    climb: Climb


class Mclmc(Method[MclmcState]):
    Settings = MclmcSettings
    title = "MCLMC"
    version = 2
    amount_keys = ("budget", "arrival", "chains", "warmup")
    summed_metrics = ("blow_ups", "arrival_passes")
    brief: ClassVar = {"budget": 5, "chains": 1}
    settings: MclmcSettings

    def __init__(self, problem: Problem, settings: MclmcSettings, seed: int) -> None:
        super().__init__(problem, settings, seed)
        if problem.size < 2:
            raise UsageError("MCLMC needs two parameters or more. Use method=hmc.")
        chains = settings.chains or 1
        steps = settings.budget // chains - 1  # the start takes a gradient too
        self._warmup = min(math.ceil(settings.warmup * steps), steps - 1)
        thin = math.ceil((steps - self._warmup) * chains / (_MOST_DRAWS * max(1, chains / 2)))
        self.arrival = Arrival(problem, settings.arrival, share_of_warmup(self._warmup))
        self._deviation = math.sqrt(settings.energy_variance * problem.size)
        self._limit = max(_BLOW_UP, _BLOW_UP_DEVIATIONS * self._deviation)
        self._variances = problem.prior.variances()
        self.gradients = problem.full_gradients(chains)
        self._replayed = self.gradients.replayed(self._move)
        self.plan = Plan(
            chains=chains,
            draws_per_chain=(steps - self._warmup) // thin,
            work=steps,
            unit="step",
            is_mcmc=True,
            thin=thin,
            execution=self.gradients.route.description,
            shorten_with="method.budget",
        )

    def init(self) -> MclmcState:
        chains, size = range(self.plan.chains), self.problem.size
        theta = self.problem.initial(self.seed, chains)
        draws = [derive(self.seed, "velocity", c).standard_normal(size, "float32") for c in chains]
        velocity = torch.stack([*map(torch.from_numpy, draws)]).to(theta.device)
        zeros = precise(theta.new_zeros(len(theta), 1))
        return MclmcState(
            steps=0,
            theta=theta,
            velocity=torch.nn.functional.normalize(velocity),
            log_likelihood=zeros,
            gradient=torch.zeros_like(theta),
            scale=torch.ones_like(theta),
            squares=torch.zeros_like(theta),
            step_size=torch.ones_like(theta[:, :1]),
            since_rescaling=0,
            sums=zeros.repeat(1, 2),
            temperatures=Readings(),
            climb=Climb(),
        )

    def step(self, state: MclmcState) -> tuple[MclmcState, Step]:
        if self.arrival.is_due(state.climb):
            self.arrival.advance(state.climb, state.theta, self.gradients)
            return state, Step(work=0)
        done = state.steps
        if state.steps == 0:
            self._start(state)
        first, draws = state.steps, None
        with sharing_cores(self.gradients.route.has_own_threads):
            trail, readings = self._advance(state, self._next_count(state))
            self._tune(state, readings[..., 0])
            if first >= self._warmup:
                draws = self._record(state, trail, readings)
        status = {"step": state.step_size.mean().item()}
        return state, Step(work=state.steps - done, draws=draws, status=status)

    def _next_count(self, state: MclmcState) -> int:
        count = _STEPS_AT_ONCE
        if state.steps < self._warmup:
            count = _QUICK_BLOCK if state.since_rescaling < _QUICK_STEPS else _BLOCK
        count = max(1, min(count, _NOISE_AT_ONCE // state.theta.numel()))
        stops = (*self._rescalings(state), self._warmup, self.plan.work)
        return min(count, *(stop - state.steps for stop in stops if stop > state.steps))

    def _rescalings(self, state: MclmcState) -> list[int]:
        begun = self.arrival.charged(state.climb)
        steps = (begun + int(share * (self._warmup - begun)) for share in _RESCALINGS)
        # The step must have time to follow a new scale.
        return [at for at in steps if begun < at <= self._warmup - _QUICK_STEPS / 2]

    def _start(self, state: MclmcState) -> None:
        log_likelihood, state.gradient = self.gradients.ascent(state.theta)
        if not (log_likelihood + state.gradient.sum(1)).isfinite().all():
            raise NonFiniteError(
                "The log-posterior is not finite at MCLMC's start. Standardise the data."
            )
        state.log_likelihood = precise(log_likelihood[:, None])
        state.steps = self.arrival.charged(state.climb)
        state.scale = self.arrival.variances(state.climb).sqrt().expand_as(state.theta).clone()
        # A first step that changes the log-density by about the number of parameters at most.
        force = (state.scale * state.gradient).norm(dim=1, keepdim=True)
        state.step_size = (self.problem.size / force).clamp(max=0.3)

    def _advance(self, state: MclmcState, count: int) -> tuple[Tensor, Tensor]:
        """Each step's position, and its energy error and temperature, as `[chains, count, ...]`.

        The error is NaN if the step was taken back. Each position replaces its step's noise.
        """
        trail = state.theta.new_empty(len(state.theta), count, self.problem.size)
        for chain, own in enumerate(trail):
            own.normal_(generator=derive_on(trail.device, self.seed, "mclmc", chain, state.steps))
        trail *= self._blur(state)[..., None]
        readings = state.log_likelihood.new_empty(len(trail), count, 2)
        moving = [state.theta, state.velocity, state.log_likelihood, state.gradient, state.squares]
        fixed = [state.scale, state.step_size]
        if self.gradients.kernels:
            self.gradients.microcanonical([*moving, *fixed, trail, readings], count, self._limit)
        else:
            for n in range(count):
                self._replayed([*moving, trail[:, n], readings[:, n]], fixed)
        state.steps += count
        return trail, readings

    def _move(self, *tensors: Tensor) -> None:
        theta, velocity, log_likelihood, gradient, squares, trail, readings, scale, step = tensors
        prior = self.problem.prior
        turned, first_energy = self._turn(velocity, scale * gradient, step)
        moved = theta.addcmul(scale * step, turned)
        found, slope = self.gradients.ascent(moved)
        turned, second_energy = self._turn(turned, scale * slope, step)
        gain = (found + prior.log_density(moved) - prior.log_density(theta))[:, None]
        error = first_energy + second_energy - (gain - log_likelihood)
        sound = error.abs() < self._limit
        for old, new in ((theta, moved), (log_likelihood, found[:, None]), (gradient, slope)):
            old.copy_(new.where(sound, old))
        # After a blow-up the chain turns round, as a rejected trajectory does.
        turned = turned.where(sound, -velocity) + trail
        velocity.copy_(turned / turned.norm(dim=1, keepdim=True))
        trail.copy_(theta)
        squares.addcmul_(gradient, gradient)
        heat = ((prior.mean - theta) * gradient).mean(1, keepdim=True)
        readings.copy_(torch.cat([error.where(sound, math.nan), heat], 1))

    def _record(self, state: MclmcState, trail: Tensor, readings: Tensor) -> Draws | None:
        errors, thin, chains = readings[..., 0], self.plan.thin, range(len(trail))
        state.sums += torch.stack([errors.isnan().sum(1), errors.square().nansum(1)], 1)
        stretch = max(1, (self.plan.work - self._warmup) // _READINGS)
        for some in readings[..., 1].split(stretch, 1):
            state.temperatures.add(some.mean(1).tolist())
        before = state.steps - self._warmup - trail.shape[1]
        kept = trail[:, thin - 1 - before % thin :: thin]
        indices = list(range(before // thin, before // thin + kept.shape[1]))
        labels = [chain for chain in chains for _ in indices], indices * len(chains)
        return Draws(kept.flatten(0, 1), *labels) if indices else None

    def _turn(self, velocity: Tensor, force: Tensor, step_size: Tensor) -> tuple[Tensor, Tensor]:
        """In terms of z = exp(-delta), which cannot overflow."""
        freedom, strength = self.problem.size - 1, force.norm(dim=1, keepdim=True) + 1e-20
        along = precise((velocity * force).sum(1, keepdim=True) / strength)
        delta = precise(strength * step_size) / (2 * freedom)
        z = (-delta).exp()
        length = 1 + along + (1 - along) * z * z
        towards = (1 - z) * (1 + z + along * (1 - z)) / (length * strength)
        turned = (velocity * (2 * z / length).float()).addcmul_(force, towards.float())
        return turned, freedom * (delta + (length / 2).log())

    def _blur(self, state: MclmcState) -> Tensor:
        """The velocity is forgotten over about the prior's width, or over 1,000 steps."""
        width = (self._variances / state.scale.square()).sum(1, keepdim=True).sqrt()
        share = (state.step_size / width).clamp(1 / _MOST_STEPS_TO_FORGET, 1)
        return ((2 * share).expm1() / self.problem.size).sqrt()

    def _tune(self, state: MclmcState, errors: Tensor) -> None:
        excess = (errors / self._deviation).square().nan_to_num(math.inf).clamp(max=_MOST_EXCESS)
        excess = excess.mean(1, keepdim=True).float()
        if state.steps > self._warmup:
            # Slowly, but never frozen: a network's chain keeps drifting into stiffer parts.
            change = (1 - excess) * errors.shape[1] * _LATE_GAIN
        elif state.since_rescaling < _QUICK_STEPS:
            change = -excess.log() / 6  # the error grows as the step's cube
        else:
            change = (1 - excess) * (0.1 if state.steps < _RESCALINGS[-1] * self._warmup else 0.04)
        state.step_size = state.step_size * change.clamp(-0.5, 0.5).exp()
        state.since_rescaling += errors.shape[1]
        if state.steps in self._rescalings(state):
            # In equilibrium, a gradient's mean square is the curvature along its coordinate.
            scale = (state.squares / state.since_rescaling).maximum(1 / self._variances).rsqrt()
            shrinking = (state.scale / scale).square().mean(1, keepdim=True).sqrt()
            state.scale, state.step_size = scale, state.step_size * shrinking.clamp(max=3)
            state.squares, state.since_rescaling = torch.zeros_like(scale), 0

    def snapshot(self, state: MclmcState) -> Draws:
        return Draws.one_per_chain(state.theta, 0)

    def report(self, state: MclmcState) -> Report:
        steps, (blow_ups, errors) = self.plan.work - self._warmup, state.sums.sum(0).tolist()
        metrics = {
            "step_size": state.step_size.mean().item(),
            "energy_variance": errors / (steps * state.theta.numel()),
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
        return self.arrival.reported(state.climb, report, "method.budget")
