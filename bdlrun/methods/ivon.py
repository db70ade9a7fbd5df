"""The improved variational online Newton method (Shen et al. 2024), as a mixture.

Each component is a diagonal Gaussian with the mean m and the variances T / H. A step draws theta,
takes the log-posterior's gradient g there, and estimates the curvature as C = -g (theta - m) H / T:

    H <- H + r (C - H) + r^2 (C - H)^2 / (2 H);    m <- m + lr * momentum(g) / H.

The paper keeps a Gaussian prior's precision apart from the likelihood's. Here H holds both, so any
prior serves. H starts from the measured curvature. Its fixed point is that of mean-field VI.
The step of m is clipped at a share of each parameter's deviation.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bdlrun.methods.base import Report, Tensor, torch
from bdlrun.methods.fitted import FitState
from bdlrun.methods.variational import Variational, VariationalSettings
from bdlrun.settings.checks import auto_or_positive, positive, setting

_MOMENTUM, _STIFFEST, _HIGHEST_RATE = 0.9, 2.0, 0.1
# In deviations. A deep network's first draws can fit so badly that their steps would blow it up.
_LONGEST_STEP = 0.1


@dataclass(kw_only=True)
class IvonSettings(VariationalSettings):
    kind: str = "ivon"
    # The first rate of the means. `auto` is what the stiffest direction allows.
    lr: Any = setting("auto", auto_or_positive)
    # How many times over H is renewed in the run. So r is this over the number of steps.
    renewals: float = setting(5.0, positive)


class Ivon(Variational):
    Settings = IvonSettings
    title = "IVON mixture"
    version = 2
    brief: ClassVar = {"budget": 4, "chains": 1, "draws": 2, "search_lr": False}
    map_share = 0.3

    def begin(self, state: FitState) -> None:
        found, lr = self.measured(state), self.settings.lr
        rate = (_STIFFEST / found.largest).clamp(max=_HIGHEST_RATE)
        state.own = {
            "precision": 1 / found.variances,
            "momentum": torch.zeros_like(found.variances),
            "lr": rate if lr == "auto" else torch.full_like(rate, lr),
        }

    def update(self, state: FitState, rows: Tensor, noise: Tensor, step: int) -> Tensor:
        mean, precision, momentum = (
            state.training.theta,
            state.own["precision"],
            state.own["momentum"],
        )
        root = (precision / self.temperature).sqrt()
        log_likelihood, gradient = self.gradients.ascent(mean.addcdiv(noise, root), rows)
        change = min(0.01, self.settings.renewals / self.total_steps(state)) * (
            -gradient * noise / (self.temperature * root) - 1
        )
        precision.mul_(1 + change + change.square() / 2)
        momentum.lerp_(gradient, 1 - _MOMENTUM)
        rate = state.own["lr"] * (self.fading(state, step) / (1 - _MOMENTUM ** (step + 1)))
        root = precision.sqrt()
        mean.addcdiv_((rate * momentum / root).clamp_(-_LONGEST_STEP, _LONGEST_STEP), root)
        return log_likelihood

    def deviations(
        self, state: FitState, chain: int, count: int, rng: np.random.Generator
    ) -> Tensor:
        return self._stds(state)[chain] * self.normal(rng, count, self.problem.size)

    def _stds(self, state: FitState) -> Tensor:
        return (state.own["precision"] / self.temperature).rsqrt()

    def summary(self, state: FitState) -> Report:
        notes = self.chosen(state, f"The means had {state.own['lr'].mean():.2g}.") + self.tempered()
        metrics = self.spread(self._stds(state))
        return Report(metrics=metrics, notes=notes, warnings=self.underfit(state))
