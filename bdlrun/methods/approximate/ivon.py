"""The improved variational online Newton method (Shen et al. 2024), as a mixture.

Each component is a diagonal Gaussian with the mean m and the variances T / H. A step draws theta,
takes the log-posterior's gradient g there, and estimates the curvature as C = -g (theta - m) H / T:

    H <- H + r (C - H) + r^2 (C - H)^2 / (2 H);    m <- m + lr * momentum(g) / H.

The paper keeps a Gaussian prior's precision apart from the likelihood's. Here H holds both, so any
prior serves. H starts from the measured curvature. Its fixed point is that of mean-field VI.
The step of m is clipped at a fraction of each parameter's standard deviation.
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

# The decay of the mean gradient, which is the paper's beta_1.
_MOMENTUM = 0.9
# The automatic rate times the Hessian's largest eigenvalue is at most this, which keeps it stable.
_STIFFEST = 2.0
# However flat the posterior is, the automatic rate stays below this, since the gradients are noisy.
_HIGHEST_RATE = 0.1
# However short the run is, one step renews at most this fraction of H.
_FASTEST_RENEWAL = 0.01
# A step is clipped at this many standard deviations. A deep network's first draws can fit so badly
# that their steps would make it diverge.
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
    version = 3
    map_fraction = 0.3

    def begin(self, state: FitState) -> None:
        measured, lr = self.measure_curvature(state), self.lr
        rate = (_STIFFEST / measured.max_eigenvalue).clamp(max=_HIGHEST_RATE)
        state.fit = {
            "precision": 1 / measured.variances,
            "momentum": torch.zeros_like(measured.variances),
            "lr": rate if lr == "auto" else torch.full_like(rate, lr),
        }

    def update(self, state: FitState, rows: Tensor, noise: Tensor, step: int) -> Tensor:
        m, fit = state.theta, state.fit
        theta = m + noise / torch.sqrt(fit["precision"] / self.T)
        log_likelihood, g = self.batches.repeated.with_likelihood(theta, rows)
        r = min(_FASTEST_RENEWAL, self.renewals / self.total_steps(state))
        fit["precision"] = precision_update(fit["precision"], g, noise, r, self.T)
        fit["momentum"].lerp_(g, 1 - _MOMENTUM)
        lr = fit["lr"] * (self.cosine_decay(state, step) / (1 - _MOMENTUM ** (step + 1)))
        state.training.theta = mean_update(m, fit["momentum"], fit["precision"], lr)
        return log_likelihood

    def deviations(
        self, state: FitState, chain: int, count: int, rng: np.random.Generator
    ) -> Tensor:
        return self._stds(state)[chain] * self.normal(rng, count, self.problem.size)

    def _stds(self, state: FitState) -> Tensor:
        return (state.fit["precision"] / self.T).rsqrt()

    def summary(self, state: FitState) -> Report:
        return self.summary_of(state, self._stds(state), state.fit["lr"].mean().item())
