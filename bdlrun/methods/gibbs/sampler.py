"""Blocked Metropolis-within-Gibbs (Papamarkou 2022).

A sweep takes one batch and visits each block in turn: it proposes the block plus Gaussian noise,
accepts with probability min(1, prior ratio * likelihood ratio), and otherwise restores the block.
On the full data this targets the exact posterior. On minibatches it is an approximation, and
unless `scale_likelihood` is set, one to a posterior that has seen only a batch's worth of data.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.arrival import Arrival, Climb, share_of_warmup
from bdlrun.methods.base import Draws, Method, Plan, Problem, Remark, Report, Step, Tensor, torch
from bdlrun.methods.gibbs.acceptance import acceptance_tables, acceptance_warnings
from bdlrun.methods.gibbs.blocks import make_blocks
from bdlrun.methods.gibbs.engine import Sweep, SweepRule
from bdlrun.methods.gibbs.tuning import Tuner, check_variances, initial_variances, read_variances
from bdlrun.methods.trainer import Trainer, Training
from bdlrun.settings import checks
from bdlrun.settings.checks import at_least, one_of, positive, proper_share, setting
from bdlrun.settings.method import ArrivalSettings, Length, MethodSettings, MinibatchSettings
from bdlrun.support.devices import precise, sharing_cores
from bdlrun.support.wording import NOT_VALID

_INVALID_SAMPLER = Remark(
    "invalid_sampler",
    "method.keep_rejected=true is not a valid sampler: rejected blocks stay in the working vector, "
    "so these results do not describe the posterior.",
)


@dataclass(kw_only=True)
class GibbsSettings(ArrivalSettings):
    kind: str = "gibbs"
    # Of each chain, burn-in included. Left out, they are 4,000, and a quarter.
    sweeps: Length = setting(None, positive)
    burn_in: int | None = setting(None, at_least, 0)
    # Sweeps from one draw to the next.
    thin: int = setting(1, positive)
    chains: int = setting(2, positive)
    # The rows of a sweep, or None for all; whether each batch has the data's class shares; and
    # whether its log-likelihood is multiplied by N / n.
    batch_size: int | None = setting(None, positive)
    stratify: bool = True
    scale_likelihood: bool = False
    # `finer_nodes` cuts each node into pieces of at least `block_size`.
    blocking: str = setting("finer_nodes", one_of, ("finer_nodes", "nodes", "layers", "all"))
    block_size: int = setting(10, positive)
    # A number, a list with one per layer or per block, or the path of an acceptance table.
    proposal_variance: Any = setting(None, check_variances)
    # Tune the variances in the burn-in, until this share of the proposals is accepted.
    adapt: bool = True
    adapt_per: str = setting("layer", one_of, ("layer", "block"))
    target_acceptance: float = setting(0.3, proper_share)
    # A draw from the prior, an initialisation, or one that is trained for `map_epochs`. With
    # `model.start=weights`, those take the place of the first two.
    start: str = setting("prior", one_of, ("prior", "init", "map"))
    map_epochs: int = setting(20, positive)
    # Repeat the fault of the authors' library, to reproduce their tables.
    keep_rejected: bool = False
    # `compiled` is for plain MLPs, and `torch` for any model.
    engine: str = setting("auto", one_of, ("auto", "compiled", "torch"))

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


@dataclass
class GibbsState:
    sweep: int
    theta: Tensor
    variances: Tensor  # [blocks]
    accepted: Tensor  # [chains, blocks], counted after burn-in
    non_finite: Tensor
    map_fit: Training | None  # while the chains' start is being trained
    climb: Climb


class Gibbs(Method[GibbsState]):
    Settings = GibbsSettings
    title = "Metropolis-within-Gibbs"
    version = 2
    length_key = "sweeps"
    needs_float32 = True
    takes_bounded_priors = True
    amount_keys = ("sweeps", "burn_in", "chains", "engine", "arrival")
    inherited_keys = ("arrival",)
    summed_metrics = ("non_finite_proposals", "arrival_passes")
    brief: ClassVar = {"sweeps": 2, "thin": 1, "batch_size": 4, "blocking": "layers", "chains": 1}
    settings: GibbsSettings

    @classmethod
    def resolve(cls, settings: Any) -> tuple[MethodSettings, dict[str, str]]:
        return replace(settings, proposal_variance=read_variances(settings.proposal_variance)), {}

    @classmethod
    def keys_for_budget(cls, given: Mapping[str, Any], passes: int) -> dict[str, Any]:
        sweeps = passes // given["chains"] - given["map_epochs"] * (given["start"] == "map")
        return {"sweeps": max(1, sweeps), "burn_in": None, "batch_size": None}

    def snapshot(self, state: GibbsState) -> Draws:
        return Draws.one_per_chain((state.map_fit or state).theta, 0)

    def __init__(self, problem: Problem, settings: GibbsSettings, seed: int) -> None:
        # These import torch.
        from bdlrun.methods.gibbs import random_numbers
        from bdlrun.methods.gibbs.choice import choose_engine, cost_warnings

        super().__init__(problem, settings, seed)
        if problem.prior.is_bounded and (settings.start != "prior" or problem.network.kept):
            raise UsageError(
                "A chain may start outside the bounds of your prior. Use method.start=prior and "
                "model.start=fresh."
            )
        self.burn_in = settings.burn_in or 0
        self.blocks = make_blocks(problem.network, settings.blocking, settings.block_size)
        self._variances = initial_variances(settings.proposal_variance, self.blocks)
        self._block_of_parameter = torch.from_numpy(self.blocks.block_of_parameter).to(
            problem.device
        )
        self._tuner = Tuner(
            self.blocks, settings.adapt_per, settings.target_acceptance, problem.device
        )

        batch_size = min(settings.batch_size or problem.rows, problem.rows)
        scale = problem.rows / batch_size if settings.scale_likelihood else 1.0
        self.rule = SweepRule(problem, self.blocks, batch_size, scale, settings.keep_rejected)
        self.engine = choose_engine(self.rule, settings.engine, settings.chains)
        stratify = settings.stratify and problem.dataset.class_names and problem.targets.ndim == 1
        classes = problem.dataset.train.targets if stratify else None
        has_own = problem.device.type in random_numbers.OWN_NUMBERS
        source = random_numbers.DeviceNumbers if has_own else random_numbers.HostNumbers
        self.numbers = source(self.rule, settings.chains, classes, seed)

        # A gradient does not show the bounds of a prior.
        mode = "none" if problem.prior.is_bounded else settings.arrival
        self.arrival = Arrival(problem, mode, share_of_warmup(self.burn_in))
        self._gradients = problem.full_gradients(settings.chains) if self.arrival.limit else None
        self._map = MinibatchSettings(kind="map", compile=False)
        self._trainer = None
        if settings.start == "map":
            self._trainer = Trainer(problem, self._map, seed, settings.map_epochs)
        self.plan = Plan(
            chains=settings.chains,
            draws_per_chain=(settings.sweeps - self.burn_in) // settings.thin,
            work=settings.sweeps,
            unit="sweep",
            is_mcmc=True,
            thin=settings.thin,
            execution=f"{self.engine.name} engine, {len(self.blocks):,} blocks"
            + self.numbers.description,
            shorten_with="method.sweeps, method.batch_size, method.chains, method.blocking",
            warnings=cost_warnings(self.engine, self.rule, settings.chains, settings.sweeps),
        )

    def init(self) -> GibbsState:
        problem, chains = self.problem, list(range(self.settings.chains))
        if self.settings.start == "prior" and not problem.network.kept:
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
            climb=Climb(),
        )

    def step(self, state: GibbsState) -> tuple[GibbsState, Step]:
        if state.map_fit is not None:
            return state, self._train_start(state, state.map_fit)
        if self._gradients and self.arrival.is_due(state.climb):
            self.arrival.advance(state.climb, state.theta, self._gradients)
            state.sweep = self.arrival.charged(state.climb) if state.climb.is_over else 0
            return state, Step(work=state.sweep)
        settings, chains = self.settings, list(range(self.settings.chains))
        sweeps = min(self.engine.sweeps_per_step, settings.sweeps - state.sweep)
        kept, indices = [], []
        with sharing_cores(self.engine.has_own_threads):
            for _ in range(sweeps):
                sweep = self.advance(state)
                count, skipped = divmod(state.sweep - self.burn_in, settings.thin)
                if count > 0 and not skipped:
                    kept.append(state.theta)
                    indices += [count - 1] * len(chains)
        self._require_finite(state, sweep)
        return state, Step(
            work=sweeps,
            draws=Draws(torch.cat(kept), chains * len(kept), indices) if kept else None,
            status={
                "accept": sweep.accepted.float().mean().item(),
                "batch_nll": -sweep.log_likelihood.mean().item() / self.rule.batch_size,
            },
        )

    def advance(self, state: GibbsState) -> Sweep:
        """One sweep of all chains."""
        noise, log_uniforms, rows = self.numbers.of(state.sweep)
        proposal = state.theta + noise * state.variances.sqrt().float()[self._block_of_parameter]
        sweep = self.engine.sweep(state.theta, proposal, log_uniforms, rows)
        self.problem.rows_seen += len(proposal) * self.rule.batch_size
        state.theta = sweep.theta
        state.non_finite += (~sweep.log_ratios.isfinite()).sum()
        if state.sweep >= self.burn_in:
            state.accepted += sweep.accepted
        elif self.settings.adapt:
            tunings = state.sweep - self.arrival.charged(state.climb)
            state.variances = self._tuner.tuned(state.variances, sweep.log_ratios, tunings)
        state.sweep += 1
        return sweep

    def report(self, state: GibbsState) -> Report:
        settings, sweeps = self.settings, state.sweep - self.burn_in
        rates, non_finite = state.accepted.cpu().numpy() / sweeps, int(state.non_finite)
        metrics = {"acceptance_rate": float(rates.mean()), "non_finite_proposals": non_finite}
        warnings = acceptance_warnings(self.blocks, rates, sweeps, settings.adapt)
        if non_finite:
            warnings.append(
                Remark(
                    "non_finite_proposals",
                    f"{non_finite:,} proposals were not finite and were rejected. "
                    "Lower method.proposal_variance.",
                )
            )
        tables = acceptance_tables(self.blocks, state.variances.cpu().numpy(), rates)
        if settings.keep_rejected:
            metrics["valid_sampler"] = 0
            warnings.insert(0, _INVALID_SAMPLER)
            for row in (row for table in tables.values() for row in table):
                row["note"] = NOT_VALID
        notes = [Remark("target", self._describe_target())]
        report = Report(metrics=metrics, tables=tables, notes=notes, warnings=warnings)
        return self.arrival.reported(state.climb, report, "method.sweeps")

    def _describe_target(self) -> str:
        if self.rule.batch_size == self.problem.rows:
            return "Each sweep used all the training rows."
        batch = f"Each sweep used {self.rule.batch_size:,} of the {self.problem.rows:,} rows"
        if self.settings.scale_likelihood:
            return f"{batch}, their likelihood scaled by N/n: an approximation to the posterior."
        return f"{batch}, their likelihood unscaled: the target is flatter than the posterior."

    def _train_start(self, state: GibbsState, training: Training) -> Step:
        assert self._trainer is not None
        log_likelihood = self._trainer.run_epoch(
            training, self._map.optimizer, self.settings.map_epochs
        )
        if training.epoch == self.settings.map_epochs:
            state.theta, state.map_fit = training.theta, None
        return Step(work=0, status={"train_nll": -log_likelihood})

    def _require_finite(self, state: GibbsState, sweep: Sweep) -> None:
        sound = sweep.log_likelihood.isfinite()
        if not self.settings.keep_rejected and not sound.all():
            raise NonFiniteError(
                f"The log-likelihood of chain {int(sound.int().argmin())} is not finite at sweep "
                f"{state.sweep}. Use method.start=init or a lower prior.variance, or standardise "
                "the data."
            )
