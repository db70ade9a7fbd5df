"""For the methods that improve a diagonal Gaussian by gradients at its own draws.

At the temperature T they approximate the posterior to the power 1 / T. Each parameter that the data
holds costs a diagonal Gaussian's draws T / 2 nats of fit, where the posterior itself loses at most
half a nat for each row. With more parameters than rows, the optimum at T = 1 therefore prunes the
network, often until it predicts a constant. The automatic T is rows / parameters, and at most 1.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bdlrun.checks import auto_or_positive, setting
from bdlrun.core.randomness import derive_on
from bdlrun.core.remarks import Remark
from bdlrun.methods.approximate.fitted import FitState, Fitted
from bdlrun.methods.base import Plan

# In nats for each row.
_FAR_WORSE = 0.5


@dataclass(kw_only=True)
class Variational(Fitted):
    """A method that improves a diagonal Gaussian.

    Args:
        temperature: It approximates the posterior to the power 1 / temperature. `auto` is rows /
            parameters, and at most 1.
    """

    temperature: Any = setting("auto", auto_or_positive)

    def prepare(self) -> Plan:
        automatic = min(
            1.0, float(self.problem.row_weights.cpu().double().sum()) / self.problem.size
        )
        self.T = automatic if self.temperature == "auto" else self.temperature
        return self.prepare_fit()

    def total_steps(self, state: FitState) -> int:
        return self.own_epochs(state) * self.batches.per_epoch

    @abstractmethod
    def update(self, state: FitState, rows: Tensor, noise: Tensor, step: int) -> Tensor:
        """One step on a batch, which returns the batch's log-likelihood for each component.

        `noise` is standard normal, and like the means in shape.
        """

    def run_epoch(self, state: FitState, epoch: int) -> None:
        chains, noise = state.training.chains, torch.empty_like(state.training.theta)
        rows = self.batches.epoch([(chain, 1, epoch) for chain in chains])
        generators = [derive_on(noise.device, self.seed, "fit", chain, epoch) for chain in chains]
        found = []
        for batch, own_rows in enumerate(rows):
            for chain_noise, generator in zip(noise, generators, strict=True):
                chain_noise.normal_(generator=generator)
            found.append(self.update(state, own_rows, noise, epoch * len(rows) + batch))
        state.last_nll = -torch.stack(found).mean().item() / self.batches.size

    def cosine_decay(self, state: FitState, step: int) -> float:
        """From 1 to 0."""
        return (1 + math.cos(math.pi * step / self.total_steps(state))) / 2

    def tempered(self) -> list[Remark]:
        if self.T == 1 or self.temperature != "auto":
            return []
        text = (
            f"At temperature {self.T:.2g}, {self.title} aims at a tempered posterior. With more "
            "parameters than rows, it would lose the fit at method.temperature=1."
        )
        return [Remark("tempered", text)]

    def underfit(self, state: FitState) -> list[Remark]:
        text = (
            f"The draws fit the training rows far worse than the MAP fit did (NLL "
            f"{state.last_nll:.2f} against {state.map_nll:.2f}), as diagonal Gaussians often do. "
            "Lower method.temperature, or use method=sghmc."
        )
        return [Remark("underfit", text)] if state.last_nll - state.map_nll > _FAR_WORSE else []
