"""Mean-field variational inference (Blundell et al. 2015).

Adam maximises the evidence lower bound of a diagonal Gaussian with the mean m and deviation s. For
a draw theta = m + s e with the log-posterior's gradient g, its gradients are

    g for m,    and    g s e + T for log s.

On a Gaussian posterior, m is its mean and each s^2 is a coordinate's conditional variance.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun.checks import auto_or_positive, positive, setting
from bdlrun.methods.approximate.fitted import FitState
from bdlrun.methods.approximate.variational import Variational
from bdlrun.methods.base import Report

_FIRST_SHARE_OF_A_STD, _RATE_OF_LOG_STD = 0.3, 0.02


def elbo_gradients(g: Tensor, s_e: Tensor, T: float) -> Tensor:
    """For m and for log s, stacked. g is the log-posterior's gradient at theta = m + s e."""
    return torch.stack([g, g * s_e + T])


@dataclass(kw_only=True)
class VI(Variational):
    """A diagonal Gaussian, fitted by mean-field variational inference.

    Args:
        lr: Adam's first rate for the means. `auto` is that of the MAP fit.
    """

    chains: int = setting(1, positive)
    draws: int = setting(1000, positive)
    lr: Any = setting("auto", auto_or_positive)

    kind = "vi"
    title = "Mean-field variational inference"
    version = 2
    map_share = 0.1

    def begin(self, state: FitState) -> None:
        log_std = (
            _FIRST_SHARE_OF_A_STD * (self.T * self.measure_curvature(state).variances).sqrt()
        ).log()
        moments = torch.zeros(2, 2, *log_std.shape, device=log_std.device)
        state.own = {"log_std": log_std, "moments": moments}

    def update(self, state: FitState, rows: Tensor, noise: Tensor, step: int) -> Tensor:
        mean, log_std = state.training.theta, state.own["log_std"]
        offset = log_std.exp() * noise
        log_likelihood, gradient = self.batches.repeated.with_likelihood(mean + offset, rows)
        both, (first, second) = elbo_gradients(gradient, offset, self.T), state.own["moments"]
        first.lerp_(both, 0.1)
        second.lerp_(both.square(), 0.001)
        correction = (1 - 0.999 ** (step + 1)) ** 0.5 / (1 - 0.9 ** (step + 1))
        moves = first / (second.sqrt() + 1e-8) * (correction * self.cosine_decay(state, step))
        mean.add_(moves[0], alpha=self._rate(state))
        log_std.add_(moves[1], alpha=_RATE_OF_LOG_STD)
        return log_likelihood

    def _rate(self, state: FitState) -> float:
        return state.map_lr if self.lr == "auto" else self.lr

    def deviations(
        self, state: FitState, chain: int, count: int, rng: np.random.Generator
    ) -> Tensor:
        return state.own["log_std"][chain].exp() * self.normal(rng, count, self.problem.size)

    def summary(self, state: FitState) -> Report:
        notes = (
            self.tuning_notes(state, f"The means had {self._rate(state):.2g}.") + self.tempered()
        )
        metrics = self.spread_metrics(state.own["log_std"].exp())
        return Report(metrics=metrics, notes=notes, warnings=self.underfit(state))
