"""Hamiltonian Monte Carlo on the full data (Neal 2011). It targets the exact posterior.

An iteration draws a momentum p ~ N(0, M), and follows the energy

    H = -log p(theta | D) + p' M^-1 p / 2

by leapfrog steps. Their end is accepted with probability min(1, exp(H(start) - H(end))). The step
size and the diagonal M are tuned in the warm-up, for each chain on its own.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bdlrun.errors import NonFiniteError
from bdlrun.methods import hmc_starts
from bdlrun.methods.arrival import Arrival, Climb, share_of_warmup
from bdlrun.methods.base import Draws, Method, Plan, Problem, Remark, Report, Step, Tensor, torch
from bdlrun.methods.particles import Populations
from bdlrun.methods.trajectory import Point, acceptance_probability, follow
from bdlrun.methods.warmup import DualAveraging, MassWindow, mass_windows
from bdlrun.settings import checks
from bdlrun.settings.checks import at_least, positive, proper_share, setting, share
from bdlrun.settings.method import ArrivalSettings, Length
from bdlrun.support.devices import precise, sharing_cores
from bdlrun.support.randomness import derive

_DIVERGENT_ENERGY_ERROR = 1000.0
# Now and then a smaller step, so that a chain can leave a region that is stiffer than most.
_STEP_JITTER = 0.2
_STUCK_ACCEPTANCE = 0.2
_FEWEST_ITERATIONS = 100
# Where tuning starts when the climb has given each coordinate a scale.
_STEP_IN_DEVIATIONS = 0.1


@dataclass(kw_only=True)
class HmcSettings(ArrivalSettings):
    # The same class holds `reference_hmc`, so the messages name the keys without a group.
    prefix = ""
    kind: str = "hmc"
    # Trajectories of each chain, warm-up included. Left out, they are 500, and a quarter.
    iterations: Length = setting(None, positive)
    warmup: int | None = setting(None, at_least, 0)
    chains: int = setting(4, positive)
    # A trajectory has this many steps, give or take the share `jitter`.
    leapfrog_steps: int = setting(60, positive)
    jitter: float = setting(0.5, share)
    # Where tuning starts without a climb, and its aim.
    step_size: float = setting(1e-3, positive)
    target_acceptance: float = setting(0.75, proper_share)
    # False keeps M the identity.
    adapt_mass: bool = True
    # Before the warm-up: the climb, a long run of Rprop, or a small SMC for each chain.
    start: str = setting("init", checks.one_of, ("init", "optimised", "smc"))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_length(iterations=500)
        if self.warmup is None:
            self.warmup = self.iterations // 4
        checks.leaves_a_draw("iterations", self.iterations, "warmup", self.warmup)

    @property
    def passes(self) -> int:
        """As expected, since the trajectories' lengths are random."""
        start = hmc_starts.passes(self.start, self.warmup or 0, self.leapfrog_steps)
        return self.chains * (start + self.iterations * self.leapfrog_steps)


@dataclass
class HmcState:
    # Below 0 while the start is being found.
    iteration: int
    point: Point
    step_size: Tensor
    inverse_mass: Tensor
    averaging: DualAveraging
    window: MassWindow
    # Counts per chain, after warm-up.
    accepted: Tensor
    divergent: Tensor
    non_finite: Tensor
    climb: Climb
    particles: Populations | None = None


