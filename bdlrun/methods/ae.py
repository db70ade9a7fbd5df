"""Anchored ensembles (Pearce, Leibfried and Brintrup 2020).

Each member draws an anchor from the prior, and maximises

    log p(D | theta) + log p(theta - anchor + prior mean).

In linear regression, with posterior covariance S and prior covariance P, the members have the
posterior's mean and the covariance S P^-1 S, which is too small. With `perturb_targets` their
covariance is S.
"""

from dataclasses import dataclass
from typing import ClassVar

from bdlrun.methods.base import Problem, Tensor
from bdlrun.methods.deep_ensemble import DeepEnsembleSettings
from bdlrun.methods.ensemble import Ensemble


@dataclass(kw_only=True)
class AeSettings(DeepEnsembleSettings):
    kind: str = "ae"
    # Add fresh noise to each member's targets.
    perturb_targets: bool = False


class AnchoredEnsemble(Ensemble):
    Settings = AeSettings
    title = "Anchored ensemble"
    version = 2
    length_key = "budget"
    brief: ClassVar = {"epochs": 1, "budget": 2}

    def __init__(self, problem: Problem, settings: AeSettings, seed: int) -> None:
        members = settings.budget // settings.epochs
        super().__init__(problem, settings, seed, members, settings.perturb_targets)

    def anchors(self, members: list[int]) -> Tensor:
        return self.problem.from_prior(self.seed, "anchor", members)
