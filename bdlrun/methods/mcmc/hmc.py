"""Hamiltonian Monte Carlo on the full data (Neal 2011). It targets the exact posterior.

The leapfrog step and the Metropolis rule are in `hmc_transition.py`, since SMC moves by them too.
In the warm-up, `adaptation/hmc_tuning.py` tunes each chain's step size epsilon and its diagonal
mass matrix, and `adaptation/trajectory_length.py` tunes the number L of leapfrog steps.
"""

import copy
import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bdlrun import checks
from bdlrun.backends.gradients import Point
from bdlrun.checks import Count, at_least, fraction, one_of, positive, proper_fraction, setting
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.errors import NonFiniteError
from bdlrun.methods.adaptation import curvature
from bdlrun.methods.adaptation.hmc_tuning import HmcTuning, mass_windows
from bdlrun.methods.adaptation.trajectory_length import PROBE_ROWS, TrajectoryLength, row_fits
from bdlrun.methods.base import Draws, Phase, Plan, Report, Step
from bdlrun.methods.mcmc import hmc_starts
from bdlrun.methods.mcmc.hmc_transition import Transition
from bdlrun.methods.mcmc.particles import Populations
from bdlrun.methods.warm_start import WarmStartedMethod, WarmStartState, part_of_warmup

# A trajectory whose energy error is larger than this has diverged, as in Stan.
_DIVERGENT_ENERGY_ERROR = 1000.0
# Each trajectory's epsilon varies by this fraction, so that a chain can leave a stiff region.
_STEP_JITTER = 0.2
# A chain that accepts a smaller fraction of its trajectories is reported as stuck.
_STUCK_ACCEPTANCE = 0.2
# A small budget gives up chains and leapfrog steps before it gives up these iterations.
_FEWEST_ITERATIONS = 100
# This stands in for a tuned number of leapfrog steps, where a cost must be known beforehand.
_USUAL_STEPS = 60


def _auto_or_count(key: str, value: Any) -> None:
    is_valid = value == "auto" or (isinstance(value, int | np.integer) and value > 0)
    checks.require(bool(is_valid), key, value, "auto, or a whole number above 0")


@dataclass
class HmcState:
    # This is below 0 while one of the starts of `hmc_starts.py` is being found.
    iteration: int
    point: Point
    tuning: HmcTuning
    # These count each chain's trajectories after the warm-up.
    accepted: Tensor
    divergent: Tensor
    non_finite: Tensor
    warm_start: WarmStartState
    particles: Populations | None = None

    @property
    def theta(self) -> Tensor:
        return self.point.theta


class _Trajectory(NamedTuple):
    """What happened in one iteration. The tensors have a value for each chain."""

    steps: int
    epsilon: Tensor
    probability: Tensor
    is_accepted: Tensor
    energy_error: Tensor


