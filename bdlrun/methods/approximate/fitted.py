"""For the methods that fit a distribution to each chain, and then draw from their mixture."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bdlrun.checks import enough_budget, positive, setting
from bdlrun.core.devices import sharing_cores
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.errors import NonFiniteError
from bdlrun.methods.adaptation import curvature
from bdlrun.methods.adaptation.arrival import Climber, usable_allowance
from bdlrun.methods.adaptation.step_tuning import TunedStep
from bdlrun.methods.base import Draws, Plan, Report, Step
from bdlrun.methods.training import warm_start
from bdlrun.methods.training.batches import Batches
from bdlrun.methods.training.trainer import Trainer, Training

_VALUES_AT_ONCE = 20_000_000
_DRAWS_OF_A_SNAPSHOT = 16


@dataclass
class FitState:
    """`training.theta` goes on as each component's mean."""

    steps: int
    map_lr: float
    training: Training
    # For a method whose steps may blow up.
    tuned: TunedStep | None = None
    # What the method keeps besides, by name.
    own: dict[str, Any] = field(default_factory=dict)
    # A training row's mean NLL in the last epoch of the MAP fit, and in the last after it.
    map_nll: float = 0.0
    last_nll: float = 0.0


@dataclass(kw_only=True)
class Fitted(warm_start.WarmStartedMethod[FitState]):
    """A MAP fit and the climb, then `begin`, then `run_epoch` again and again, then the draws.

    Args:
        chains: The components of the mixture, each from a start of its own.
        draws: From each component. They cost no pass over the training rows.
    """

    chains: int = setting(4, positive)
    draws: int = setting(250, positive)

    amount_keys = ("chains", "draws", "group_size", "compile")
    summed_metrics = ("arrival_passes",)
    # The share of the epochs that go to the MAP fit.
    map_share: ClassVar[float]
    # The most that the climb may take of the epochs after the MAP fit, within a budget.
    climb_share: ClassVar[float] = 0.5

    def prepare_fit(self, begin_passes: int = curvature.PASSES, holdout: float = 0.0) -> Plan:
        """A `holdout` picks the MAP fit's best epoch. All rows count in what follows."""
        problem, seed, chains, search = self.problem, self.seed, self.chains, self.search_passes
        enough_budget(self.budget, search + chains * (begin_passes + 2), "method.chains")
        epochs = (self.budget - search) // chains - begin_passes
        self.map_epochs = max(1, self.length_of_map(epochs))
        self.epochs = epochs - self.map_epochs
        self.climber = Climber(
            problem, self.arrival, usable_allowance(int(self.climb_share * self.epochs))
        )
        self.trainer = Trainer(
            problem, self.batching, seed, chains * epochs, holdout, members=chains
        )
        self.batches = self.trainer.batches
        if holdout:
            rows = np.arange(problem.rows)
            self.batches = Batches(problem, rows, self.batching, seed, chains * epochs, chains)
        self.gradients = self.batches.gradients
        self._at_once = max(1, _VALUES_AT_ONCE // (chains * problem.size))
        self._fitted_at = epochs + 1
        return Plan(
            chains=chains,
            draws_per_chain=self.draws,
            work=self._fitted_at + math.ceil(self.draws / self._at_once),
            unit="step",
            execution=self.trainer.describe(chains),
            shorten_with="method.budget, method.draws",
        )

    def length_of_map(self, epochs: int) -> int:
        return int(self.map_share * epochs)

    def own_epochs(self, state: FitState) -> int:
        """Those that are left for `run_epoch`."""
        return self.epochs - self.climber.charged(state.training.climb)

    @abstractmethod
    def begin(self, state: FitState) -> None:
        """Fill in `state.own`, at the MAP."""

    def run_epoch(self, state: FitState, epoch: int) -> None:
        """One of `own_epochs`, if the method has any use for them."""

    @abstractmethod
    def summary(self, state: FitState) -> Report: ...

    @abstractmethod
    def deviations(
        self, state: FitState, chain: int, count: int, rng: np.random.Generator
    ) -> Tensor:
        """`[count, parameters]`, from the component's mean."""

    def means(self, state: FitState) -> Tensor:
        return state.training.theta

    def init(self) -> FitState:
        chains = list(range(self.chains))
        return FitState(
            0, 0.0, self.trainer.start(chains, 0, self.problem.initial(self.seed, chains))
        )

    def step(self, state: FitState) -> tuple[FitState, Step]:
        draws, status, optimizer = None, {}, self.optimizer
        training, before = state.training, state.steps
        if state.steps < self.map_epochs:
            if not state.map_lr:
                state.map_lr = (
                    warm_start.best_learning_rate(self.trainer, optimizer)
                    if self.search_lr
                    else optimizer.lr
                )
            optimizer = warm_start.with_rate(optimizer, state.map_lr)
            state.map_nll = -self.trainer.run_epoch(state.training, optimizer, self.map_epochs)
            status["train_nll"] = state.map_nll
            if training.epoch == self.map_epochs:
                training.theta.copy_(training.best_theta)
        elif self.climber.is_due(training.climb):
            self.climber.advance(training.climb, training.theta, self.gradients)
            return state, Step(work=0)
        elif state.steps == self.map_epochs:
            if not training.climb.is_over:
                self.climber.judge_without_climb(training.climb, training.gains)
            self.begin(state)
            state.steps += self.climber.charged(training.climb)
        elif state.steps < self._fitted_at:
            with sharing_cores(self.gradients.route.has_own_threads):
                self.run_epoch(state, state.steps - self._fitted_at + self.own_epochs(state))
            if not state.training.theta.isfinite().all():
                raise NonFiniteError(f"{self.title} turned non-finite. Lower method.lr.")
        else:
            first = (state.steps - self._fitted_at) * self._at_once
            draws = self.draw(state, first, min(self._at_once, self.draws - first))
        state.steps += 1
        return state, Step(work=state.steps - before, draws=draws, status=status)

    def draw(self, state: FitState, first: int, count: int) -> Draws:
        chains, means = state.training.chains, self.means(state)
        theta = [
            means[c] + self.deviations(state, c, count, derive(self.seed, "draws", c, first))
            for c in chains
        ]
        indices = list(range(first, first + count))
        return Draws(torch.cat(theta), np.repeat(chains, count).tolist(), indices * len(chains))

    def snapshot(self, state: FitState) -> Draws | None:
        if not state.own:
            return Draws.one_per_chain(state.training.theta, 0)
        return self.draw(state, 0, min(_DRAWS_OF_A_SNAPSHOT, self._at_once))

    def report(self, state: FitState) -> Report:
        return self.climber.reported(state.training.climb, self.summary(state), "method.budget")

    def measure_curvature(self, state: FitState) -> curvature.Curvature:
        return curvature.measure(
            self.gradients, state.training.theta, derive(self.seed, "curvature")
        )

    def normal(self, rng: np.random.Generator, *shape: int) -> Tensor:
        return torch.from_numpy(rng.standard_normal(shape, np.float32)).to(self.problem.device)

    def tuning_notes(self, state: FitState, more: str) -> list[Remark]:
        return [Remark("tuned", f"The MAP fit had the learning rate {state.map_lr:.2g}. {more}")]

    def spread_metrics(self, stds: Tensor) -> dict[str, float]:
        return {"std_over_prior": (stds / self.problem.prior.variances().sqrt()).median().item()}
