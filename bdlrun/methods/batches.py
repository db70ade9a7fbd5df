"""Minibatches for the methods that follow gradients."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bdlrun.bayes.gradients import Gradients, choose_gradients
from bdlrun.bayes.problem import Problem
from bdlrun.randomness import derive

# Compiling takes up to a minute. It is repaid by a run of roughly five minutes or more.
_COMPILE_FROM_STEPS = 100_000
_COMPILE_FROM_MULTIPLICATIONS = 5e12


class Batches:
    """An epoch is a shuffle of the rows, cut into equal batches of at most `largest` rows.

    Where they do not divide evenly, the last batch is filled up from the start of the shuffle.
    No step then rests on a handful of rows, and every step has the same shape.
    """

    def __init__(self, rows: np.ndarray, largest: int | None, seed: int) -> None:
        self.rows = rows
        self.per_epoch = math.ceil(len(rows) / (largest or len(rows)))
        self.size = math.ceil(len(rows) / self.per_epoch)
        self._seed = seed

    def epoch(self, positions: Sequence[Sequence[int]], device: torch.device) -> Tensor:
        """Row numbers `[batch, member, row]`, a shuffle for each member's position."""
        orders = np.stack(
            [derive(self._seed, "order", *p).permutation(self.rows) for p in positions]
        )
        filled = np.hstack([orders, orders[:, : self.per_epoch * self.size - len(self.rows)]])
        by_batch = filled.reshape(len(positions), self.per_epoch, self.size).swapaxes(0, 1)
        return torch.from_numpy(np.ascontiguousarray(by_batch)).to(device)

    def gradients(
        self, problem: Problem, epochs: int, group_size: int | None, compiled: bool | None
    ) -> Gradients:
        """The way to differentiate that suits this many epochs in all."""
        if compiled is None:
            multiplications = epochs * len(self.rows) * problem.network.row_cost.multiplications
            compiled = _can_gain_from_compiling(problem) and (
                epochs * self.per_epoch >= _COMPILE_FROM_STEPS
                or multiplications >= _COMPILE_FROM_MULTIPLICATIONS
            )
        return choose_gradients(problem, self.size, group_size, compiled)


def _can_gain_from_compiling(problem: Problem) -> bool:
    if problem.device.type == "cpu":
        # Set by models whose time goes to library calls, which compiled code makes no faster.
        return not getattr(problem.network.module, "eager_on_cpu", False)
    return problem.device.type == "cuda"
