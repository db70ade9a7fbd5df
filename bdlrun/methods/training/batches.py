"""Minibatches for the methods that follow gradients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.randomness import derive
from bdlrun.problem import Problem


class Batching(NamedTuple):
    """As the config keys of these names."""

    batch_size: int | None = 64
    group_size: int | None = None
    compile: bool | None = None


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
        """`epochs` over all `members` decide whether compiling pays."""
        self.rows, self._problem, self._seed = rows, problem, seed
        self.per_epoch = math.ceil(len(rows) / (batching.batch_size or len(rows)))
        self.size = math.ceil(len(rows) / self.per_epoch)
        self.gradients = problem.gradients(self.size, batching.group_size, len(rows))
        calls = epochs * self.per_epoch // min(members, self.gradients.route.group_size)
        # For the steps on these batches. Any other shape would be compiled anew.
        self.repeated = self.gradients.repeated(calls, epochs * len(rows), batching.compile)

    def epoch(self, positions: Sequence[Sequence[int]]) -> Tensor:
        """Row numbers `[batch, member, row]`, a shuffle for each member's position."""
        orders = np.stack(
            [derive(self._seed, "order", *p).permutation(self.rows) for p in positions]
        )
        repeats = orders[:, : self.per_epoch * self.size - len(self.rows)]
        self._problem.rows_seen -= repeats.size  # an epoch counts each row once
        by_batch = np.hstack([orders, repeats]).reshape(len(positions), self.per_epoch, self.size)
        return self.announced(by_batch.swapaxes(0, 1).copy())

    def announced(self, rows: np.ndarray) -> Tensor:
        """Row numbers `[batch, member, row]` on the device. A stream starts to read them."""
        self._problem.read_ahead(rows.reshape(-1, rows.shape[-1]))
        return torch.from_numpy(rows).to(self._problem.device)
