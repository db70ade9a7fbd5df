"""For the methods that fit a distribution to each chain, and then draw from their mixture."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from bdlrun.errors import NonFiniteError
from bdlrun.methods import curvature, warm_start
from bdlrun.methods.arrival import Arrival, after_a_fit
from bdlrun.methods.base import Draws, Method, Plan, Problem, Remark, Report, Step, Tensor, torch
from bdlrun.methods.batches import Batches
from bdlrun.methods.step_tuning import TunedStep
from bdlrun.methods.trainer import Trainer, Training
from bdlrun.settings.checks import enough_budget, positive, setting
from bdlrun.support.devices import sharing_cores
from bdlrun.support.randomness import derive

_VALUES_AT_ONCE = 20_000_000
_DRAWS_OF_A_SNAPSHOT = 16


@dataclass(kw_only=True)
class FittedSettings(warm_start.WarmStartSettings):
    # The components of the mixture, each from a start of its own.
    chains: int = setting(4, positive)
    # From each component. They cost no pass over the training rows.
    draws: int = setting(250, positive)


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


class Fitted(Method[FitState]):
    """A MAP fit and the climb, then `begin`, then `run_epoch` again and again, then the draws."""

    amount_keys = ("chains", "draws", "group_size", "compile")
    summed_metrics = ("arrival_passes",)
    # The share of the epochs that go to the MAP fit.
    map_share: ClassVar[float]
    # The most that the climb may take of the epochs after the MAP fit, within a budget.
    climb_share: ClassVar[float] = 0.5

    def __init__(
        self,
        problem: Problem,
        settings: Any,
        seed: int,
        begin_passes: int = curvature.PASSES,
        holdout: float = 0.0,
    ) -> None:
        """A `holdout` picks the MAP fit's best epoch. All rows count in what follows."""
        super().__init__(problem, settings, seed)
        chains, search = settings.chains, warm_start.SEARCH_PASSES * settings.search_lr
        enough_budget(settings.budget, search + chains * (begin_passes + 2), "method.chains")
        epochs = (settings.budget - search) // chains - begin_passes
        self.map_epochs = max(1, self.length_of_map(epochs))
        self.epochs = epochs - self.map_epochs
        allowance = int(self.climb_share * self.epochs)
        self.arrival = Arrival(problem, settings.arrival, after_a_fit(allowance))
        self.trainer = Trainer(problem, settings, seed, chains * epochs, holdout, members=chains)
        self.batches = self.trainer.batches
        if holdout:
            rows = np.arange(problem.rows)
            self.batches = Batches(problem, rows, settings, seed, chains * epochs, chains)
        self.gradients = self.batches.gradients
        self._at_once = max(1, _VALUES_AT_ONCE // (chains * problem.size))
        self._fitted_at = epochs + 1
        self.plan = Plan(
            chains=chains,
            draws_per_chain=settings.draws,
            work=self._fitted_at + math.ceil(settings.draws / self._at_once),
            unit="step",
            execution=self.trainer.describe(chains),
            shorten_with="method.budget, method.draws",
        )

    def length_of_map(self, epochs: int) -> int:
        return int(self.map_share * epochs)

    def own_epochs(self, state: FitState) -> int:
        """Those that are left for `run_epoch`."""
        return self.epochs - self.arrival.charged(state.training.climb)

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
        chains = list(range(self.settings.chains))
        return FitState(
            0, 0.0, self.trainer.start(chains, 0, self.problem.initial(self.seed, chains))
        )

    def step(self, state: FitState) -> tuple[FitState, Step]:
        draws, status, optimizer = None, {}, self.settings.optimizer
        training, before = state.training, state.steps
        if state.steps < self.map_epochs:
            if not state.map_lr:
                is_searched = self.settings.search_lr
                state.map_lr = (
                    warm_start.searched(self.trainer, optimizer) if is_searched else optimizer.lr
                )
            optimizer = warm_start.with_rate(optimizer, state.map_lr)
            state.map_nll = -self.trainer.run_epoch(state.training, optimizer, self.map_epochs)
            status["train_nll"] = state.map_nll
            if training.epoch == self.map_epochs:
                training.theta.copy_(training.best_theta)
        elif self.arrival.is_due(training.climb):
            self.arrival.advance(training.climb, training.theta, self.gradients)
            return state, Step(work=0)
        elif state.steps == self.map_epochs:
            if not training.climb.is_over:
                self.arrival.judge_without_climb(training.climb, training.gains)
            self.begin(state)
            state.steps += self.arrival.charged(training.climb)
        elif state.steps < self._fitted_at:
            with sharing_cores(self.gradients.route.has_own_threads):
                self.run_epoch(state, state.steps - self._fitted_at + self.own_epochs(state))
            if not state.training.theta.isfinite().all():
                raise NonFiniteError(f"{self.title} turned non-finite. Lower method.lr.")
        else:
            first = (state.steps - self._fitted_at) * self._at_once
            draws = self.draws(state, first, min(self._at_once, self.settings.draws - first))
        state.steps += 1
        return state, Step(work=state.steps - before, draws=draws, status=status)

    def draws(self, state: FitState, first: int, count: int) -> Draws:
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
        return self.draws(state, 0, min(_DRAWS_OF_A_SNAPSHOT, self._at_once))

    def report(self, state: FitState) -> Report:
        return self.arrival.reported(state.training.climb, self.summary(state), "method.budget")

    def measured(self, state: FitState) -> curvature.Curvature:
        return curvature.measure(
            self.gradients, state.training.theta, derive(self.seed, "curvature")
        )

    def normal(self, rng: np.random.Generator, *shape: int) -> Tensor:
        return torch.from_numpy(rng.standard_normal(shape, np.float32)).to(self.problem.device)

    def chosen(self, state: FitState, more: str) -> list[Remark]:
        return [Remark("tuned", f"The MAP fit had the learning rate {state.map_lr:.2g}. {more}")]

    def spread(self, stds: Tensor) -> dict[str, float]:
        return {"std_over_prior": (stds / self.problem.prior.variances().sqrt()).median().item()}
