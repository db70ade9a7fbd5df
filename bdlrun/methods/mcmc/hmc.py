"""Hamiltonian Monte Carlo on the full data (Neal 2011). It targets the exact posterior.

An iteration draws a momentum p ~ N(0, M), follows the energy

    H(theta, p) = -log p(theta | D) + p' M^-1 p / 2

by L leapfrog steps of the size epsilon, and accepts their end by the Metropolis rule. Each chain's
epsilon and diagonal M are tuned in the warm-up, by `adaptation/hmc_tuning.py`, and L by
`adaptation/trajectory_length.py`. For a small MLP on the CPU, a kernel takes the place of
`leapfrog`: see `whole_steps.py`.
"""

import copy
import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bdlrun import checks
from bdlrun.backends.gradients import Point, PosteriorGradients
from bdlrun.checks import Count, at_least, one_of, positive, proper_share, setting, share
from bdlrun.core.devices import precise, sharing_cores
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.errors import NonFiniteError
from bdlrun.methods.adaptation import curvature
from bdlrun.methods.adaptation.arrival import ArrivingMethod, Climb, Climber, share_of_warmup
from bdlrun.methods.adaptation.curvature import along, from_axes
from bdlrun.methods.adaptation.hmc_tuning import HmcTuning, mass_windows
from bdlrun.methods.adaptation.trajectory_length import PARTS, PROBE_ROWS, TrajectoryLength
from bdlrun.methods.base import Draws, Plan, Report, Step
from bdlrun.methods.mcmc import hmc_starts
from bdlrun.methods.mcmc.particles import Populations
from bdlrun.methods.mcmc.whole_steps import RepeatedLeapfrog
from bdlrun.methods.tempering import TemperedMethod

_DIVERGENT_ENERGY_ERROR = 1000.0
# Each trajectory's epsilon varies by this share, so that a chain can leave a stiff region.
_STEP_JITTER = 0.2
_STUCK_ACCEPTANCE = 0.2
_FEWEST_ITERATIONS = 100
_LEAST_LOSS = 1e-15
# Stands in for a tuned length where a cost must be known beforehand.
USUAL_STEPS = 60


def _auto_or_count(key: str, value: Any) -> None:
    is_valid = value == "auto" or (isinstance(value, int | np.integer) and value > 0)
    checks.require(bool(is_valid), key, value, "auto, or a whole number above 0")


