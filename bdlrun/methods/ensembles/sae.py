"""Sequential anchored ensembles (Delaunoy and Louppe 2021).

A member with the anchor a maximises the anchored objective, as in `training/trainer.py`:

    theta = argmax  log p(D | theta) + log prior(theta - a + the prior's mean).

For a Gaussian prior, the second term is the paper's log N(theta; a, prior covariance). A member
stops short of the maximum if the `holdout` rows prefer an earlier epoch.

A chain draws its first anchor from the prior, and trains its first member from an initialisation.
Then, again and again, the anchor takes one `guided_walk_step`, and the last member is trained
briefly for the new anchor. Every member is a draw.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun.checks import Count, auto_or_positive, positive, setting
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.errors import UsageError
from bdlrun.methods.adaptation import anchor_span
from bdlrun.methods.base import Draws, Plan, Report
from bdlrun.methods.ensembles.ensemble import USUAL_BUDGET, Ensemble, EnsembleState, Schedule
from bdlrun.methods.training.adam import Adam
from bdlrun.methods.training.trainer import Training
from bdlrun.priors.density import PriorDensity


def guided_walk_step(
    prior: PriorDensity, a: Tensor, d: Tensor, sigma: float, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Guided-walk Metropolis on the prior (Gustafson 1998), for each coordinate on its own.

    A coordinate of the anchor `a` keeps its direction `d`, which is 1 or -1, until a proposal is
    rejected. So it crosses the prior in far fewer steps than a random walk with the step `sigma`.
    """
    z = torch.from_numpy(rng.standard_normal(len(a), np.float32)).to(a.device)
    u = torch.from_numpy(rng.random(len(a), np.float32)).to(a.device)
    y = a + d * z.abs() * (sigma * prior.relative_std)  # a narrower prior gets a shorter step
    accepted = u.log() < prior.log_ratio(y, a)  # with the probability min(1, p(y) / p(a))
    return torch.where(accepted, y, a), torch.where(accepted, d, -d)


def first_directions(size: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.choice(np.array([-1, 1], np.int8), size))


def walk(
    prior: PriorDensity, a: Tensor, d: Tensor, sigma: float, rngs: Iterable[np.random.Generator]
) -> Iterator[Tensor]:
    """Yields the anchor `a`, and then one more for each generator."""
    yield a
    for rng in rngs:
        a, d = guided_walk_step(prior, a, d, sigma, rng)
        yield a


def simulated_anchors(
    prior: PriorDensity, sigma: float, count: int, rng: np.random.Generator
) -> Tensor:
    """A chain of the walk alone, `[count, parameters]`."""
    a, d = prior.sample(rng), first_directions(len(prior.mean), rng)
    return torch.stack([*walk(prior, a, d, sigma, repeat(rng, count - 1))])


def replayed_anchors(prior: PriorDensity, sigma: float, count: int, seed: int) -> Iterator[Tensor]:
    """The anchors of a run's first chain, made again, since the run does not store them."""
    prior = prior.marginal(len(prior.mean))  # on the CPU
    a = prior.sample(derive(seed, "anchor", 0))
    d = first_directions(len(a), derive(seed, "direction", 0))
    return walk(prior, a, d, sigma, (derive(seed, "walk", 0, index) for index in range(1, count)))


@dataclass
class SaeState(EnsembleState):
    """The tensors are `[chains, parameters]`."""

    # What each chain's next member starts from. The group in `training` is entered when it is left.
    theta: Tensor
    anchors: Tensor
    directions: Tensor
    step_std: float


