"""Sequential anchored ensembles (Delaunoy and Louppe 2021).

A chain trains its first member for `epochs`, like AE. Then, again and again, its anchor takes one
step of a guided walk on the prior, and the last member is trained on for `short_epochs`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bdlrun.bayes.problem import Problem
from bdlrun.methods import guided_walk
from bdlrun.methods.ae import draw_anchors
from bdlrun.methods.base import Draws, Plan, Report, Step
from bdlrun.methods.trainer import Trainer, Training
from bdlrun.randomness import derive
from bdlrun.settings import AdamSettings, SaeSettings


@dataclass
class SaeState:
    """The end of each chain, `[chains, parameters]`, and the group of members in training."""

    theta: Tensor
    anchors: Tensor
    directions: Tensor
    step_std: float
    training: Training


class SequentialAnchoredEnsemble:
    def __init__(self, problem: Problem, settings: SaeSettings, seed: int) -> None:
        self.problem, self.settings, self.seed = problem, settings, seed
        chains, length = settings.chains or 1, settings.members_per_chain
        epochs = chains * (settings.epochs + (length - 1) * settings.short_epochs)
        self.trainer = Trainer(problem, settings, seed, epochs, settings.perturb_targets)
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
        theta, anchors = self.trainer.initial(chains), draw_anchors(problem, self.seed, chains)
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
        if self._is_trained(state.training):
            state.training = self._next_training(state)
        training, chains = state.training, state.training.chains
        fit = self.trainer.run_epoch(training, *self._schedule(training))
        members = None
        if self._is_trained(training):
            state.theta[chains] = training.best_theta
            members = Draws(training.best_theta, chains, [training.link] * len(chains))
        passes = len(chains) * self.trainer.passes_per_epoch
        return state, Step(
            work=len(chains), passes=passes, draws=members, status={"train_nll": -fit}
        )

    def report(self, state: SaeState) -> Report:
        span, warnings = self._check_anchors(state.step_std)
        metrics = {"epochs": self.plan.work, "step_std": state.step_std, "anchor_span": span}
        return Report(metrics=metrics, warnings=warnings)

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

    def _schedule(self, training: Training) -> tuple[AdamSettings, int]:
        if training.link == 0:
            return self.settings.optimizer, self.settings.epochs
        return self.settings.short_optimizer, self.settings.short_epochs

    def _is_trained(self, training: Training) -> bool:
        return training.epoch == self._schedule(training)[1]

    def _next_training(self, state: SaeState) -> Training:
        """Groups of chains take turns, so that all chains grow at the same pace."""
        first = (state.training.chains[-1] + 1) % self.plan.chains
        link = state.training.link + (first == 0)
        group = self.trainer.group_from(first, self.plan.chains)
        if link > 0:
            for c in group:
                rng = derive(self.seed, "walk", c, link)
                state.anchors[c], state.directions[c] = guided_walk.walk(
                    self.problem.prior, state.anchors[c], state.directions[c], state.step_std, rng
                )
        return self.trainer.start(group, link, state.theta[group], state.anchors[group])
