"""Minibatches for the methods that follow gradients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bdlrun.compute.randomness import derive
from bdlrun.core.problem import Problem

# Compiling takes up to a minute. It is repaid by a run of roughly five minutes or more.
_COMPILE_FROM_STEPS = 100_000
_COMPILE_FROM_MULTIPLICATIONS = 5e12
# A GPU gains by the launches that a graph saves, and a little for each multiplication. These are
# estimates, and not measured.
_SECONDS_TO_COMPILE, _SECONDS_TO_LAUNCH_A_TENSOR, _SECONDS_SAVED_ON_A_GPU = 60, 5e-5, 5e-14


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
        compiled = batching.compile
        if compiled is None:
            compiled = _compiling_pays(problem, epochs * self.per_epoch, self.size, members)
        self.gradients = problem.gradients(self.size, batching.group_size, compiled, len(rows))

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


def _compiling_pays(problem: Problem, steps: int, batch_size: int, members: int) -> bool:
    """`steps` are summed over the members."""
    multiplications = steps * batch_size * problem.network.row_cost.multiplications
    if problem.device.type == "cuda":
        # Members that are computed together share their launches.
        launches = (
            steps / (members if problem.network.batches_well else 1) * len(problem.network.slots)
        )
        seconds = launches * _SECONDS_TO_LAUNCH_A_TENSOR + multiplications * _SECONDS_SAVED_ON_A_GPU
        return seconds >= _SECONDS_TO_COMPILE
    # The attribute is set by models whose time goes to library calls, which gain nothing.
    if problem.device.type != "cpu" or getattr(problem.network.module, "eager_on_cpu", False):
        return False
    return steps >= _COMPILE_FROM_STEPS or multiplications >= _COMPILE_FROM_MULTIPLICATIONS
