"""The maximum a posteriori estimate: one network, trained to maximise

log p(D | theta) + log p(theta).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from bdlrun.methods.base import Problem
from bdlrun.methods.ensemble import Ensemble
from bdlrun.settings.checks import positive, setting, share
from bdlrun.settings.method import Length, MinibatchSettings


@dataclass(kw_only=True)
class MapSettings(MinibatchSettings):
    kind: str = "map"
    # Of a training that starts from an initialisation. Left out, they are `usual_epochs`.
    epochs: Length = setting(None, positive)
    usual_epochs: int = setting(100, positive)
    # The share of the training rows on which each member's best epoch is picked.
    holdout: float = setting(0.1, share)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_length(epochs=self.usual_epochs)


class MaximumAPosteriori(Ensemble):
    Settings = MapSettings
    title = "MAP estimate"
    version = 2
    brief: ClassVar = {"epochs": 2}

    @classmethod
    def keys_for_budget(cls, given: Mapping[str, Any], passes: int) -> dict[str, Any]:
        return {"epochs": passes}

    def __init__(self, problem: Problem, settings: MapSettings, seed: int) -> None:
        super().__init__(problem, settings, seed, members=1)
