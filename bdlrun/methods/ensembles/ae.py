"""Anchored ensembles (Pearce, Leibfried and Brintrup 2020).

Each member draws an anchor from the prior, and maximises

    log p(D | theta) + log p(theta - anchor + prior mean).

In linear regression, with posterior covariance S and prior covariance P, the members have the
posterior's mean and the covariance S P^-1 S, which is too small. With `perturb_targets` their
covariance is S.
"""

from dataclasses import dataclass

from torch import Tensor

from bdlrun.checks import Count, positive, setting
from bdlrun.methods.base import Plan
from bdlrun.methods.ensembles.ensemble import USUAL_BUDGET, Ensemble


@dataclass(kw_only=True)
class AE(Ensemble):
    """An anchored ensemble: each member is pulled towards its own draw from the prior.

    Args:
        budget: Epochs, summed over all members.
        usual_budget: The budget where none is given.
        perturb_targets: Whether each member's targets get fresh noise. That needs a Gaussian
            likelihood with a given `noise_std`.
        temperature: It aims at the posterior to the power 1 / temperature.
    """

    budget: Count = setting(None, positive)
    usual_budget: int = setting(USUAL_BUDGET, positive)
    perturb_targets: bool = False
    temperature: float = setting(1.0, positive)

    kind = "ae"
    title = "Anchored ensemble"
    version = 3
    draws_from_prior = True
    length_key = "budget"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_length(budget=self.usual_budget, epochs=self.usual_epochs)
        self.require_a_member(self.budget)

    def prepare(self) -> Plan:
        return self.prepare_members(self.budget // self.epochs, self.perturb_targets)

    def anchors(self, members: list[int]) -> Tensor:
        return self.problem.from_prior(self.seed, "anchor", members)