@dataclass(kw_only=True)
class SAE(Ensemble):
    """A sequential anchored ensemble: chains of members whose anchors walk through the prior.

    Args:
        budget: Epochs, summed over all members.
        usual_budget: The budget where none is given.
        chains: None is round(sqrt(budget / epochs)): the paper's 1, 2, 3 and 10 at its budgets.
        short_epochs: The length of the training of each member but a chain's first.
        short_optimizer: An `Adam`, for that training.
        step_std: The walk's step, sigma. `auto` is the smallest with which a chain spans the prior.
        perturb_targets: Whether each member's targets get fresh noise. That needs a Gaussian
            likelihood with a given `noise_std`.
        temperature: It aims at the posterior to the power 1 / temperature.
    """

    budget: Count = setting(None, positive)
    usual_budget: int = setting(USUAL_BUDGET, positive)
    chains: Count = setting(None, positive)
    short_epochs: int = setting(2, positive)
    short_optimizer: Adam = field(default_factory=lambda: Adam(final_lr=1e-4))
    step_std: Any = setting("auto", auto_or_positive)
    perturb_targets: bool = False
    temperature: float = setting(1.0, positive)

    kind = "sae"
    title = "Sequential anchored ensemble"
    version = 3
    draws_from_prior = True
    length_key = "budget"
    amount_keys = ("budget", "chains", "group_size", "compile")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_length(budget=self.usual_budget, epochs=self.usual_epochs)
        self.require_a_member(self.budget)
        self.chains = self.chains or round(math.sqrt(self.budget / self.epochs))
        if self.budget < self.chains * self.epochs:
            raise UsageError(
                f"method.budget={self.budget} is too small to start {self.chains} chains with "
                f"{self.epochs} epochs each. Raise method.budget to {self.chains * self.epochs}, "
                "or lower method.chains or method.epochs."
            )

    @property
    def members_per_chain(self) -> int:
        return 1 + (self.budget // self.chains - self.epochs) // self.short_epochs

    def least_memory(self, parameters: int) -> dict[str, int]:
        return {
            "method.chains or method.budget": super().least_memory(parameters)["method.chains"],
            "method.budget": anchor_span.simulation_bytes(self.members_per_chain),
        }

    def prepare(self) -> Plan:
        problem, length = self.problem, self.members_per_chain
        epochs = self.chains * (self.epochs + (length - 1) * self.short_epochs)
        plan = self.prepare_members(self.chains, self.perturb_targets, epochs)
        self._short = self.plan_training(self.short_optimizer, self.short_epochs, with_lbfgs=False)
        self._short_with_lbfgs = self.plan_training(self.short_optimizer, self.short_epochs)
        self._sigma = self.step_std
        if self.step_std == "auto":
            self._sigma = anchor_span.spanning_step_std(simulated_anchors, problem.prior, length)
        return replace(
            plan,
            chains=self.chains,
            draws_per_chain=length,
            shorten_with="method.budget, method.epochs",
            warnings=self._check_anchors(self._sigma)[1],
        )

    def init(self) -> SaeState:
        problem, chains = self.problem, list(range(self.chains))
        theta = problem.initial(self.seed, chains)
        anchors = problem.from_prior(self.seed, "anchor", chains)
        directions = [
            first_directions(problem.size, derive(self.seed, "direction", chain))
            for chain in chains
        ]
        group = self.trainer.group_from(0, self.chains)
        return SaeState(
            theta=theta,
            anchors=anchors,
            directions=torch.stack(directions).to(problem.device),
            step_std=float(self._sigma),
            training=self.trainer.start(group, 0, theta[group], anchors[group]),
        )

    def next_training(self, state: SaeState) -> Training:
        """The next member of each chain in a group. Groups take turns, so chains grow alike."""
        last = state.training
        state.theta[last.chains] = last.best_theta
        first = (last.chains[-1] + 1) % self.chains
        index = last.index + 1 if first == 0 else last.index
        group = self.trainer.group_from(first, self.chains)
        if index > 0:
            for chain in group:
                a, d = state.anchors[chain], state.directions[chain]
                rng = derive(self.seed, "walk", chain, index)
                a[:], d[:] = guided_walk_step(self.problem.prior, a, d, state.step_std, rng)
        return self.trainer.start(group, index, state.theta[group], state.anchors[group])

    def schedule_of(self, training: Training) -> Schedule:
        """After a chain's second member, L-BFGS follows only if some member has needed it."""
        if training.index == 0:
            return self.schedule
        with_lbfgs = training.index == 1 or training.warm_start.was_needed
        return self._short_with_lbfgs if with_lbfgs else self._short

    def epochs_before(self, training: Training) -> int:
        if training.index == 0:
            return super().epochs_before(training)
        short_trainings = (training.index - 1) * self.chains + training.chains[0]
        return self.chains * self.epochs + short_trainings * self.short_epochs

    def members(self, training: Training) -> Draws:
        return Draws(training.best_theta, training.chains, [training.index] * len(training.chains))

    def snapshot(self, state: EnsembleState) -> Draws:
        return Draws.one_per_chain(state.training.best_theta, 0)

    def report(self, state: SaeState) -> Report:
        span, warnings = self._check_anchors(state.step_std)
        metrics = {"epochs": self.plan.work, "step_std": state.step_std, "anchor_span": span}
        report = Report(
            metrics=metrics, warnings=[Remark("anchor_span", text) for text in warnings]
        )
        return self.with_arrival(state, report, "method.epochs and method.short_epochs")

    def _check_anchors(self, step_std: float) -> tuple[float, tuple[str, ...]]:
        """A chain's span, and a warning if that is too little."""
        length = self.members_per_chain
        span = anchor_span.expected_span(simulated_anchors, self.problem.prior, step_std, length)
        if round(span, 2) >= anchor_span.SPANNED:
            return span, ()
        remedy = "Raise method.budget or lower method.chains"
        if self.step_std != "auto":
            remedy = "Use method.step_std=auto, or raise method.budget"
        return span, (
            f"A chain's anchors span {span:.2f} of the prior's variance, short of "
            f"{anchor_span.SPANNED}, so its members stay too much alike. {remedy}.",
        )
