"""Deep ensembles (Lakshminarayanan, Pritzel and Blundell 2017)."""

from dataclasses import dataclass

from bdlrun.methods.base import Plan
from bdlrun.methods.ensembles.ensemble import BudgetedMethod, Ensemble
from bdlrun.methods.training.trainer import Training


@dataclass(kw_only=True)
class DeepEnsemble(BudgetedMethod[Training], Ensemble):
    """MAP estimates that differ in their initialisation and in their order of batches."""

    kind = "deep_ensemble"
    title = "Deep ensemble"
    version = 2

    def prepare(self) -> Plan:
        return self.prepare_members(self.budget // self.epochs)
