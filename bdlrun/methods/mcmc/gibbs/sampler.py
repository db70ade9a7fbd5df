"""Blocked Metropolis-within-Gibbs (Papamarkou 2022).

A sweep takes one batch and visits each block in turn: it proposes the block plus Gaussian noise,
accepts with probability min(1, prior ratio * likelihood ratio), and otherwise restores the block.
On the full data this targets the exact posterior. On minibatches it is an approximation, and
unless `scale_likelihood` is set, one to a posterior that has seen only a batch's worth of data.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bdlrun import checks
from bdlrun.checks import Count, at_least, one_of, positive, proper_fraction, setting
from bdlrun.core.devices import precise
from bdlrun.core.remarks import Remark
from bdlrun.core.wording import NOT_VALID
from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.base import Draws, Phase, Plan, Report, Step
from bdlrun.methods.mcmc.gibbs.blocks import make_blocks
from bdlrun.methods.mcmc.gibbs.choice import choose_engine, cost_warnings
from bdlrun.methods.mcmc.gibbs.random_numbers import SweepNumbers
from bdlrun.methods.mcmc.gibbs.sweep import Sweep, SweepRule
from bdlrun.methods.mcmc.gibbs.tuning import (
    Tuner,
    acceptance_tables,
    acceptance_warnings,
    check_variances,
    initial_variances,
    read_variances,
)
from bdlrun.methods.training.adam import Adam
from bdlrun.methods.training.batches import Batching
from bdlrun.methods.training.trainer import Trainer, Training
from bdlrun.methods.warm_start import WarmStartedMethod, WarmStartState, part_of_warmup

_INVALID_SAMPLER = Remark(
    "invalid_sampler",
    "method.keep_rejected=true is not a valid sampler: rejected blocks stay in the working vector, "
    "so these results do not describe the posterior.",
)


@dataclass
class GibbsState:
    # How many sweeps are done, with any passes that the warm start took from the burn-in.
    sweep: int
    theta: Tensor
    # The proposal variance of each block.
    variances: Tensor
    # How often each chain has accepted each block since the burn-in.
    accepted: Tensor
    # How many proposals had no finite Metropolis ratio.
    non_finite: Tensor
    # Under `start=map`, this is the training until it has ended.
    map_fit: Training | None
    warm_start: WarmStartState


@dataclass(kw_only=True)
class Gibbs(WarmStartedMethod[GibbsState]):
    """Blocked Metropolis-within-Gibbs, which needs no gradient.

    Args:
        temperature: The chains aim at the posterior to the power 1 / temperature.
        sweeps: The length of each chain, burn-in included. None is 4,000.
        burn_in: The sweeps that tune the chain, and give no draw. None is a quarter.
        thin: The number of sweeps from one draw to the next.
        chains: How many chains run side by side.
        batch_size: The rows that a sweep is scored on. None is all of them.
        stratify: Whether each batch has the classes in the data's proportions.
        scale_likelihood: Whether a batch's log-likelihood is multiplied by N / n.
        blocking: `nodes`, `layers`, `all`, or `finer_nodes`, which cuts each node into pieces.
        block_size: The least size of such a piece.
        proposal_variance: A number, a list with one for each layer or block, or the path of an
            acceptance table. None is the paper's.
        adapt: Whether to tune those variances in the burn-in.
        adapt_per: Whether they are tuned by `layer` or by `block`.
        target_acceptance: The fraction of accepted proposals that tuning aims at.
        start: A draw from the `prior`, an initialisation (`init`), or one that is trained (`map`).
            Weights that are kept take the place of the first two.
        map_epochs: The length of that training.
        keep_rejected: Repeats the fault of the authors' library, to reproduce their tables.
        engine: `compiled` is for plain MLPs, `torch` for any model, and `auto` chooses.
    """

    temperature: float = setting(1.0, positive)
    sweeps: Count = setting(None, positive)
    burn_in: Count = setting(None, at_least, 0)
    thin: int = setting(1, positive)
    chains: int = setting(2, positive)
    batch_size: int | None = setting(None, positive)
    stratify: bool = True
    scale_likelihood: bool = False
    blocking: str = setting("finer_nodes", one_of, ("finer_nodes", "nodes", "layers", "all"))
    block_size: int = setting(10, positive)
    proposal_variance: Any = setting(None, check_variances)
    adapt: bool = True
    adapt_per: str = setting("layer", one_of, ("layer", "block"))
    target_acceptance: float = setting(0.3, proper_fraction)
    start: str = setting("prior", one_of, ("prior", "init", "map"))
    map_epochs: int = setting(20, positive)
    keep_rejected: bool = False
    engine: str = setting("auto", one_of, ("auto", "compiled", "torch"))

    kind = "gibbs"
    title = "Metropolis-within-Gibbs"
    version = 3
    length_key = "sweeps"
    needs_float32 = True
    takes_bounded_priors = True
    amount_keys = ("sweeps", "burn_in", "chains", "engine", "arrival")
    inherited_keys = ("arrival",)
    summed_metrics = ("non_finite_proposals", "arrival_passes")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.arrival == "auto" and self.batch_size is not None:
            self.arrival = "none"  # a minibatch chain aims elsewhere than the posterior
        self.settle_length(sweeps=4000)
        if self.burn_in is None:
            self.burn_in = self.sweeps // 4
        checks.leaves_a_draw(
            "method.sweeps", self.sweeps, "method.burn_in", self.burn_in, self.thin
        )

    def advance(self, state: GibbsState) -> Sweep:
        """Takes one sweep of all chains. `sweep.py` has the visit to each block."""
        noise, log_uniforms, rows = self.numbers.of(state.sweep)
        proposal = state.theta + noise * state.variances.sqrt().float()[self._block_of_parameter]
        sweep = self.sweeper.sweep(state.theta, proposal, log_uniforms, rows)
        state.theta = sweep.theta
        state.non_finite += (~sweep.log_ratios.isfinite()).sum()
        if state.sweep >= self.burn_in:
            state.accepted += sweep.accepted
        elif self.adapt:
            tunings = state.sweep - self.warm_start.charged(state.warm_start)
            state.variances = self._tuner.tuned(state.variances, sweep.log_ratios, tunings)
        state.sweep += 1
        return sweep

    def prepare(self) -> Plan:
        problem, seed = self.problem, self.seed
        if problem.prior.family.is_bounded and (self.start != "prior" or problem.is_started):
            remedy = "method.start=prior" + (" and model.start=fresh" if problem.is_started else "")
            raise UsageError(f"A chain may start outside the bounds of your prior. Use {remedy}.")
        self.blocks = make_blocks(problem.network, self.blocking, self.block_size)
        self._variances = initial_variances(read_variances(self.proposal_variance), self.blocks)
        self._block_of_parameter = torch.tensor(
            self.blocks.block_of_parameter, device=problem.device
        )
        self._tuner = Tuner(self.blocks, self.adapt_per, self.target_acceptance, problem.device)

        batch_size = min(self.batch_size or problem.rows, problem.rows)
        scale = problem.rows / batch_size if self.scale_likelihood else 1.0
        self.rule = SweepRule(problem, self.blocks, batch_size, scale, self.keep_rejected)
        self.sweeper = choose_engine(self.rule, self.engine, self.chains)
        self.numbers = SweepNumbers(self.rule, self.chains, self.stratify, seed)

        self.warm_start = self.plan_warm_start(part_of_warmup(self.burn_in))
        self._gradients = problem.full_gradients(self.chains) if self.warm_start.limit else None
        self._trainer = None
        if self.start == "map":
            self._trainer = Trainer(problem, Batching(compile=False), seed, self.map_epochs)
        return Plan(
            chains=self.chains,
            draws_per_chain=(self.sweeps - self.burn_in) // self.thin,
            work=self.sweeps,
            unit="sweep",
            is_mcmc=True,
            thin=self.thin,
            execution=f"{self.sweeper.name} engine, {len(self.blocks):,} blocks",
            shorten_with="method.sweeps, method.batch_size, method.chains, method.blocking",
            warnings=cost_warnings(self.sweeper, self.rule, self.chains, self.sweeps),
        )

    def init(self) -> GibbsState:
        problem, chains = self.problem, list(range(self.chains))
        if self.start == "prior" and not problem.is_started:
            theta = problem.from_prior(self.seed, "initial", chains)
        else:
            theta = problem.initial(self.seed, chains)
        counts = torch.zeros(len(chains), len(self.blocks), dtype=torch.int64, device=theta.device)
        return GibbsState(
            sweep=0,
            theta=theta,
            variances=torch.from_numpy(self._variances).to(precise(theta[:0])),
            accepted=counts,
            non_finite=counts.sum(),
            map_fit=self._trainer.start(chains, 0, theta) if self._trainer else None,
            warm_start=WarmStartState(),
        )

    def phases(self) -> list[Phase[GibbsState]]:
        return [
            Phase("MAP fit", self._train_start, is_done=lambda state: state.map_fit is None),
            self.warm_start.phase(self._gradients, finish=self._charge_warm_start),
            Phase("sweeps", self._take_sweeps, backend=self.sweeper),
        ]

    def work_done(self, state: GibbsState) -> int:
        return state.sweep

    def _train_start(self, state: GibbsState) -> Step:
        assert self._trainer is not None
        assert state.map_fit is not None
        log_likelihood = self._trainer.run_epoch(state.map_fit, Adam(), self.map_epochs)
        if state.map_fit.epoch == self.map_epochs:
            state.theta, state.map_fit = state.map_fit.theta, None
        return Step(status={"train_nll": -log_likelihood})

    def _charge_warm_start(self, state: GibbsState) -> None:
        state.sweep = self.warm_start.charged(state.warm_start)

    def _take_sweeps(self, state: GibbsState) -> Step:
        """Takes a few sweeps, and hands over those after the burn-in that thinning keeps."""
        chains = list(range(self.chains))
        kept, indices = [], []
        for _ in range(min(self.sweeper.sweeps_per_step, self.sweeps - state.sweep)):
            sweep = self.advance(state)
            draws, since_draw = divmod(state.sweep - self.burn_in, self.thin)
            if draws > 0 and since_draw == 0:
                kept.append(state.theta)
                indices += [draws - 1] * len(chains)
        self._require_finite(state, sweep)
        return Step(
            draws=Draws(torch.cat(kept), chains * len(kept), indices) if kept else None,
            status={
                "accept": sweep.accepted.float().mean().item(),
                "batch_nll": -sweep.log_likelihood.mean().item() / self.rule.batch_size,
            },
        )

    def _require_finite(self, state: GibbsState, sweep: Sweep) -> None:
        is_finite = sweep.log_likelihood.isfinite()
        if not self.keep_rejected and not is_finite.all():
            raise NonFiniteError(
                f"The log-likelihood of chain {int(is_finite.int().argmin())} is not finite at "
                f"sweep {state.sweep}. Use method.start=init or a lower prior.variance, or "
                "standardise the data."
            )

    def snapshot(self, state: GibbsState) -> Draws:
        return Draws.one_per_chain((state.map_fit or state).theta, 0)

    def report(self, state: GibbsState) -> Report:
        sweeps = state.sweep - self.burn_in
        rates = state.accepted.cpu().numpy() / sweeps
        non_finite = int(state.non_finite)
        metrics = {"acceptance_rate": float(rates.mean()), "non_finite_proposals": non_finite}
        warnings = acceptance_warnings(self.blocks, rates, sweeps, self.adapt)
        if non_finite:
            warnings.append(
                Remark(
                    "non_finite_proposals",
                    f"{non_finite:,} proposals were not finite and were rejected. "
                    "Lower method.proposal_variance.",
                )
            )
        tables = acceptance_tables(self.blocks, state.variances.cpu().numpy(), rates)
        if self.keep_rejected:
            metrics["valid_sampler"] = 0
            warnings.insert(0, _INVALID_SAMPLER)
            for row in (*tables["acceptance"], *tables["blocks"]):
                row["note"] = NOT_VALID
        notes = [Remark("target", self._describe_target())]
        report = Report(metrics=metrics, tables=tables, notes=notes, warnings=warnings)
        return self.warm_start.reported(state.warm_start, report, "method.sweeps")

    def _describe_target(self) -> str:
        if self.rule.batch_size == self.problem.rows:
            return "Each sweep used all the training rows."
        batch = f"Each sweep used {self.rule.batch_size:,} of the {self.problem.rows:,} rows"
        if self.scale_likelihood:
            return f"{batch}, their likelihood scaled by N/n: an approximation to the posterior."
        return f"{batch}, their likelihood unscaled: the target is flatter than the posterior."

    def resolved(self) -> "Gibbs":
        return replace(self, proposal_variance=read_variances(self.proposal_variance))

    @classmethod
    def keys_for_budget(cls, given: Mapping[str, Any], passes: int) -> dict[str, Any]:
        sweeps = passes // given["chains"] - (given["map_epochs"] if given["start"] == "map" else 0)
        return {"sweeps": max(1, sweeps), "burn_in": None, "batch_size": None}
