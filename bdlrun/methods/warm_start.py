"""A MAP fit for a method to start from, with a learning rate that is tried out."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from bdlrun.errors import NonFiniteError
from bdlrun.methods.trainer import Trainer
from bdlrun.settings import checks
from bdlrun.settings.checks import setting
from bdlrun.settings.method import AdamSettings, Length, MinibatchSettings

# Shares of `optimizer.lr`, and the epochs that each is tried for. The first epoch alone would
# favour a rate that kills the units, since that learns the classes' shares soonest.
_SHARES, _EPOCHS = (1.0, 0.2, 0.04, 0.008), 2
SEARCH_PASSES = len(_SHARES) * _EPOCHS


@dataclass(kw_only=True)
class WarmStartSettings(MinibatchSettings):
    # Passes over the training rows, summed over the chains, with all tuning included. Left out,
    # it is `usual_budget`.
    budget: Length = setting(None, checks.positive)
    usual_budget: int = setting(1000, checks.positive)
    # Whether lower rates than `optimizer.lr` are tried for the MAP fit, for two epochs each.
    search_lr: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_length(budget=self.usual_budget)


def searched(trainer: Trainer, optimizer: AdamSettings) -> float:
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


def with_rate(optimizer: AdamSettings, lr: float) -> AdamSettings:
    return replace(optimizer, lr=lr, final_lr=optimizer.final_lr * lr / optimizer.lr)
