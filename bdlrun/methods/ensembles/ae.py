"""Anchored ensembles (Pearce, Leibfried and Brintrup 2020).

Each member draws an anchor from the prior, and maximises

    log p(D | theta) + log p(theta - anchor + prior mean).

In linear regression, with posterior covariance S and prior covariance P, the members have the
posterior's mean and the covariance S P^-1 S, which is too small. With `perturb_targets` their
covariance is S.
"""

from dataclasses import dataclass

from torch import Tensor

from bdlrun.methods.base import Plan
from bdlrun.methods.ensembles.ensemble import BudgetedMethod, Ensemble
from bdlrun.methods.tempering import TemperedMethod
from bdlrun.methods.training.trainer import Training


@dataclass(kw_only=True)
class AE(BudgetedMethod[Training], Ensemble, TemperedMethod[Training]):
    """An anchored ensemble: each member is pulled towards its own draw from the prior.

    Args:
        perturb_targets: Whether each member's targets get fresh noise. That needs a Gaussian
            likelihood with a given `noise_std`.
    """

    perturb_targets: bool = False

    kind = "ae"
    title = "Anchored ensemble"
    version = 2
    draws_from_prior = True

    def prepare(self) -> Plan:
        return self.prepare_members(self.budget // self.epochs, self.perturb_targets)

    def anchors(self, members: list[int]) -> Tensor:
        return self.problem.from_prior(self.seed, "anchor", members)
