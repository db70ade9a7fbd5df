"""The phases of the methods that fit a distribution to each chain, and draw from their mixture."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bdlrun.checks import enough_budget, positive, setting
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.errors import NonFiniteError
from bdlrun.methods.adaptation import curvature
from bdlrun.methods.adaptation.step_tuning import TunedStep
from bdlrun.methods.base import Draws, Phase, Plan, Report, Step
from bdlrun.methods.training.batches import Batches
from bdlrun.methods.training.map_fit import MapFitState, MapStartedMethod
from bdlrun.methods.training.trainer import Trainer
from bdlrun.methods.warm_start import usable_allowance

# One step hands over draws with at most this many values in all, which bounds the memory.
_VALUES_AT_ONCE = 20_000_000
# A point of the cost curve is scored on this many draws from each component.
_DRAWS_OF_A_SNAPSHOT = 16


@dataclass(kw_only=True)
class FitState(MapFitState):
    """`theta` goes on as each component's mean. `begin` counts as one epoch."""

    # What the method keeps of its distribution besides the means, by name.
    fit: dict[str, Any] = field(default_factory=dict)
    # This is set by a method whose steps may diverge.
    tuned: TunedStep | None = None
    # A training row's mean NLL in the last epoch after the MAP fit.
    last_nll: float = 0.0
    # How many draws each component has given.
    draws_made: int = 0


@dataclass(kw_only=True)
class Fitted(MapStartedMethod[FitState]):
    """A MAP fit and the warm start, then `begin`, then `run_epoch` repeatedly, then the draws.

    Args:
        chains: The components of the mixture, each from a start of its own.
        draws: How many each component gives. They cost no pass over the training rows.
    """

    chains: int = setting(4, positive)
    draws: int = setting(250, positive)

    amount_keys = ("chains", "draws", "group_size", "compile")
    summed_metrics = ("arrival_passes",)
    # The fraction of the epochs that go to the MAP fit.
    map_fraction: ClassVar[float]
    # Within a budget, the warm start may take this fraction of the epochs after the MAP fit.
    warm_start_fraction: ClassVar[float] = 0.5

    def prepare_fit(self, begin_passes: int = curvature.PASSES, holdout: float = 0.0) -> Plan:
        """A `holdout` picks the MAP fit's best epoch. All rows count in what follows."""
        problem, seed, chains, search = self.problem, self.seed, self.chains, self.search_passes
        enough_budget(self.budget, search + chains * (begin_passes + 2), "method.chains")
        epochs = (self.budget - search) // chains - begin_passes
        self.map_epochs = max(1, self.length_of_map(epochs))
        self.epochs = epochs - self.map_epochs
        allowance = usable_allowance(int(self.warm_start_fraction * self.epochs))
        self.warm_start = self.plan_warm_start(allowance)
        self.trainer = Trainer(
            problem, self.batching, seed, chains * epochs, holdout, members=chains
        )
        self.search = self.trainer.plan_search(self.warm_start)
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
        return int(self.map_fraction * epochs)

    def fitting_epochs(self, state: FitState) -> int:
        """The epochs that the MAP fit and the warm start have left for `run_epoch`."""
        return self.epochs - self.warm_start.charged(state.warm_start)

    @abstractmethod
    def begin(self, state: FitState) -> None:
        """Fills in `state.fit` from the MAP."""

    def run_epoch(self, state: FitState, epoch: int) -> None:
        """Takes one of the `fitting_epochs`, if the method has any use for them."""

    @abstractmethod
    def summary(self, state: FitState) -> Report:
        """The report on the fitted distribution."""

    @abstractmethod
    def deviations(
        self, state: FitState, chain: int, count: int, rng: np.random.Generator
    ) -> Tensor:
        """Draws of one component, less its mean: `[count, parameters]`."""

    def means(self, state: FitState) -> Tensor:
        return state.theta

    def init(self) -> FitState:
        return FitState(training=self.first_training(self.trainer, self.chains))

    def phases(self) -> list[Phase[FitState]]:
        return [
            self.map_fit_phase(self.trainer, self.map_epochs, self.warm_start),
            self.plateau_phase(self.trainer, self.search),
            self.warm_start.phase(self.gradients),
            Phase("start", self._start, lambda state: state.epoch > self.map_epochs),
            Phase("fitting", self._fit, self._is_fitted, backend=self.gradients),
            Phase("sampling", self._sample),
        ]

    def work_done(self, state: FitState) -> int:
        return state.epoch + math.ceil(state.draws_made / self._at_once)

    def _is_fitted(self, state: FitState) -> bool:
        return state.epoch >= self._fitted_at

    def _start(self, state: FitState) -> Step:
        self.begin(state)
        state.epoch += 1 + self.warm_start.charged(state.warm_start)
        return Step()

    def _fit(self, state: FitState) -> Step:
        first_epoch = self._fitted_at - self.fitting_epochs(state)
        self.run_epoch(state, state.epoch - first_epoch)
        if not state.theta.isfinite().all():
            raise NonFiniteError(f"{self.title} turned non-finite. Lower method.lr.")
        state.epoch += 1
        return Step()

    def _sample(self, state: FitState) -> Step:
        first, count = state.draws_made, min(self._at_once, self.draws - state.draws_made)
        state.draws_made += count
        return Step(draws=self.draw(state, first, count))

    def draw(self, state: FitState, first: int, count: int) -> Draws:
        chains, means = state.training.chains, self.means(state)
        theta = []
        for chain in chains:
            rng = derive(self.seed, "draws", chain, first)
            theta.append(means[chain] + self.deviations(state, chain, count, rng))
        indices = list(range(first, first + count))
        return Draws(torch.cat(theta), np.repeat(chains, count).tolist(), indices * len(chains))

    def snapshot(self, state: FitState) -> Draws | None:
        if not state.fit:
            return Draws.one_per_chain(state.theta, 0)
        return self.draw(state, 0, min(_DRAWS_OF_A_SNAPSHOT, self._at_once))

    def report(self, state: FitState) -> Report:
        report = self.warm_start.reported(state.warm_start, self.summary(state), "method.budget")
        return self.search.reviewed(report, self.means(state))

    def measure_curvature(self, state: FitState) -> curvature.Curvature:
        return curvature.measure(self.gradients, state.theta, derive(self.seed, "curvature"))

    def normal(self, rng: np.random.Generator, *shape: int) -> Tensor:
        return torch.from_numpy(rng.standard_normal(shape, np.float32)).to(self.problem.device)

    def tuning_notes(self, state: FitState, more: str) -> list[Remark]:
        return [Remark("tuned", f"The MAP fit had the learning rate {state.map_lr:.2g}. {more}")]

    def spread_metrics(self, stds: Tensor) -> dict[str, float]:
        return {"std_over_prior": (stds / self.problem.prior.variances().sqrt()).median().item()}
