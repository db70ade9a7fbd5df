"""Deep ensembles (Lakshminarayanan, Pritzel and Blundell 2017).

The members are MAP estimates that differ in their initialisation and their order of batches.
"""

from dataclasses import dataclass
from typing import ClassVar

from bdlrun.errors import UsageError
from bdlrun.methods.base import Problem
from bdlrun.methods.ensemble import Ensemble
from bdlrun.methods.map import MapSettings
from bdlrun.settings.checks import positive, setting
from bdlrun.settings.method import Length


@dataclass(kw_only=True)
class DeepEnsembleSettings(MapSettings):
    kind: str = "deep_ensemble"
    # Epochs over all members. Left out, it is `usual_budget`.
    budget: Length = setting(None, positive)
    usual_budget: int = 1000

    def __post_init__(self) -> None:
        self.settle_length(budget=self.usual_budget, epochs=self.usual_epochs)
        super().__post_init__()
        if self.budget < self.epochs:
            raise UsageError(
                f"method.budget={self.budget} is too small for one member of {self.epochs} "
                "epochs. Raise method.budget or lower method.epochs."
            )


class DeepEnsemble(Ensemble):
    Settings = DeepEnsembleSettings
    title = "Deep ensemble"
    version = 2
    length_key = "budget"
    brief: ClassVar = {"epochs": 1, "budget": 2}

    def __init__(self, problem: Problem, settings: DeepEnsembleSettings, seed: int) -> None:
        super().__init__(problem, settings, seed, members=settings.budget // settings.epochs)
