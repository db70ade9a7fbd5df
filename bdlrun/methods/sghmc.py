"""Stochastic-gradient HMC (Chen, Fox and Guestrin 2014) with cyclical steps (Zhang et al. 2020).

With g a minibatch estimate of the log-posterior's gradient, each update is

    m <- (1 - friction) m + h g + N(0, 2 friction h temperature);    theta <- theta + m
    h = cycle * lr * friction / (rms(g) + damping),  for each coordinate.

rms(g) is frozen after burn-in. There is no accept/reject step, so the chain targets
posterior ** (1 / temperature) only as `lr` goes to 0.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from bdlrun.errors import UsageError
from bdlrun.methods import step_tuning
from bdlrun.methods.base import Problem, Tensor
from bdlrun.methods.minibatch_sampler import MinibatchSampler, SamplerState
from bdlrun.settings.checks import at_least, auto_or_positive, positive, proper_share, setting
from bdlrun.settings.method import MinibatchSettings

_RMS_MEMORY = 100  # steps


@dataclass(kw_only=True)
class SghmcSettings(MinibatchSettings):
    kind: str = "sghmc"
    # Epochs over all chains.
    budget: int = 1000
    chains: int = setting(2, positive)
    # Each chain is first trained with `optimizer`, and then sampled for `burn_in` without a draw.
    map_epochs: int = setting(10, at_least, 0)
    burn_in: int = setting(10, positive)
    # The length of the cosine cycle. 0 keeps the step constant.
    cycle_epochs: int = setting(5, at_least, 0)
    # These four are named in the update above. With `lr=auto`, h is tuned, and `damping` unused.
    lr: Any = setting(1e-3, auto_or_positive)
    friction: float = setting(0.05, proper_share)
    damping: float = setting(10.0, positive)
    temperature: float = setting(1.0, at_least, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        needed = self.chains * (self.map_epochs + self.burn_in + 1) + self.tuning_passes
        if self.budget < needed:
            raise UsageError(
                f"method.budget={self.budget} is too small for a draw from each of {self.chains} "
                f"chains. Raise it to {needed}, or lower method.chains, method.map_epochs or "
                "method.burn_in."
            )

    @property
    def tuning_passes(self) -> int:
        return self.chains * step_tuning.PASSES * (self.lr == "auto")


class Sghmc(MinibatchSampler):
    Settings = SghmcSettings
    title = "SGHMC"
    brief: ClassVar = {"map_epochs": 1, "burn_in": 1, "budget": 3, "chains": 1}

    def __init__(self, problem: Problem, settings: SghmcSettings, seed: int) -> None:
        self.friction = settings.friction
        super().__init__(problem, settings, seed)

    def fixed_step(self, state: SamplerState) -> Tensor:
        return self.settings.lr * self.friction / (state.mean_square.sqrt() + self.settings.damping)

    def observe(self, state: SamplerState, gradient: Tensor, step: int) -> None:
        state.mean_square.lerp_(gradient.square(), 1 / min(step + 1, _RMS_MEMORY))
