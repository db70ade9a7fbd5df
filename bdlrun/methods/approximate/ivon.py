"""The improved variational online Newton method (Shen et al. 2024), as a mixture.

Each component is a diagonal Gaussian with the mean m and the variances T / H. A step draws theta,
takes the log-posterior's gradient g there, and estimates the curvature as C = -g (theta - m) H / T:

    H <- H + r (C - H) + r^2 (C - H)^2 / (2 H);    m <- m + lr * momentum(g) / H.

The paper keeps a Gaussian prior's precision apart from the likelihood's. Here H holds both, so any
prior serves. H starts from the measured curvature. Its fixed point is that of mean-field VI.
The step of m is clipped at a share of each parameter's deviation.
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

_MOMENTUM, _STIFFEST, _HIGHEST_RATE = 0.9, 2.0, 0.1
# In deviations. A deep network's first draws can fit so badly that their steps would blow it up.
_LONGEST_STEP = 0.1


def precision_update(H: Tensor, g: Tensor, xi: Tensor, r: float, T: float) -> Tensor:
    """For the gradient g at theta = m + sqrt(T / H) xi. The square keeps H positive."""
    C_over_H = -g * xi / (T * torch.sqrt(H / T))
    change = r * (C_over_H - 1)
    return H * (1 + change + change.square() / 2)


def mean_update(m: Tensor, momentum: Tensor, H: Tensor, lr: Tensor) -> Tensor:
    """Newton's step, clipped in units of each parameter's deviation."""
    root = H.sqrt()
    return m + (lr * momentum / root).clamp(-_LONGEST_STEP, _LONGEST_STEP) / root


@dataclass(kw_only=True)
class IVON(Variational):
    """A mixture of diagonal Gaussians, fitted by the improved variational online Newton method.

    Args:
        lr: The first rate of the means. `auto` is what the stiffest direction allows.
        renewals: How many times over H is renewed in the run. So r is this over the steps.
    """

    lr: Any = setting("auto", auto_or_positive)
    renewals: float = setting(5.0, positive)

    kind = "ivon"
    title = "IVON mixture"
    version = 2
    map_share = 0.3

    def begin(self, state: FitState) -> None:
        found, lr = self.measure_curvature(state), self.lr
        rate = (_STIFFEST / found.max_eigenvalue).clamp(max=_HIGHEST_RATE)
        state.own = {
            "precision": 1 / found.variances,
            "momentum": torch.zeros_like(found.variances),
            "lr": rate if lr == "auto" else torch.full_like(rate, lr),
        }

    def update(self, state: FitState, rows: Tensor, noise: Tensor, step: int) -> Tensor:
        m, own = state.training.theta, state.own
        theta = m + noise / torch.sqrt(own["precision"] / self.T)
        log_likelihood, g = self.batches.repeated.with_likelihood(theta, rows)
        r = min(0.01, self.renewals / self.total_steps(state))
        own["precision"] = precision_update(own["precision"], g, noise, r, self.T)
        own["momentum"].lerp_(g, 1 - _MOMENTUM)
        lr = own["lr"] * (self.cosine_decay(state, step) / (1 - _MOMENTUM ** (step + 1)))
        state.training.theta = mean_update(m, own["momentum"], own["precision"], lr)
        return log_likelihood

    def deviations(
        self, state: FitState, chain: int, count: int, rng: np.random.Generator
    ) -> Tensor:
        return self._stds(state)[chain] * self.normal(rng, count, self.problem.size)

    def _stds(self, state: FitState) -> Tensor:
        return (state.own["precision"] / self.T).rsqrt()

    def summary(self, state: FitState) -> Report:
        notes = (
            self.tuning_notes(state, f"The means had {state.own['lr'].mean():.2g}.")
            + self.tempered()
        )
        metrics = self.spread_metrics(self._stds(state))
        return Report(metrics=metrics, notes=notes, warnings=self.underfit(state))
