"""For the methods that improve a diagonal Gaussian by gradients at its own draws."""

import math
from abc import abstractmethod

from bdlrun.methods.base import Remark, Tensor, torch
from bdlrun.methods.fitted import FitState, Fitted
from bdlrun.support.randomness import derive_on

# In nats for each row.
_FAR_WORSE = 0.5


class Variational(Fitted):
    @property
    def total_steps(self) -> int:
        return self.epochs * self.batches.per_epoch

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

    def fading(self, step: int) -> float:
        """A cosine schedule from 1 to 0."""
        return (1 + math.cos(math.pi * step / self.total_steps)) / 2

    def underfit(self, state: FitState) -> list[Remark]:
        text = (
            f"The draws fit the training rows far worse than the MAP fit did (NLL "
            f"{state.last_nll:.2f} against {state.map_nll:.2f}), as diagonal Gaussians often do. "
            "Try method=swag, or method=sghmc method.lr=auto."
        )
        return [Remark("underfit", text)] * (state.last_nll - state.map_nll > _FAR_WORSE)
