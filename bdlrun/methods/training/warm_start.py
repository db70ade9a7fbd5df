"""A MAP fit for a method to start from, with a learning rate that is tried out."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from bdlrun.checks import Count, positive, setting
from bdlrun.errors import NonFiniteError
from bdlrun.methods.base import State
from bdlrun.methods.training.keys import Adam, MinibatchMethod
from bdlrun.methods.training.trainer import Trainer

# Multiples of `optimizer.lr` to try, and the epochs for each. One epoch would favour a rate so
# high that it kills the hidden units, since that fits the class frequencies soonest.
_SHARES, _EPOCHS = (1.0, 0.2, 0.04, 0.008), 2


@dataclass(kw_only=True)
class WarmStartedMethod(MinibatchMethod[State]):
    """A method that goes on from a MAP fit.

    Args:
        budget: Passes over the training rows, summed over the chains, with all tuning included.
        usual_budget: The budget where none is given. The climb then comes on top of it.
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
        return len(_SHARES) * _EPOCHS if self.search_lr else 0


def best_learning_rate(trainer: Trainer, optimizer: Adam) -> float:
    """The rate is lowered for as long as that fits the training rows clearly better."""
    best, best_score = optimizer.lr * _SHARES[-1], -math.inf
    start = trainer.problem.initial(trainer.seed, [0])
    for share in _SHARES:
        trial, training = with_rate(optimizer, optimizer.lr * share), trainer.start([0], 0, start)
        with suppress(NonFiniteError):
            scores = [trainer.run_epoch(training, trial, 3 * _EPOCHS) for _ in range(_EPOCHS)]
            if scores[-1] < best_score + 0.01:
                break
            best, best_score = trial.lr, scores[-1]
    return best


def with_rate(optimizer: Adam, lr: float) -> Adam:
    return replace(optimizer, lr=lr, final_lr=optimizer.final_lr * lr / optimizer.lr)
