"""What an engine does: one sweep of all chains, given its random numbers."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from bdlrun.methods.mcmc.gibbs.blocks import Blocks
from bdlrun.problem import Problem


@dataclass(frozen=True)
class SweepRule:
    """What stays the same from sweep to sweep."""

    problem: Problem
    blocks: Blocks
    batch_size: int
    # 1 as in the paper, or N / n so that the batch stands for all the data.
    likelihood_scale: float = 1.0
    # Leave rejected blocks in the working vector until the sweep ends, as eeyore 0.0.20 does.
    # This does not keep the target distribution.
    keep_rejected: bool = False


@dataclass(frozen=True)
class Sweep:
    theta: Tensor
    accepted: Tensor  # [chains, blocks]
    log_ratios: Tensor  # [chains, blocks]
    log_likelihood: Tensor  # [chains]: of the batch, unscaled, as the engine last knew it


class Engine(Protocol):
    name: str
    has_own_threads: bool
    # Sweeps that make a step neither long nor dominated by overhead.
    sweeps_per_step: int

    def sweep(
        self, theta: Tensor, proposal: Tensor, log_uniforms: Tensor, rows: Tensor | None
    ) -> Sweep:
        """Offer each block its values in `proposal`, in turn.

        A block is accepted if its log Metropolis ratio is finite and above its entry in
        `log_uniforms`. `rows` is `[chains, batch]`, or None for all the data.
        """
