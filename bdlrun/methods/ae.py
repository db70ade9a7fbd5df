"""Anchored ensembles (Pearce, Leibfried and Brintrup 2020).

Each member is pulled towards its own draw from the prior. In linear regression, with posterior
covariance S and prior covariance P, the members have the posterior's mean and the covariance
S P^-1 S, which is too small. With `perturb_targets` their covariance is S.
"""

import torch
from torch import Tensor

from bdlrun.bayes.problem import Problem
from bdlrun.methods.ensemble import Ensemble
from bdlrun.randomness import derive
from bdlrun.settings import AeSettings


def draw_anchors(problem: Problem, seed: int, members: list[int]) -> Tensor:
    anchors = [problem.prior.sample(problem.size, derive(seed, "anchor", m)) for m in members]
    return torch.stack(anchors).to(problem.device)


class AnchoredEnsemble(Ensemble):
    def __init__(self, problem: Problem, settings: AeSettings, seed: int) -> None:
        members = settings.budget // settings.epochs
        super().__init__(problem, settings, seed, members, settings.perturb_targets)

    def anchors(self, members: list[int]) -> Tensor:
        return draw_anchors(self.problem, self.seed, members)
