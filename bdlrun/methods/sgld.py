"""Stochastic-gradient Langevin dynamics (Welling and Teh 2011), cyclical as in Zhang et al. 2020.

    theta <- theta + h g + N(0, 2 h temperature)

g is a minibatch estimate of the log-posterior's gradient. There is no accept/reject step, so the
chain targets posterior ** (1 / temperature) only as h goes to 0.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from bdlrun.methods import step_tuning
from bdlrun.methods.minibatch_sampler import MinibatchSampler
from bdlrun.methods.warm_start import SEARCH_PASSES, WarmStartSettings
from bdlrun.settings.checks import at_least, auto_or_positive, enough_budget, positive, setting


@dataclass(kw_only=True)
class SgldSettings(WarmStartSettings):
    kind: str = "sgld"
    chains: int = setting(2, positive)
    # Each chain is first trained with `optimizer`, and then sampled for `burn_in` without a draw.
    map_epochs: int = setting(10, at_least, 0)
    burn_in: int = setting(30, positive)
    # The length of a cosine cycle of the step. 0 keeps it constant.
    cycle_epochs: int = setting(0, at_least, 0)
    # h itself, for all coordinates, or `auto`.
    lr: Any = setting("auto", auto_or_positive)
    temperature: float = setting(1.0, at_least, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        needed = self.chains * (self.map_epochs + self.burn_in + 1) + self.tuning_passes
        enough_budget(self.budget, needed, "method.chains, method.map_epochs or method.burn_in")

    @property
    def tuning_passes(self) -> int:
        search = SEARCH_PASSES * (self.search_lr and self.map_epochs > 0)
        return search + self.chains * step_tuning.PASSES * (self.lr == "auto")


class Sgld(MinibatchSampler):
    Settings = SgldSettings
    title = "SGLD"
    brief: ClassVar = {"map_epochs": 1, "burn_in": 1, "budget": 9, "chains": 1, "search_lr": False}
    friction = 1.0
