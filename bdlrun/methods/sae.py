"""Sequential anchored ensembles (Delaunoy and Louppe 2021).

A chain trains its first member for `epochs`, like AE. Then, again and again, its anchor takes one
step of a guided walk on the prior, and the last member is trained on for `short_epochs`. Later
members climb to the bulk only if Adam alone left a first member short of it.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from bdlrun.errors import UsageError
from bdlrun.methods import guided_walk
from bdlrun.methods.ae import AeSettings
from bdlrun.methods.base import Draws, Method, Plan, Problem, Remark, Report, Step, Tensor, torch
from bdlrun.methods.schedule import Schedule
from bdlrun.methods.trainer import Trainer, Training
from bdlrun.settings import checks
from bdlrun.settings.checks import positive, setting
from bdlrun.settings.method import AdamSettings
from bdlrun.support.randomness import derive


@dataclass(kw_only=True)
class SaeSettings(AeSettings):
    kind: str = "sae"
    # None is the root of budget / epochs: the paper's 1, 2, 3 and 10 at its four budgets.
    chains: int | None = setting(None, positive)
    # The training of each member but a chain's first.
    short_epochs: int = setting(2, positive)
    short_optimizer: AdamSettings = field(default_factory=lambda: AdamSettings(final_lr=1e-4))
    # The walk's step: a number, or `auto` for the smallest with which a chain spans the prior.
    step_std: Any = setting("auto", checks.auto_or_positive)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.chains = self.chains or round(math.sqrt(self.budget / self.epochs))
        if self.budget < self.chains * self.epochs:
            raise UsageError(
                f"method.budget={self.budget} is too small to start {self.chains} chains with "
                f"{self.epochs} epochs each. Raise method.budget to {self.chains * self.epochs}, "
                "or lower method.chains or method.epochs."
            )

    @property
    def members_per_chain(self) -> int:
        return 1 + (self.budget // (self.chains or 1) - self.epochs) // self.short_epochs


@dataclass
class SaeState:
    """The end of each chain, `[chains, parameters]`, and the group of members in training."""

    theta: Tensor
    anchors: Tensor
    directions: Tensor
    step_std: float
    training: Training


class SequentialAnchoredEnsemble(Method[SaeState]):
    Settings = SaeSettings
    title = "Sequential anchored ensemble"
    version = 2
    length_key = "budget"
    amount_keys = ("budget", "chains", "group_size", "compile")
    inherited_keys = ("arrival",)
    summed_metrics = ("epochs", "arrival_passes")
    brief: ClassVar = {"epochs": 1, "short_epochs": 1, "budget": 2}
    settings: SaeSettings

    @classmethod
    def least_memory(cls, settings: Any, parameters: int) -> dict[str, int]:
        chains = super().least_memory(settings, parameters)["method.chains"]
        walk = guided_walk.simulation_bytes(settings.members_per_chain)
        return {"method.chains or method.budget": chains, "method.budget": walk}

    def __init__(self, problem: Problem, settings: SaeSettings, seed: int) -> None:
        super().__init__(problem, settings, seed)
        chains, length = settings.chains or 1, settings.members_per_chain
        epochs = chains * (settings.epochs + (length - 1) * settings.short_epochs)
        self.trainer = Trainer(
            problem, settings, seed, epochs, settings.holdout, settings.perturb_targets, chains
        )
        short = self.trainer, settings.short_optimizer, settings.short_epochs
        self._first = Schedule(self.trainer, settings.optimizer, settings.epochs, settings.arrival)
        self._short, self._short_with_climb = (
            Schedule(*short, m) for m in ("none", settings.arrival)
        )
        self._step_std = settings.step_std
        if settings.step_std == "auto":
            self._step_std = guided_walk.spanning_step_std(problem.prior, length)
        self.plan = Plan(
            chains=chains,
            draws_per_chain=length,
            work=epochs,
            unit="epoch",
            execution=self.trainer.describe(chains),
            shorten_with="method.budget, method.epochs",
            warnings=self._check_anchors(self._step_std)[1],
        )

    def init(self) -> SaeState:
        problem, chains = self.problem, list(range(self.plan.chains))
        theta, anchors = (
            self.problem.initial(self.seed, chains),
            problem.from_prior(self.seed, "anchor", chains),
        )
        generators = [derive(self.seed, "direction", chain) for chain in chains]
        directions = [guided_walk.first_directions(problem.size, rng) for rng in generators]
        group = self.trainer.group_from(0, len(chains))
        return SaeState(
            theta=theta,
            anchors=anchors,
            directions=torch.stack(directions).to(problem.device),
            step_std=float(self._step_std),
            training=self.trainer.start(group, 0, theta[group], anchors[group]),
        )

    def step(self, state: SaeState) -> tuple[SaeState, Step]:
        if self._schedule(state.training).is_done(state.training):
            climb = state.training.climb.of_next_group()
            state.training = replace(self._next_training(state), climb=climb)
        training, chains = state.training, state.training.chains
        schedule, members = self._schedule(training), None
        epochs, status = schedule.advance(training)
        if schedule.is_done(training):
            state.theta[chains] = training.best_theta
            members = Draws(training.best_theta, chains, [training.index] * len(chains))
        return state, Step(work=epochs * len(chains), draws=members, status=status)

    def snapshot(self, state: SaeState) -> Draws:
        return Draws.one_per_chain(state.training.best_theta, 0)

    def report(self, state: SaeState) -> Report:
        span, warnings = self._check_anchors(state.step_std)
        metrics = {"epochs": self.plan.work, "step_std": state.step_std, "anchor_span": span}
        report = Report(
            metrics=metrics, warnings=[Remark("anchor_span", each) for each in warnings]
        )
        keys = "method.epochs and method.short_epochs"
        return self._first.arrival.reported(state.training.climb, report, keys)

    def _check_anchors(self, step_std: float) -> tuple[float, tuple[str, ...]]:
        """A chain's span, and a warning if that is too little."""
        length = self.settings.members_per_chain
        span = guided_walk.expected_span(self.problem.prior, step_std, length)
        if round(span, 2) >= guided_walk.SPANNED:
            return span, ()
        remedy = "Raise method.budget or lower method.chains"
        if self.settings.step_std != "auto":
            remedy = "Use method.step_std=auto, or raise method.budget"
        return span, (
            f"A chain's anchors span {span:.2f} of the prior's variance, short of "
            f"{guided_walk.SPANNED}, so its members stay too much alike. {remedy}.",
        )

    def _schedule(self, training: Training) -> Schedule:
        if training.index == 0:
            return self._first
        return self._short_with_climb if training.climb.was_needed else self._short

    def _next_training(self, state: SaeState) -> Training:
        """Groups of chains take turns, so that all chains grow at the same pace."""
        first = (state.training.chains[-1] + 1) % self.plan.chains
        index = state.training.index + (first == 0)
        group = self.trainer.group_from(first, self.plan.chains)
        if index > 0:
            for c in group:
                rng = derive(self.seed, "walk", c, index)
                state.anchors[c], state.directions[c] = guided_walk.walk(
                    self.problem.prior, state.anchors[c], state.directions[c], state.step_std, rng
                )
        return self.trainer.start(group, index, state.theta[group], state.anchors[group])
