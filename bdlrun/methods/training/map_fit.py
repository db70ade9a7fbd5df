"""The MAP fit by Adam that a minibatch sampler or a fitted distribution starts from."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from bdlrun.checks import Count, positive, setting
from bdlrun.errors import NonFiniteError
from bdlrun.methods.base import Phase, Step
from bdlrun.methods.training.adam import Adam
from bdlrun.methods.training.batches import MinibatchMethod
from bdlrun.methods.training.plateau import PlateauSearch
from bdlrun.methods.training.trainer import Trainer, Training
from bdlrun.methods.warm_start import WarmStart, WarmStartState

# The search for a learning rate tries these multiples of `optimizer.lr`.
_RATE_FACTORS = (1.0, 0.2, 0.04, 0.008)
# Each rate gets this many epochs. One epoch would favour a rate so high that it kills the hidden
# units, since that fits the class frequencies soonest.
_TRIAL_EPOCHS = 2
# A lower rate must fit a training row better by this many nats.
_CLEAR_GAIN = 0.01


def best_learning_rate(trainer: Trainer, optimizer: Adam) -> float:
    """Lowers the rate for as long as that fits the training rows clearly better."""
    best_rate, best_score = optimizer.lr * _RATE_FACTORS[-1], -math.inf
    start = trainer.problem.initial(trainer.seed, [0])
    for factor in _RATE_FACTORS:
        trial, training = optimizer.with_rate(optimizer.lr * factor), trainer.start([0], 0, start)
        with suppress(NonFiniteError):
            for _ in range(_TRIAL_EPOCHS):
                # The trial is the first third of a schedule, in which the rate stays high.
                score = trainer.run_epoch(training, trial, 3 * _TRIAL_EPOCHS)
            if score < best_score + _CLEAR_GAIN:
                break
            best_rate, best_score = trial.lr, score
    return best_rate


@dataclass(kw_only=True)
class MapFitState:
    """The method goes on to move `training.theta` after the MAP fit."""

    training: Training
    # The epochs of each chain so far, with those of the MAP fit and those paid for the warm start.
    epoch: int = 0
    # The MAP fit's first learning rate, which is 0 until it has been chosen.
    map_lr: float = 0.0
    # A training row's mean NLL in the MAP fit's last epoch.
    map_nll: float = 0.0

    @property
    def theta(self) -> Tensor:
        return self.training.theta

    @property
    def warm_start(self) -> WarmStartState:
        return self.training.warm_start


State = TypeVar("State", bound=MapFitState)


@dataclass(kw_only=True)
class MapStartedMethod(MinibatchMethod[State]):
    """A method that goes on from a MAP fit.

    Args:
        budget: Passes over the training rows, summed over the chains, with all tuning included.
        usual_budget: The budget where none is given. The warm start then comes on top of it.
        search_lr: Whether lower rates than `optimizer.lr` are tried for the MAP fit, for two
            epochs each.
    """

    budget: Count = setting(None, positive)
    usual_budget: int = setting(1000, positive)
    search_lr: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_length(budget=self.usual_budget)

    @property
    def search_passes(self) -> int:
        """The most that the search for a learning rate costs."""
        return len(_RATE_FACTORS) * _TRIAL_EPOCHS if self.search_lr else 0

    def first_training(self, trainer: Trainer, chains: int) -> Training:
        return trainer.start(list(range(chains)), 0, self.problem.initial(self.seed, range(chains)))

    def map_fit_phase(self, trainer: Trainer, epochs: int, warm_start: WarmStart) -> Phase[State]:
        """So many epochs of Adam. Each chain ends at the best of them, if rows are held out."""

        def run_epoch(state: State) -> Step:
            if not state.map_lr and self.search_lr:
                state.map_lr = best_learning_rate(trainer, self.optimizer)
            state.map_lr = state.map_lr or self.optimizer.lr
            optimizer = self.optimizer.with_rate(state.map_lr)
            state.map_nll = -trainer.run_epoch(state.training, optimizer, epochs)
            state.epoch += 1
            return Step(status={"train_nll": state.map_nll})

        def finish(state: State) -> None:
            state.theta.copy_(state.training.best_theta)
            warm_start.judge_adam(state.warm_start, state.training.gains)

        return Phase("MAP fit", run_epoch, lambda state: state.epoch >= epochs, finish)

    def plateau_phase(self, trainer: Trainer, search: PlateauSearch) -> Phase[State]:
        """The search that follows the MAP fit, and takes each chain off a plateau."""

        def take_pass(state: State) -> Step:
            trainer.run_search_pass(state.training, search)
            return Step()

        return Phase("plateau", take_pass, lambda state: state.training.is_past(search))
