"""Stochastic-gradient HMC (Chen, Fox and Guestrin 2014) with cyclical steps (Zhang et al. 2020).

With g a minibatch estimate of the log-posterior's gradient, each update is

    m <- (1 - friction) m + h g + N(0, 2 friction h temperature);    theta <- theta + m.

h follows a cosine cycle, whose top is tuned. Where `lr` is a number, the top is instead
lr * friction / (rms(g) + damping) for each coordinate, with rms(g) frozen after the burn-in. There
is no accept/reject step, so the chain targets posterior ** (1 / temperature) only as h goes to 0.
"""

from dataclasses import dataclass
from typing import ClassVar

from bdlrun.methods.base import Problem, Tensor
from bdlrun.methods.minibatch_sampler import MinibatchSampler, SamplerSettings, SamplerState
from bdlrun.settings.checks import at_least, positive, proper_share, setting

_RMS_MEMORY = 100  # steps


@dataclass(kw_only=True)
class SghmcSettings(SamplerSettings):
    kind: str = "sghmc"
    cycle_epochs: int = setting(5, at_least, 0)
    # These are named in the update above. `damping` counts only where `lr` is a number.
    friction: float = setting(0.05, proper_share)
    damping: float = setting(10.0, positive)


class Sghmc(MinibatchSampler):
    Settings = SghmcSettings
    title = "SGHMC"
    version = 2
    brief: ClassVar = {"map_epochs": 1, "burn_in": 1, "budget": 9, "chains": 1, "search_lr": False}

    def __init__(self, problem: Problem, settings: SghmcSettings, seed: int) -> None:
        self.friction = settings.friction
        super().__init__(problem, settings, seed)

    def fixed_step(self, state: SamplerState) -> Tensor:
        return self.settings.lr * self.friction / (state.mean_square.sqrt() + self.settings.damping)

    def observe(self, state: SamplerState, gradient: Tensor, step: int) -> None:
        state.mean_square.lerp_(gradient.square(), 1 / min(step + 1, _RMS_MEMORY))