def leapfrog(
    theta: Tensor,
    p: Tensor,
    epsilon: Tensor,
    M_inv: Tensor,
    gradient: Callable[[Tensor], Tensor],
    axes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A step within a trajectory, where two half steps of the momentum join into a whole one.

    `Transition` takes the first and the last half step. The `gradient` is Neal's -dU/dq. With
    `axes`, p and M are given along those.
    """
    p = p + epsilon * along(axes, gradient(theta))
    theta = theta + from_axes(axes, epsilon * M_inv * p)
    return theta, p


def hamiltonian(point: Point, p: Tensor, M_inv: Tensor) -> Tensor:
    return -point.log_density + (M_inv * precise(p).square()).sum(1) / 2


def acceptance_probability(delta_H: Tensor) -> Tensor:
    """min(1, exp(-delta H)). A trajectory that overflowed is rejected."""
    return torch.where(delta_H.isfinite(), (-delta_H).clamp(max=0).exp(), 0)


class Transition:
    """One iteration of a batch of chains. SMC moves its particles by it too."""

    def __init__(self, gradients: PosteriorGradients) -> None:
        self._gradients, self._leapfrog_steps = gradients, RepeatedLeapfrog(gradients, leapfrog)

    def __call__(
        self,
        start: Point,
        z: Tensor,
        u: Tensor,
        epsilon: Tensor,
        M_inv: Tensor,
        L: int,
        beta: float = 1.0,
        axes: Tensor | None = None,
        watch: Callable[[Tensor], None] | None = None,
    ) -> tuple[Point, Tensor, Tensor]:
        """For z ~ N(0, I) and a uniform u: the next point, its acceptance probability and delta H.

        `beta` is the power of the likelihood. The end's momentum is dropped, so it is not negated.
        `watch` gets the position after the trajectory's first part.
        """
        p_start = z / M_inv.sqrt()
        p = p_start + epsilon / 2 * along(axes, start.gradient)
        theta, taken = start.theta + from_axes(axes, epsilon * M_inv * p), 1
        if watch:
            taken = max(1, round(L / PARTS))
            theta, p = self._leapfrog_steps(theta, p, epsilon, M_inv, beta, taken - 1, axes)
            watch(theta)
        theta, p = self._leapfrog_steps(theta, p, epsilon, M_inv, beta, L - taken, axes)
        end = Point(theta, *self._gradients(theta, beta=beta))
        p = p + epsilon / 2 * along(axes, end.gradient)

        delta_H = hamiltonian(end, p, M_inv) - hamiltonian(start, p_start, M_inv)
        probability = acceptance_probability(delta_H)
        return end.where(u < probability, start), probability, delta_H


@dataclass
class HmcState:
    # Below 0 while the start is being found.
    iteration: int
    point: Point
    tuning: HmcTuning
    # Counts for each chain, after the warm-up.
    accepted: Tensor
    divergent: Tensor
    non_finite: Tensor
    climb: Climb
    particles: Populations | None = None


@dataclass(kw_only=True)
class HMC(ArrivingMethod[HmcState], TemperedMethod[HmcState]):
    """Hamiltonian Monte Carlo, with full gradients and an accept/reject step.

    Args:
        iterations: Trajectories of each chain, warm-up included. None is 500.
        warmup: How many of them tune the chain, and give no draw. None is a quarter.
        chains: How many chains run side by side.
        leapfrog_steps: The mean length of a trajectory, L. `auto` tunes it in the warm-up, and
            also finds the axes of a small linear model's mass.
        max_leapfrog_steps: The most that `auto` takes.
        jitter: The share by which a trajectory's length varies around that.
        step_size: The epsilon at which tuning starts, if there is no climb.
        target_acceptance: The acceptance rate that tuning aims at.
        adapt_mass: False keeps M the identity.
        start: What comes before the warm-up. `init` is the climb from an initialisation,
            `optimised` a long run of Rprop, and `smc` a small SMC for each chain.
        compile: Whether to compile its steps. None does so if the run is long enough to repay it.
    """

    iterations: Count = setting(None, positive)
    warmup: Count = setting(None, at_least, 0)
    chains: int = setting(4, positive)
    leapfrog_steps: Any = setting("auto", _auto_or_count)
    max_leapfrog_steps: int = setting(1024, positive)
    jitter: float = setting(0.5, share)
    step_size: float = setting(1e-3, positive)
    target_acceptance: float = setting(0.8, proper_share)
    adapt_mass: bool = True
    start: str = setting("init", one_of, ("init", "optimised", "smc"))
    compile: bool | None = None

    # The same class holds `reference_hmc`, so the messages name the keys without a group.
    prefix = ""
    kind = "hmc"
    title = "Hamiltonian Monte Carlo"
    version = 2
    length_key = "iterations"
    needs_float32 = True
    amount_keys = ("iterations", "warmup", "chains", "start", "arrival", "compile")
    inherited_keys = ("arrival",)
    summed_metrics = ("divergences", "non_finite_proposals", "arrival_passes")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_length(iterations=500)
        if self.warmup is None:
            self.warmup = self.iterations // 4
        checks.leaves_a_draw("iterations", self.iterations, "warmup", self.warmup)

    @property
    def is_tuned(self) -> bool:
        return self.leapfrog_steps == "auto"

    @property
    def expected_steps(self) -> int:
        return min(USUAL_STEPS, self.max_leapfrog_steps) if self.is_tuned else self.leapfrog_steps

    @property
    def passes(self) -> int:
        """As expected, since the trajectories' lengths are random."""
        start = hmc_starts.passes(self.start, self._effort, self.expected_steps)
        return self.chains * (start + self.iterations * self.expected_steps)

    @property
    def _effort(self) -> int:
        """Of the start. Tuned trajectories grow long enough to finish a rougher one."""
        return math.ceil(self.warmup / 4) if self.is_tuned else self.warmup

    def with_open_length(self) -> Self:
        """If no `iterations` were given, a copy in which they are None again."""
        if self._as_given["iterations"] is not None:
            return self
        own = copy.copy(self)
        vars(own).update({key: self._as_given[key] for key in ("iterations", "warmup", "arrival")})
        return own

    @classmethod
    def keys_for_budget(cls, given: Mapping[str, Any], passes: int) -> dict[str, Any]:
        """A small budget gets fewer chains, and then shorter trajectories, before fewer of them.

        Their length is fixed, or the cost could not be.
        """
        wanted = USUAL_STEPS if given["leapfrog_steps"] == "auto" else given["leapfrog_steps"]
        steps = max(1, min(wanted, passes // _FEWEST_ITERATIONS))
        chains = max(1, min(given["chains"], passes // (steps * _FEWEST_ITERATIONS)))
        keys: dict[str, Any] = {"warmup": None, "chains": chains, "leapfrog_steps": steps}

        def cost(iterations: int) -> int:
            return HMC(iterations=iterations, start=given["start"], **keys).passes

        return keys | {"iterations": max(1, bisect_right(range(1, passes + 1), passes, key=cost))}

    def prepare(self) -> Plan:
        # The other starts are meant to be unlike a climb from the initialisation.
        mode = self.arrival if self.start == "init" else "none"
        self.climber = Climber(
            self.problem, mode, share_of_warmup(self.warmup) * self.expected_steps
        )
        self.gradients = self.problem.full_gradients(self.chains)
        passes = self.passes
        repeated = self.gradients.repeated(
            passes // self.chains, passes * self.problem.rows, self.compile
        )
        self._transition = Transition(repeated)
        self._probes = self.problem.some_rows(PROBE_ROWS) if self.is_tuned else None
        steps = {"init": 0, "optimised": 1, "smc": hmc_starts.stages(self._effort)}
        self._start_steps = steps[self.start]
        return Plan(
            chains=self.chains,
            draws_per_chain=self.iterations - self.warmup,
            work=self._start_steps + self.iterations,
            unit="iteration",
            is_mcmc=True,
            execution=repeated.route.description,
            shorten_with="method.iterations, method.leapfrog_steps, method.chains",
        )

    def init(self) -> HmcState:
        theta = self.problem.initial(self.seed, range(self.chains))
        tuning = HmcTuning.at(theta, self.step_size)
        if self._probes:
            tuning.length = TrajectoryLength.first(len(self._probes[0]), self.max_leapfrog_steps)
        return HmcState(
            iteration=-self._start_steps,
            point=Point(theta, *self.gradients(theta)),
            tuning=tuning,
            accepted=torch.zeros_like(tuning.step_size),
            divergent=torch.zeros_like(tuning.step_size),
            non_finite=torch.zeros_like(tuning.step_size),
            climb=Climb(),
            particles=hmc_starts.from_prior(self.problem, self.seed, self.chains)
            if self.start == "smc"
            else None,
        )

    def step(self, state: HmcState) -> tuple[HmcState, Step]:
        if state.iteration < 0:
            self._find_start(state)
            return state, Step()
        if self.climber.is_due(state.climb):
            self._climb(state)
            return state, Step(work=state.iteration)
        if state.iteration == 0 and not state.point.log_density.isfinite().all():
            raise NonFiniteError(
                "The log-posterior is not finite at HMC's start. Standardise the data."
            )
        tuning, is_warm = state.tuning, state.iteration >= self.warmup
        if not is_warm and state.iteration == self._axes_at(state):
            rng = derive(self.seed, "axes")
            found = curvature.measure(self.gradients, state.point.theta, rng, find_axes=True)
            tuning.axes = found.axes
            tuning.restart_with(found.variances)
        L, z, u, step_factor = self._random_numbers(state.iteration, self._steps(state))
        epsilon, fits = (tuning.step_size * step_factor).float()[:, None], list[Tensor]()
        watch = partial(self._probe, fits) if tuning.length and not is_warm else None
        with sharing_cores(self.gradients.route.has_own_threads):
            if watch:
                watch(state.point.theta)
            state.point, probability, delta_H = self._transition(
                state.point, z, u, epsilon, tuning.inverse_mass, L, axes=tuning.axes, watch=watch
            )
        if tuning.length and fits:
            tuning.length.update(fits[0], fits[1], probability, self.max_leapfrog_steps)

        draws = None
        if not is_warm:
            warmup = range(self._skipped(state), self.warmup)
            shortfall = self.target_acceptance - probability
            state.tuning.update(state.iteration, warmup, shortfall, state.point, self.adapt_mass)
        else:
            state.accepted += u < probability
            state.divergent += (diverging := ~(delta_H.abs() < _DIVERGENT_ENERGY_ERROR))
            state.non_finite += ~delta_H.isfinite()
            draws = Draws.one_per_chain(state.point.theta, state.iteration - self.warmup)
            statistics = {
                "lp": state.point.log_density,
                "acceptance_rate": probability,
                "diverging": diverging,
                "step_size": epsilon[:, 0],
                "n_steps": torch.full((self.chains,), L),
            }
            draws = replace(draws, statistics=statistics)
        state.iteration += 1
        status = {"accept": probability.mean().item(), "step": state.tuning.step_size.mean().item()}
        return state, Step(draws=draws, status=status)

    def _steps(self, state: HmcState) -> int:
        length = state.tuning.length
        return length.steps(state.iteration >= self.warmup) if length else self.leapfrog_steps

    @torch.no_grad()
    def _probe(self, fits: list[Tensor], theta: Tensor) -> None:
        assert self._probes is not None
        problem, (inputs, targets) = self.problem, self._probes
        likelihood, outputs = problem.likelihood, problem.network.outputs(theta, inputs)
        if likelihood.of_one_target.task != "classification":
            fits.append(likelihood.log_prob(outputs, targets))
        else:  # a row that is sure of its class is near 0 but for rare spikes
            losses = -likelihood.log_prob(precise(outputs), targets)
            fits.append(losses.clamp(min=_LEAST_LOSS).log())

    def _axes_at(self, state: HmcState) -> int | None:
        """The iteration at which a small linear model is measured: when the chains have settled."""
        if not (
            self.is_tuned and self.adapt_mass and curvature.is_small_linear_model(self.problem)
        ):
            return None
        windows = mass_windows(self._skipped(state), self.warmup)
        return windows[0].start if windows else None

    def _random_numbers(self, iteration: int, mean: int) -> tuple[int, Tensor, Tensor, Tensor]:
        """L, which the chains share so that they move as one batch; z, u and epsilon's factor."""
        spread, device = int(self.jitter * mean), self.problem.device
        L = derive(self.seed, "leaps", iteration).integers(mean - spread, mean + spread + 1)
        generators = [derive(self.seed, "hmc", c, iteration) for c in range(self.chains)]
        z = np.stack([rng.standard_normal(self.problem.size, np.float32) for rng in generators])
        uniforms = np.stack([rng.random(2, np.float32) for rng in generators], axis=1)
        v, u = torch.from_numpy(uniforms).to(device)
        return int(L), torch.from_numpy(z).to(device), u, 1 + _STEP_JITTER * (2 * v - 1)

    def _climb(self, state: HmcState) -> None:
        theta = state.point.theta
        self.climber.advance(state.climb, theta, self.gradients)
        if state.climb.is_over:
            state.point = Point(theta, *self.gradients(theta))
            state.iteration = self._skipped(state)
            if self.adapt_mass:
                state.tuning.restart_with(self.climber.variances(state.climb))

    def _skipped(self, state: HmcState) -> int:
        """The iterations of the warm-up that paid for the climb."""
        return math.ceil(self.climber.charged(state.climb) / self.expected_steps)

    def _find_start(self, state: HmcState) -> None:
        if state.particles is None:
            theta = hmc_starts.optimised(self.gradients, state.point.theta, self._effort)
        else:
            theta = hmc_starts.temper(
                state.particles,
                self.gradients,
                self._transition,
                self.seed,
                -state.iteration,
                self.expected_steps,
            )
        state.iteration += 1
        if state.iteration == 0:
            state.point, state.particles = Point(theta, *self.gradients(theta)), None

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
            for c, step in enumerate(state.tuning.step_size.tolist())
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
        metrics |= {"leapfrog_steps": self._steps(state)} if self.is_tuned else {}
        report = Report(metrics=metrics, tables={"chains": table}, warnings=warnings)
        return self.climber.reported(state.climb, report, "method.iterations")
