"""Deep ensembles (Lakshminarayanan, Pritzel and Blundell 2017)."""

from dataclasses import dataclass

from bdlrun.checks import Count, positive, setting
from bdlrun.methods.base import Plan
from bdlrun.methods.ensembles.ensemble import USUAL_BUDGET, Ensemble


@dataclass(kw_only=True)
class DeepEnsemble(Ensemble):
    """MAP estimates that differ in their initialisation and in their order of batches.

    Args:
        budget: Epochs, summed over all members.
        usual_budget: The budget where none is given.
    """

    budget: Count = setting(None, positive)
    usual_budget: int = setting(USUAL_BUDGET, positive)

    kind = "deep_ensemble"
    title = "Deep ensemble"
    version = 3
    length_key = "budget"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_length(budget=self.usual_budget, epochs=self.usual_epochs)
        self.require_a_member(self.budget)

    def prepare(self) -> Plan:
        return self.prepare_members(self.budget // self.epochs)