class Hmc(Method[HmcState]):
    Settings = HmcSettings
    title = "Hamiltonian Monte Carlo"
    version = 2
    length_key = "iterations"
    needs_float32 = True
    amount_keys = ("iterations", "warmup", "chains", "start", "arrival")
    inherited_keys = ("arrival",)
    summed_metrics = ("divergences", "non_finite_proposals", "arrival_passes")
    brief: ClassVar = {"iterations": 2, "leapfrog_steps": 2, "chains": 1, "warmup": 0}
    settings: HmcSettings

    @classmethod
    def keys_for_budget(cls, given: Mapping[str, Any], passes: int) -> dict[str, Any]:
        """A small budget gets fewer chains, and then shorter trajectories, before fewer of them."""
        steps = max(1, min(given["leapfrog_steps"], passes // _FEWEST_ITERATIONS))
        chains = max(1, min(given["chains"], passes // (steps * _FEWEST_ITERATIONS)))
        keys: dict[str, Any] = {"warmup": None, "chains": chains, "leapfrog_steps": steps}

        def cost(iterations: int) -> int:
            return HmcSettings(iterations=iterations, start=given["start"], **keys).passes

        return keys | {"iterations": max(1, bisect_right(range(1, passes + 1), passes, key=cost))}

    def __init__(self, problem: Problem, settings: HmcSettings, seed: int) -> None:
        super().__init__(problem, settings, seed)
        self.warmup = settings.warmup or 0
        # The other starts are meant to be unlike a climb from the initialisation.
        mode = settings.arrival if settings.start == "init" else "none"
        self.arrival = Arrival(
            problem, mode, share_of_warmup(self.warmup) * settings.leapfrog_steps
        )
        self.gradients = problem.full_gradients(settings.chains)
        steps = {"init": 0, "optimised": 1, "smc": hmc_starts.stages(self.warmup)}
        self._start_steps = steps[settings.start]
        self.plan = Plan(
            chains=settings.chains,
            draws_per_chain=settings.iterations - self.warmup,
            work=self._start_steps + settings.iterations,
            unit="iteration",
            is_mcmc=True,
            execution=self.gradients.route.description,
            shorten_with="method.iterations, method.leapfrog_steps, method.chains",
        )

    def init(self) -> HmcState:
        theta = self.problem.initial(self.seed, range(self.settings.chains))
        point = Point(theta, *self.gradients(theta))
        step_size = precise(theta.new_full((len(theta),), self.settings.step_size))
        return HmcState(
            iteration=-self._start_steps,
            point=point,
            step_size=step_size,
            inverse_mass=torch.ones_like(theta),
            averaging=DualAveraging.around(step_size),
            window=MassWindow.empty(theta),
            accepted=torch.zeros_like(step_size),
            divergent=torch.zeros_like(step_size),
            non_finite=torch.zeros_like(step_size),
            climb=Climb(),
            particles=hmc_starts.from_prior(self.problem, self.seed, len(theta))
            if self.settings.start == "smc"
            else None,
        )

    def step(self, state: HmcState) -> tuple[HmcState, Step]:
        if state.iteration < 0:
            self._start(state)
            return state, Step(work=1)
        if self.arrival.is_due(state.climb):
            self._climb(state)
            return state, Step(work=state.iteration)
        if state.iteration == 0 and not state.point.log_density.isfinite().all():
            raise NonFiniteError(
                "The log-posterior is not finite at HMC's start. Standardise the data."
            )
        steps, noise, step_factor, uniform = self._random_numbers(state.iteration)
        step_size = (state.step_size * step_factor).float()[:, None]
        with sharing_cores(self.gradients.route.has_own_threads):
            end, error = follow(
                self.gradients, state.point, noise, step_size, state.inverse_mass, steps
            )
        probability = acceptance_probability(error)
        accepted = uniform < probability
        state.point = end.where(accepted, state.point)

        draws = None
        if state.iteration < self.warmup:
            self._tune(state, probability)
        else:
            state.accepted += accepted
            state.divergent += (diverging := ~(error.abs() < _DIVERGENT_ENERGY_ERROR))
            state.non_finite += ~error.isfinite()
            draws = Draws.one_per_chain(state.point.theta, state.iteration - self.warmup)
            statistics = {
                "lp": state.point.log_density,
                "acceptance_rate": probability,
                "diverging": diverging,
                "step_size": step_size[:, 0],
                "n_steps": torch.full((len(accepted),), steps),
            }
            draws = replace(draws, statistics=statistics)
        state.iteration += 1
        status = {"accept": probability.mean().item(), "step": state.step_size.mean().item()}
        return state, Step(work=1, draws=draws, status=status)

    def snapshot(self, state: HmcState) -> Draws:
        return Draws.one_per_chain(state.point.theta, 0)

    def report(self, state: HmcState) -> Report:
        draws = self.plan.draws_per_chain
        rates, divergent = (state.accepted / draws).tolist(), state.divergent.int().tolist()
        table = [
            {
                "chain": c,
                "step_size": step,
                "acceptance_rate": rates[c],
                "divergences": divergent[c],
            }
            for c, step in enumerate(state.step_size.tolist())
        ]
        warnings = []
        if sum(divergent):
            warnings.append(
                Remark(
                    "divergences",
                    f"{sum(divergent)} of {draws * len(rates)} HMC trajectories diverged, so stiff "
                    "parts of the posterior may be missed. Raise target_acceptance or warmup.",
                )
            )
        if stuck := [str(c) for c, rate in enumerate(rates) if rate < _STUCK_ACCEPTANCE]:
            warnings.append(
                Remark(
                    "stuck_chains",
                    f"HMC chain {', '.join(stuck)} accepted under {_STUCK_ACCEPTANCE:.0%} of its "
                    "trajectories and is all but stuck. Raise warmup or target_acceptance.",
                )
            )
        metrics = {
            "acceptance_rate": float(np.mean(rates)),
            "divergences": sum(divergent),
            "non_finite_proposals": int(state.non_finite.sum()),
        }
        report = Report(metrics=metrics, tables={"chains": table}, warnings=warnings)
        return self.arrival.reported(state.climb, report, "method.iterations")

    def _climb(self, state: HmcState) -> None:
        theta = state.point.theta
        self.arrival.advance(state.climb, theta, self.gradients)
        if not state.climb.is_over:
            return
        state.point, state.iteration = Point(theta, *self.gradients(theta)), self._skipped(state)
        if self.settings.adapt_mass:
            state.inverse_mass = self.arrival.variances(state.climb)
            state.step_size = torch.full_like(state.step_size, _STEP_IN_DEVIATIONS)
            state.averaging = DualAveraging.around(state.step_size)

    def _skipped(self, state: HmcState) -> int:
        """The iterations of the warm-up that paid for the climb."""
        return math.ceil(self.arrival.charged(state.climb) / self.settings.leapfrog_steps)

    def _start(self, state: HmcState) -> None:
        settings, theta = self.settings, state.point.theta
        if state.particles is None:
            theta = hmc_starts.optimised(self.gradients, theta, self.warmup)
        else:
            left, leaps = -state.iteration, settings.leapfrog_steps
            theta = hmc_starts.temper(state.particles, self.gradients, self.seed, left, leaps)
        state.iteration += 1
        if state.iteration == 0:
            state.point, state.particles = Point(theta, *self.gradients(theta)), None

    def _random_numbers(self, iteration: int) -> tuple[int, Tensor, Tensor, Tensor]:
        """The number of steps, shared so that chains move as one batch; the rest per chain."""
        mean = self.settings.leapfrog_steps
        spread = int(self.settings.jitter * mean)
        steps = derive(self.seed, "leaps", iteration).integers(mean - spread, mean + spread + 1)
        generators = [derive(self.seed, "hmc", c, iteration) for c in range(self.settings.chains)]
        noise = np.stack([rng.standard_normal(self.problem.size, np.float32) for rng in generators])
        uniforms = np.stack([rng.random(2, np.float32) for rng in generators], axis=1)
        jitter, uniform = torch.from_numpy(uniforms).to(self.problem.device)
        step_factor = 1 + _STEP_JITTER * (2 * jitter - 1)
        return int(steps), torch.from_numpy(noise).to(self.problem.device), step_factor, uniform

    def _tune(self, state: HmcState, probability: Tensor) -> None:
        state.step_size = state.averaging.update(self.settings.target_acceptance - probability)
        windows = mass_windows(self._skipped(state), self.warmup)
        window = next((w for w in windows if state.iteration in w), None)
        if window is not None and self.settings.adapt_mass:
            state.window.add(state.point.theta, state.point.gradient)
            if state.iteration == window[-1]:
                inverse_mass = state.window.inverse_mass(state.inverse_mass)
                # Carry the step over at the same typical distance per step.
                rescale = (state.inverse_mass / inverse_mass).log().mean(1).mul(0.5).exp()
                state.step_size = state.averaging.log_average.exp() * rescale
                state.inverse_mass, state.window = inverse_mass, MassWindow.empty(inverse_mass)
                state.averaging = DualAveraging.around(state.step_size)
        if state.iteration == self.warmup - 1:
            state.step_size = state.averaging.log_average.exp()
