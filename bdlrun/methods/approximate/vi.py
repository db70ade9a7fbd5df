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

# Each s starts at this fraction of its conditional deviation, so that the first draws keep the fit.
_FIRST_STD_FRACTION = 0.3
# Adam's first rate for log s. Unlike that of the means, it does not depend on the data's scale.
_RATE_OF_LOG_STD = 0.02


def elbo_gradients(g: Tensor, s_e: Tensor, T: float) -> Tensor:
    """The gradients for m and log s, from the log-posterior's gradient g at theta = m + s e."""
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
    version = 3
    map_fraction = 0.1

    def begin(self, state: FitState) -> None:
        stds = (self.T * self.measure_curvature(state).variances).sqrt()
        log_std = (_FIRST_STD_FRACTION * stds).log()
        # These are Adam's two moments, each for m and for log s.
        moments = torch.zeros(2, 2, *log_std.shape, device=log_std.device)
        state.fit = {"log_std": log_std, "moments": moments}

    def update(self, state: FitState, rows: Tensor, noise: Tensor, step: int) -> Tensor:
        mean, log_std = state.theta, state.fit["log_std"]
        offset = log_std.exp() * noise
        log_likelihood, gradient = self.batches.repeated.with_likelihood(mean + offset, rows)
        both, (first, second) = elbo_gradients(gradient, offset, self.T), state.fit["moments"]
        # This is Adam with its usual decays, 0.9 and 0.999.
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
        return state.fit["log_std"][chain].exp() * self.normal(rng, count, self.problem.size)

    def summary(self, state: FitState) -> Report:
        return self.summary_of(state, state.fit["log_std"].exp(), self._rate(state))
