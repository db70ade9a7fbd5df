"""Tuning how many leapfrog steps HMC takes, by how far they move the predictions.

Criteria on the weights, such as ChEES (Hoffman et al. 2021), follow directions that no prediction
depends on, and can make trajectories far too long. This one watches the log-likelihoods of
some training rows. It aims for the slowest quarter of them to lose most of their correlation in the
first third of a trajectory, since test rows mix more slowly than training rows do.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

PROBE_ROWS, FIRST_STEPS, PARTS = 64, 30, 3
_CORRELATION, _RATE, _SETTLING = 0.4, 0.3, 6


@dataclass
class TrajectoryLength:
    """The tensors are running means, with an entry for each of the rows."""

    log_steps: float
    log_average: float
    updates: int
    mean: Tensor
    # Over the chains too, so that chains which disagree lengthen the trajectories.
    variance: Tensor
    # Half the squared jump over that variance, which is 1 less the correlation.
    jump: Tensor

    @classmethod
    def first(cls, rows: int, most: int) -> "TrajectoryLength":
        log_steps = math.log(min(FIRST_STEPS, most))
        return cls(log_steps, log_steps, 0, *torch.zeros(3, rows, device="cpu"))

    def steps(self, is_settled: bool) -> int:
        return round(math.exp(self.log_average if is_settled else self.log_steps))

    def update(self, start: Tensor, early: Tensor, acceptance: Tensor, most: int) -> None:
        """From `[chains, rows]`, at the start of the trajectories and after their first part."""
        start, early, weights = (each.float().cpu() for each in (start, early, acceptance))
        self.updates += 1
        rate = max(0.1, 1 / self.updates)
        centre = self.mean if self.updates > 1 else start.mean(0)
        self.variance = self.variance.lerp((start - centre).square().mean(0), rate)
        self.mean = centre.lerp(start.mean(0), rate)
        squares = weights @ (early - start).square().nan_to_num(0, 0) / (weights.sum() + 1e-9)
        # A row that never varies asks for nothing.
        jump = (squares / (2 * self.variance)).nan_to_num(1).clamp(max=3)
        slowest = self.jump.argsort(stable=True)[: math.ceil(len(jump) / 4)]
        self.jump = self.jump.lerp(jump, 0.05)
        if self.updates > _SETTLING:
            shortfall = 1 - _CORRELATION - jump[slowest].mean().item()
            wanted = self.log_steps + _RATE * weights.mean().item() * shortfall
            self.log_steps = min(max(wanted, math.log(PARTS)), math.log(most))
        self.log_average += 0.1 * (self.log_steps - self.log_average)
