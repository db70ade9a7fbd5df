"""Mean-field variational inference (Blundell et al. 2015).

Adam maximises the evidence lower bound of a diagonal Gaussian with the mean m and deviation s. For
a draw theta = m + s e with the log-posterior's gradient g, its gradients are

    g for m,    and    g s e + T for log s.

On a Gaussian posterior, m is its mean and each s^2 is a coordinate's conditional variance.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bdlrun.methods.base import Report, Tensor, torch
from bdlrun.methods.fitted import FitState
from bdlrun.methods.variational import Variational, VariationalSettings
from bdlrun.settings.checks import auto_or_positive, positive, setting

_FIRST_SHARE_OF_A_STD, _RATE_OF_LOG_STD = 0.3, 0.02


@dataclass(kw_only=True)
class ViSettings(VariationalSettings):
    kind: str = "vi"
    chains: int = setting(1, positive)
    draws: int = setting(1000, positive)
    # Adam's first rate for the means. `auto` is that of the MAP fit.
    lr: Any = setting("auto", auto_or_positive)


class MeanField(Variational):
    Settings = ViSettings
    title = "Mean-field variational inference"
    version = 2
    brief: ClassVar = {"budget": 4, "draws": 2, "search_lr": False}
    map_share = 0.1

    def begin(self, state: FitState) -> None:
        log_std = (
            _FIRST_SHARE_OF_A_STD * (self.temperature * self.measured(state).variances).sqrt()
        ).log()
        moments = torch.zeros(2, 2, *log_std.shape, device=log_std.device)
        state.own = {"log_std": log_std, "moments": moments}

    def update(self, state: FitState, rows: Tensor, noise: Tensor, step: int) -> Tensor:
        mean, log_std = state.training.theta, state.own["log_std"]
        offset = log_std.exp() * noise
        log_likelihood, gradient = self.gradients.ascent(mean + offset, rows)
        both, (first, second) = (
            torch.stack([gradient, gradient * offset + self.temperature]),
            state.own["moments"],
        )
        first.lerp_(both, 0.1)
        second.lerp_(both.square(), 0.001)
        correction = (1 - 0.999 ** (step + 1)) ** 0.5 / (1 - 0.9 ** (step + 1))
        moves = first / (second.sqrt() + 1e-8) * (correction * self.fading(state, step))
        mean.add_(moves[0], alpha=self._rate(state))
        log_std.add_(moves[1], alpha=_RATE_OF_LOG_STD)
        return log_likelihood

    def _rate(self, state: FitState) -> float:
        return state.map_lr if self.settings.lr == "auto" else self.settings.lr

    def deviations(
        self, state: FitState, chain: int, count: int, rng: np.random.Generator
    ) -> Tensor:
        return state.own["log_std"][chain].exp() * self.normal(rng, count, self.problem.size)

    def summary(self, state: FitState) -> Report:
        notes = self.chosen(state, f"The means had {self._rate(state):.2g}.") + self.tempered()
        metrics = self.spread(state.own["log_std"].exp())
        return Report(metrics=metrics, notes=notes, warnings=self.underfit(state))