@dataclass(kw_only=True)
class HMC(WarmStartedMethod[HmcState]):
    """Hamiltonian Monte Carlo, with full gradients and an accept/reject step.

    Args:
        iterations: Trajectories of each chain, warm-up included. None is 500.
        warmup: How many of them tune the chain, and give no draw. None is a quarter.
        chains: How many chains run side by side.
        leapfrog_steps: The mean length of a trajectory, L. `auto` tunes it in the warm-up, and
            also finds the axes of a small linear model's mass matrix.
        max_leapfrog_steps: The most that `auto` takes.
        jitter: The fraction by which a trajectory's length varies around that.
        step_size: The epsilon at which tuning starts, if there is no warm start.
        target_acceptance: The acceptance rate that tuning aims at.
        adapt_mass: False keeps the mass matrix the identity.
        start: What comes before the warm-up. `init` is the warm start from an initialisation,
            `optimised` a long run of Rprop, and `smc` a small SMC for each chain.
        temperature: It aims at the posterior to the power 1 / temperature.
        compile: Whether to compile its steps. None does so if the run is long enough to repay it.
    """

    iterations: Count = setting(None, positive)
    warmup: Count = setting(None, at_least, 0)
    chains: int = setting(4, positive)
    leapfrog_steps: Any = setting("auto", _auto_or_count)
    max_leapfrog_steps: int = setting(1024, positive)
    jitter: float = setting(0.5, fraction)
    step_size: float = setting(1e-3, positive)
    target_acceptance: float = setting(0.8, proper_fraction)
    adapt_mass: bool = True
    start: str = setting("init", one_of, ("init", "optimised", "smc"))
    temperature: float = setting(1.0, positive)
    compile: bool | None = None

    # The same class holds `reference_hmc`, so a refused value is named without its group.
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
        """Whether the length of the trajectories is tuned."""
        return self.leapfrog_steps == "auto"

    @property
    def expected_steps(self) -> int:
        return min(_USUAL_STEPS, self.max_leapfrog_steps) if self.is_tuned else self.leapfrog_steps

    @property
    def passes(self) -> int:
        """The expected cost of the run. The lengths of its trajectories are random."""
        start = hmc_starts.passes(self.start, self._start_effort, self.expected_steps)
        return self.chains * (start + self.iterations * self.expected_steps)

    @property
    def _start_effort(self) -> int:
        """A start grows with the warm-up. Tuned trajectories can finish a rougher one."""
        return math.ceil(self.warmup / 4) if self.is_tuned else self.warmup

    def with_open_length(self) -> Self:
        """If no `iterations` were given, a copy in which they are None again."""
        if self._as_given["iterations"] is not None:
            return self
        opened = copy.copy(self)
        for key in ("iterations", "warmup", "arrival"):
            setattr(opened, key, self._as_given[key])
        return opened

    @classmethod
    def keys_for_budget(cls, given: Mapping[str, Any], passes: int) -> dict[str, Any]:
        """A small budget gets fewer chains, and then shorter trajectories, before fewer of them.

        Their length is not tuned, since the cost could then not be kept.
        """
        wanted = _USUAL_STEPS if given["leapfrog_steps"] == "auto" else given["leapfrog_steps"]
        steps = max(1, min(wanted, passes // _FEWEST_ITERATIONS))
        chains = max(1, min(given["chains"], passes // (steps * _FEWEST_ITERATIONS)))
        keys: dict[str, Any] = {"warmup": None, "chains": chains, "leapfrog_steps": steps}

        def cost(iterations: int) -> int:
            return HMC(iterations=iterations, start=given["start"], **keys).passes

        return keys | {"iterations": max(1, bisect_right(range(1, passes + 1), passes, key=cost))}

    def prepare(self) -> Plan:
        # The other starts are meant to be unlike a warm start from the initialisation.
        allowance = part_of_warmup(self.warmup) * self.expected_steps
        self.warm_start = self.plan_warm_start(allowance, is_wanted=self.start == "init")
        self.gradients = self.problem.full_gradients(self.chains)
        repeated = self.gradients.repeated(
            self.passes // self.chains, self.passes * self.problem.rows, self.compile
        )
        self.transition = Transition(repeated)
        self._probe_rows = cache(self.problem.some_rows)
        steps = {"init": 0, "optimised": 1, "smc": hmc_starts.stages(self._start_effort)}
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
        theta, particles = self.problem.initial(self.seed, range(self.chains)), None
        tuning = HmcTuning.at(theta, self.step_size)
        if self.is_tuned:
            rows = len(self._probe_rows(PROBE_ROWS)[0])
            tuning.length = TrajectoryLength.first(rows, self.max_leapfrog_steps)
        if self.start == "smc":
            particles = hmc_starts.from_prior(self.problem, self.seed, self.chains)
        return HmcState(
            iteration=-self._start_steps,
            point=self._point_at(theta),
            tuning=tuning,
            accepted=torch.zeros_like(tuning.step_size),
            divergent=torch.zeros_like(tuning.step_size),
            non_finite=torch.zeros_like(tuning.step_size),
            warm_start=WarmStartState(),
            particles=particles,
        )

    def phases(self) -> list[Phase[HmcState]]:
        return [
            Phase("start", self._find_start, lambda state: state.iteration >= 0),
            self.warm_start.phase(self.gradients, finish=self._leave_warm_start),
            Phase("warm-up", self._warm_up, self._is_warm, backend=self.gradients),
            Phase("sampling", self._sample, backend=self.gradients),
        ]

    def work_done(self, state: HmcState) -> int:
        return self._start_steps + state.iteration

    def _is_warm(self, state: HmcState) -> bool:
        return state.iteration >= self.warmup

    def _find_start(self, state: HmcState) -> Step:
        if state.particles is None:
            theta = hmc_starts.optimised(self.gradients, state.theta, self._start_effort)
        else:
            theta = hmc_starts.temper(
                state.particles,
                self.gradients,
                self.transition,
                self.seed,
                -state.iteration,
                self.expected_steps,
            )
        state.iteration += 1
        if state.iteration == 0:
            state.point, state.particles = self._point_at(theta), None
        return Step()

    def _leave_warm_start(self, state: HmcState) -> None:
        state.point = self._point_at(state.theta)
        state.iteration = self._warmup_iterations(state).start
        if self.adapt_mass:
            state.tuning.restart_with(self.warm_start.variances(state.warm_start))

    def _warm_up(self, state: HmcState) -> Step:
        tuning, warmup = state.tuning, self._warmup_iterations(state)
        if self._measures_axes(state.iteration, warmup):
            rng = derive(self.seed, "axes")
            measured = curvature.measure(self.gradients, state.theta, rng, find_axes=True)
            tuning.axes = measured.axes
            tuning.restart_with(measured.variances)
        fits: list[Tensor] = []

        def probe(theta: Tensor) -> None:
            assert tuning.length
            rows = self._probe_rows(len(tuning.length.mean))
            fits.append(row_fits(self.problem, theta, *rows))

        trajectory = self._move(state, probe if tuning.length else None)
        if tuning.length:
            tuning.length.update(fits[0], fits[1], trajectory.probability, self.max_leapfrog_steps)
        shortfall = self.target_acceptance - trajectory.probability
        tuning.update(state.iteration, warmup, shortfall, state.point, self.adapt_mass)
        return self._end_iteration(state, trajectory)

    def _sample(self, state: HmcState) -> Step:
        trajectory = self._move(state)
        diverging = ~(trajectory.energy_error.abs() < _DIVERGENT_ENERGY_ERROR)
        state.accepted += trajectory.is_accepted
        state.divergent += diverging
        state.non_finite += ~trajectory.energy_error.isfinite()
        statistics = {
            "lp": state.point.log_density,
            "acceptance_rate": trajectory.probability,
            "diverging": diverging,
            "step_size": trajectory.epsilon,
            "n_steps": torch.full((self.chains,), trajectory.steps),
        }
        draws = Draws.one_per_chain(state.theta, state.iteration - self.warmup)
        return self._end_iteration(state, trajectory, replace(draws, statistics=statistics))

    def _move(self, state: HmcState, probe: Callable[[Tensor], None] | None = None) -> _Trajectory:
        """Takes every chain through one trajectory."""
        if state.iteration == 0 and not state.point.log_density.isfinite().all():
            raise NonFiniteError(
                "The log-posterior is not finite at HMC's start. Standardise the data."
            )
        tuning = state.tuning
        L, z, u, step_factor = self._random_numbers(state.iteration, self._mean_steps(state))
        epsilon = (tuning.step_size * step_factor).float()
        state.point, probability, delta_H = self.transition(
            state.point, z, u, epsilon[:, None], tuning.inverse_mass, L, 1.0, tuning.axes, probe
        )
        return _Trajectory(L, epsilon, probability, u < probability, delta_H)

    def _end_iteration(
        self, state: HmcState, trajectory: _Trajectory, draws: Draws | None = None
    ) -> Step:
        state.iteration += 1
        status = {
            "accept": trajectory.probability.mean().item(),
            "step": state.tuning.step_size.mean().item(),
        }
        return Step(draws=draws, status=status)

    def _point_at(self, theta: Tensor) -> Point:
        return Point(theta, *self.gradients(theta))

    def _mean_steps(self, state: HmcState) -> int:
        length = state.tuning.length
        return length.steps(self._is_warm(state)) if length else self.leapfrog_steps

    def _warmup_iterations(self, state: HmcState) -> range:
        """The iterations of the warm-up, without the first ones that paid for the warm start."""
        skipped = math.ceil(self.warm_start.charged(state.warm_start) / self.expected_steps)
        return range(skipped, self.warmup)

    def _measures_axes(self, iteration: int, warmup: range) -> bool:
        """A small linear model's axes are measured when the first window of the mass opens."""
        is_wanted = self.is_tuned and self.adapt_mass
        if not (is_wanted and curvature.is_small_linear_model(self.problem)):
            return False
        windows = mass_windows(warmup)
        return bool(windows) and iteration == windows[0].start

    def _random_numbers(self, iteration: int, mean: int) -> tuple[int, Tensor, Tensor, Tensor]:
        """Returns L, z, u and a factor for epsilon. The chains share L, to move as one batch."""
        spread, device = int(self.jitter * mean), self.problem.device
        L = derive(self.seed, "leaps", iteration).integers(mean - spread, mean + spread + 1)
        generators = [derive(self.seed, "hmc", chain, iteration) for chain in range(self.chains)]
        z = np.stack([rng.standard_normal(self.problem.size, np.float32) for rng in generators])
        uniforms = np.stack([rng.random(2, np.float32) for rng in generators], axis=1)
        jitter, u = torch.from_numpy(uniforms).to(device)
        return int(L), torch.from_numpy(z).to(device), u, 1 + _STEP_JITTER * (2 * jitter - 1)

    def snapshot(self, state: HmcState) -> Draws:
        return Draws.one_per_chain(state.theta, 0)

    def report(self, state: HmcState) -> Report:
        draws = self.plan.draws_per_chain
        rates, divergent = (state.accepted / draws).tolist(), state.divergent.int().tolist()
        table = [
            {
                "chain": chain,
                "step_size": step_size,
                "acceptance_rate": rates[chain],
                "divergences": divergent[chain],
            }
            for chain, step_size in enumerate(state.tuning.step_size.tolist())
        ]
        warnings = []
        if sum(divergent):
            text = (
                f"{sum(divergent)} of {draws * len(rates)} HMC trajectories diverged, so stiff "
                "parts of the posterior may be missed. Raise method.target_acceptance or "
                "method.warmup."
            )
            warnings.append(Remark("divergences", text))
        if stuck := [str(chain) for chain, rate in enumerate(rates) if rate < _STUCK_ACCEPTANCE]:
            text = (
                f"HMC chain {', '.join(stuck)} accepted under {_STUCK_ACCEPTANCE:.0%} of its "
                "trajectories and is all but stuck. Raise method.warmup or "
                "method.target_acceptance."
            )
            warnings.append(Remark("stuck_chains", text))
        metrics = {
            "acceptance_rate": float(np.mean(rates)),
            "divergences": sum(divergent),
            "non_finite_proposals": int(state.non_finite.sum()),
        }
        if self.is_tuned:
            metrics["leapfrog_steps"] = self._mean_steps(state)
        report = Report(metrics=metrics, tables={"chains": table}, warnings=warnings)
        return self.warm_start.reported(state.warm_start, report, "method.iterations")
