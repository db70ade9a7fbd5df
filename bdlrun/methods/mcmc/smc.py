"""Sequential Monte Carlo with adaptive tempering (Del Moral et al. 2006), in independent runs.

Each stage raises the likelihood's power as far as keeps `ess_share` of the effective sample size,
and moves the particles by HMC. The product of the stages' mean weights estimates the evidence. At
the power 1 the weights become numbers of copies, which are moved apart once more. So the draws
weigh the modes by their mass, and count alike.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp

from bdlrun.checks import at_least, positive, proper_fraction, setting
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.errors import UsageError
from bdlrun.methods.base import Draws, Method, Phase, Plan, Report, Step, Table
from bdlrun.methods.mcmc.hmc_transition import Transition
from bdlrun.methods.mcmc.particles import Populations

# If a run's particles descend from fewer draws of the prior than this, modes may have been lost.
_FEW_ANCESTORS = 3
# The runs disagree if the standard deviation of their log-evidences is above this.
_DISAGREEING = 1.0
# A Gaussian proposal is fitted only where there are this many particles for each parameter.
_PARTICLES_FOR_A_PARAMETER = 4
# A particle usually takes about this many gradients. The budget is only a limit, so this is what
# decides whether compiling pays.
_USUAL_GRADIENTS = 1000


@dataclass
class SmcState:
    particles: Populations
    passes: int = 0
    # The power at each stage of the present run, and a row for each run that has ended.
    betas: list[float] = field(default_factory=list)
    runs: Table = field(default_factory=list)


@dataclass(kw_only=True)
class SMC(Method[SmcState]):
    """Sequential Monte Carlo, which also estimates the evidence. It always starts from the prior.

    Args:
        budget: The most gradients on all the training rows, over all particles. The run stops when
            it is done, and fails if these are too few.
        chains: How many independent runs there are.
        particles: How many each run has.
        ess_share: The fraction of the effective sample size that a stage keeps.
        moves: HMC's trajectories at each stage.
        leapfrog_steps: The length of each trajectory.
        jumps: Proposals from a Gaussian at each stage, where there are particles enough to fit one.
        temperature: It aims at the posterior to the power 1 / temperature.
        compile: Whether to compile its steps. None does so if the run is long enough to repay it.
    """

    budget: int = setting(2_000_000, positive)
    chains: int = setting(4, positive)
    particles: int = setting(128, at_least, 2)
    ess_share: float = setting(0.9, proper_fraction)
    moves: int = setting(2, positive)
    leapfrog_steps: int = setting(8, positive)
    jumps: int = setting(4, at_least, 0)
    temperature: float = setting(1.0, positive)
    compile: bool | None = None

    kind = "smc"
    title = "Sequential Monte Carlo"
    version = 2
    tempers_problem = True
    draws_from_prior = True
    needs_float32 = True
    amount_keys = ("budget", "chains", "compile")

    def least_memory(self, parameters: int) -> dict[str, int]:
        return {"method.particles": 4 * 8 * parameters * self.particles}

    def prepare(self) -> Plan:
        self.gradients = self.problem.full_gradients(self.particles)
        passes = min(self.budget, self.chains * self.particles * _USUAL_GRADIENTS)
        repeated = self.gradients.repeated(
            passes // self.particles, passes * self.problem.rows, self.compile
        )
        self._transition = Transition(repeated)
        can_jump = self.particles >= _PARTICLES_FOR_A_PARAMETER * self.problem.size
        self._jumps = self.jumps if can_jump else 0
        self._stage_cost = self.particles * (self.moves * self.leapfrog_steps + 1 + self._jumps)
        if self.budget < self.chains * (self._stage_cost + self.particles):
            raise self._out_of_budget([])
        return Plan(
            chains=self.chains,
            draws_per_chain=self.particles,
            work=self.budget,
            unit="pass",
            execution=repeated.route.description,
            shorten_with="method.particles, method.chains",
        )

    def init(self) -> SmcState:
        return SmcState(self._from_prior(0))

    def _from_prior(self, run: int) -> Populations:
        count = self.particles
        theta = self.problem.from_prior(self.seed, "smc", range(run * count, (run + 1) * count))
        return Populations.at(self.problem, theta, 1)

    def phases(self) -> list[Phase[SmcState]]:
        return [Phase("tempering", self._run_stage)]

    def work_done(self, state: SmcState) -> int:
        """The budget is only a limit, so what is left of it counts as done after the last run."""
        return self.budget if len(state.runs) == self.chains else state.passes

    def _run_stage(self, state: SmcState) -> Step:
        particles, run = state.particles, len(state.runs)
        cost = self._stage_cost + (0 if state.betas else self.particles)
        if state.passes + cost > self.budget * (run + 1) / self.chains:
            raise self._out_of_budget(state.betas)
        if not state.betas:
            particles.measure(self.gradients)
        rng = derive(self.seed, "stage", run, len(state.betas))
        particles.raise_to(self._next_beta(particles), rng)
        acceptance = particles.move(
            self.gradients, self._transition, self.moves, self.leapfrog_steps, rng
        )
        for _ in range(self._jumps):
            particles.jump(self.gradients, rng)
        state.betas.append(particles.beta)
        draws = self._end_run(state) if particles.beta == 1 else None
        state.passes += cost
        status = {"run": run, "beta": particles.beta, "accept": acceptance}
        return Step(draws=draws, status=status)

    def _next_beta(self, particles: Populations) -> float:
        """The highest power, up to 1, that keeps `ess_share` of the effective sample size."""
        from scipy.optimize import brentq  # slow to import, and only SMC needs it

        def spare(log_rise: float) -> float:
            kept = particles.kept_ess(particles.beta + math.exp(log_rise)).item()
            return kept - self.ess_share

        least, most = math.log(max(1e-20, particles.beta * 1e-9)), math.log(1 - particles.beta)
        if spare(most) >= 0 or least >= most:
            return 1.0
        # Particles without a likelihood are lost at any rise.
        rise = least if spare(least) <= 0 else brentq(spare, least, most, xtol=1e-3)
        return min(1.0, particles.beta + math.exp(rise))

    def _end_run(self, state: SmcState) -> Draws:
        particles, run, count = state.particles, len(state.runs), self.particles
        fractions = np.bincount(particles.ancestors[0].cpu().numpy()) / count
        state.runs.append(
            {
                "chain": run,
                "log_evidence": particles.log_evidence.item(),
                "least_std": particles.variance.sqrt().item(),
                "stages": len(state.betas),
                "ancestors": float(1 / np.square(fractions).sum()),
            }
        )
        state.particles, state.betas = self._from_prior(run + 1), []
        return Draws(particles.theta, [run] * count, list(range(count)))

    def _out_of_budget(self, betas: list[float]) -> UsageError:
        """The error, with a budget that should be enough, from the powers reached so far."""
        reached, stages = "is too small for one stage of SMC", 200.0
        if betas:
            reached = f"ran out with the likelihood's power at {betas[-1]:.2g}, and not yet at 1"
            later = betas[len(betas) // 2 :]
            if len(later) > 2:  # the power rises by about one factor at each stage
                log_rise = math.log(later[-1] / later[0])
                stages = len(betas) - math.log(later[-1]) * len(later) / log_rise
        enough = max(2 * self.budget, 2 * stages * self._stage_cost * self.chains)
        rounded = int(float(f"{enough:.1e}"))
        return UsageError(
            f"method.budget={self.budget} {reached}. So there is no sample of the posterior, "
            f"and no result. Try method.budget={rounded}, "
            "or fewer method.particles, or method=mclmc."
        )

    def report(self, state: SmcState) -> Report:
        return self.report_of_chains(state.runs)

    @classmethod
    def report_of_chains(cls, chains: Table) -> Report:
        evidences, least, ancestors, stages = (
            np.array([run[name] for run in chains], float)
            for name in ("log_evidence", "least_std", "ancestors", "stages")
        )
        spread = evidences.std(ddof=1) if len(evidences) > 1 else 0.0
        metrics = {
            "log_evidence": float(logsumexp(evidences) - math.log(len(evidences))),
            "log_evidence_mcse": float(max(spread, least.mean()) / math.sqrt(len(evidences))),
            "ancestors": float(ancestors.mean()),
            "stages": float(stages.mean()),
        }
        warnings = []
        if spread > _DISAGREEING:
            text = (
                f"SMC's runs disagree: their log-evidences have the deviation {spread:.1f}. So the "
                "estimate is probably too low by more than its error, and the draws may be off. "
                "Raise method.moves, method.leapfrog_steps or method.particles."
            )
            warnings.append(Remark("runs_disagree", text))
        if ancestors.mean() < _FEW_ANCESTORS:
            text = (
                f"The particles of a run descend from about {ancestors.mean():.1f} draws of the "
                "prior, so modes may have been lost. Raise method.particles."
            )
            warnings.append(Remark("few_ancestors", text))
        text = "From one run, the error of the evidence is a lower bound. Raise method.chains."
        notes = [Remark("one_run", text)] if len(evidences) == 1 else []
        return Report(metrics=metrics, tables={"chains": chains}, notes=notes, warnings=warnings)
