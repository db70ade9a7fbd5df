"""Minibatches, and the config keys of the methods that follow their gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bdlrun.checks import positive, setting
from bdlrun.core.randomness import derive
from bdlrun.methods.base import State
from bdlrun.methods.training.adam import Adam
from bdlrun.methods.warm_start import WarmStartedMethod
from bdlrun.problem import Problem


class Batching(NamedTuple):
    """The keys of `MinibatchMethod` that decide how batches are cut and computed."""

    batch_size: int | None = 64
    group_size: int | None = None
    compile: bool | None = None


@dataclass(kw_only=True)
class MinibatchMethod(WarmStartedMethod[State]):
    """A method that trains on minibatches.

    Args:
        batch_size: The most rows in a batch. None is all of them.
        optimizer: An `Adam`, for a training that starts from an initialisation.
        group_size: How many members or chains are computed at once. None chooses by the device.
        compile: Whether to compile its steps. None does so if the run is long enough to repay it.
    """

    batch_size: int | None = setting(Batching().batch_size, positive)
    optimizer: Adam = field(default_factory=Adam)
    group_size: int | None = setting(None, positive)
    compile: bool | None = None

    @property
    def batching(self) -> Batching:
        return Batching(self.batch_size, self.group_size, self.compile)


class Batches:
    """An epoch is a shuffle of the rows, cut into equal batches of at most `batch_size` rows.

    Where they do not divide evenly, the last batch is filled up from the start of the shuffle.
    No step then rests on a handful of rows, and every step has the same shape.
    """

    def __init__(
        self,
        problem: Problem,
        rows: np.ndarray,
        batching: Batching,
        seed: int,
        epochs: int,
        members: int = 1,
    ) -> None:
        """`epochs` is the sum over all `members`, and decides whether compiling pays."""
        self.rows, self._problem, self._seed = rows, problem, seed
        self.per_epoch = math.ceil(len(rows) / (batching.batch_size or len(rows)))
        self.size = math.ceil(len(rows) / self.per_epoch)
        self.gradients = problem.gradients(self.size, batching.group_size, len(rows))
        calls = epochs * self.per_epoch // min(members, self.gradients.route.group_size)
        # These may be compiled, so they are only for steps on batches of this size.
        self.repeated = self.gradients.repeated(calls, epochs * len(rows), batching.compile)

    def epoch(self, positions: Sequence[Sequence[int]]) -> Tensor:
        """Row numbers `[batch, member, row]`. Each member's shuffle follows from its position."""
        orders = np.stack(
            [
                derive(self._seed, "order", *position).permutation(self.rows)
                for position in positions
            ]
        )
        repeats = orders[:, : self.per_epoch * self.size - len(self.rows)]
        self._problem.count_rows(-repeats.size)  # an epoch counts each row once
        by_batch = np.hstack([orders, repeats]).reshape(len(positions), self.per_epoch, self.size)
        return self.announced(by_batch.swapaxes(0, 1).copy())

    def announced(self, rows: np.ndarray) -> Tensor:
        """Moves row numbers `[batch, member, row]` to the device, and lets a stream read ahead."""
        self._problem.read_ahead(rows.reshape(-1, rows.shape[-1]))
        return torch.from_numpy(rows).to(self._problem.device)
