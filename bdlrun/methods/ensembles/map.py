"""The maximum a posteriori estimate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bdlrun.methods.base import Plan
from bdlrun.methods.ensembles.ensemble import Ensemble


@dataclass(kw_only=True)
class MAP(Ensemble):
    """One network, trained to maximise log p(D | theta) + log p(theta)."""

    kind = "map"
    title = "MAP estimate"
    version = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_length(epochs=self.usual_epochs)

    @classmethod
    def keys_for_budget(cls, given: Mapping[str, Any], passes: int) -> dict[str, Any]:
        return {"epochs": passes}

    def prepare(self) -> Plan:
        return self.prepare_members(1)
