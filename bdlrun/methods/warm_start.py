"""A MAP fit for a method to start from, with a learning rate that is tried out."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from bdlrun.errors import NonFiniteError
from bdlrun.methods.trainer import Trainer
from bdlrun.settings import checks
from bdlrun.settings.checks import setting
from bdlrun.settings.method import AdamSettings, MinibatchSettings

# Shares of `optimizer.lr`. Each costs a pass.
SHARES = (1.0, 0.2, 0.04, 0.008)


@dataclass(kw_only=True)
class WarmStartSettings(MinibatchSettings):
    # Passes over the training rows, summed over the chains, with all tuning included.
    budget: int = setting(1000, checks.positive)
    # Whether lower rates than `optimizer.lr` are tried for the MAP fit, for an epoch each.
    search_lr: bool = True


def searched(trainer: Trainer, optimizer: AdamSettings) -> float:
    """The rate whose first epoch fits the training rows best. A lower one must win clearly."""
    best, best_score = optimizer.lr * SHARES[-1], -math.inf
    start = trainer.problem.initial(trainer.seed, [0])
    for share in SHARES:
        with suppress(NonFiniteError):
            trial = with_rate(optimizer, optimizer.lr * share)
            score = trainer.run_epoch(trainer.start([0], 0, start), trial, 2)
            if score > best_score + 0.01:
                best, best_score = trial.lr, score
    return best


def with_rate(optimizer: AdamSettings, lr: float) -> AdamSettings:
    return replace(optimizer, lr=lr, final_lr=optimizer.final_lr * lr / optimizer.lr)
