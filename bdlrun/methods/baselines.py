"""MAP and deep ensembles: the anchored objective with every anchor at the prior's mean."""

import torch
from torch import Tensor

from bdlrun.bayes.problem import Problem
from bdlrun.methods.ensemble import Ensemble
from bdlrun.settings import DeepEnsembleSettings, MapSettings


class _CentredEnsemble(Ensemble):
    def anchors(self, members: list[int]) -> Tensor:
        return torch.zeros(len(members), self.problem.size, device=self.problem.device)


class MaximumAPosteriori(_CentredEnsemble):
    """One network at a mode of the posterior."""

    def __init__(self, problem: Problem, settings: MapSettings, seed: int) -> None:
        super().__init__(problem, settings, seed, members=1)


class DeepEnsemble(_CentredEnsemble):
    """MAP fits that differ in initialisation and batch order (Lakshminarayanan et al. 2017)."""

    def __init__(self, problem: Problem, settings: DeepEnsembleSettings, seed: int) -> None:
        super().__init__(problem, settings, seed, members=settings.budget // settings.epochs)
