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

from bdlrun.core.devices import precise
from bdlrun.problem import Problem

# The fits of this many training rows are watched.
PROBE_ROWS = 64
# Tuning starts from trajectories of this many steps.
_FIRST_STEPS = 30
# The fits are probed after the first of this many parts of a trajectory.
_PARTS = 3
# The slowest rows should keep this much of their correlation at that point.
_CORRELATION = 0.4
# The log of the length moves at this rate towards that target.
_RATE = 0.3
# The length stays as it is for this many iterations, until the rows' variances are known.
_BURN_IN = 6
# A row's loss is at least this, so that its logarithm is finite.
_LEAST_LOSS = 1e-15


def steps_to_probe(steps: int) -> int:
    """After how many of a trajectory's steps the rows' fits are probed."""
    return max(1, round(steps / _PARTS))


@torch.no_grad()
def row_fits(problem: Problem, theta: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    """What is watched of each row, `[chains, rows]`: its log-likelihood, or the log of its loss."""
    likelihood, outputs = problem.likelihood, problem.network.outputs(theta, inputs)
    if likelihood.of_one_target.task != "classification":
        return likelihood.log_prob(outputs, targets)
    # The log-likelihood of a row that is sure of its class is near 0, but for rare spikes.
    losses = -likelihood.log_prob(precise(outputs), targets)
    return losses.clamp(min=_LEAST_LOSS).log()


@dataclass
class TrajectoryLength:
    """The tensors are running means, with an entry for each of the rows."""

    log_steps: float
    log_average: float
    updates: int
    mean: Tensor
    # This is taken over the chains too, so that chains which disagree lengthen the trajectories.
    variance: Tensor
    # Half the squared jump over that variance, which is 1 less the correlation.
    jump: Tensor

    @classmethod
    def first(cls, rows: int, most: int) -> "TrajectoryLength":
        log_steps = math.log(min(_FIRST_STEPS, most))
        return cls(log_steps, log_steps, 0, *torch.zeros(3, rows, device="cpu"))

    def steps(self, is_warm: bool) -> int:
        return round(math.exp(self.log_average if is_warm else self.log_steps))

    def update(self, start: Tensor, early: Tensor, acceptance: Tensor, most: int) -> None:
        """Takes the `row_fits` at the start of the trajectories, and after their first part."""
        start, early, weights = (values.float().cpu() for values in (start, early, acceptance))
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
        if self.updates > _BURN_IN:
            shortfall = 1 - _CORRELATION - jump[slowest].mean().item()
            wanted = self.log_steps + _RATE * weights.mean().item() * shortfall
            self.log_steps = min(max(wanted, math.log(_PARTS)), math.log(most))
        self.log_average += 0.1 * (self.log_steps - self.log_average)
