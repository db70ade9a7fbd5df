"""Priors. Each formula stands in its class, and nowhere else but in kernels that ask for it."""

import torch

from bdlrun.bayes.network import FlatNetwork
from bdlrun.bayes.priors.base import Prior
from bdlrun.bayes.priors.gaussian import GaussianPrior
from bdlrun.settings import PriorSettings

__all__ = ["GaussianPrior", "Prior", "build_prior"]


def build_prior(settings: PriorSettings, network: FlatNetwork) -> Prior:
    return GaussianPrior(settings.variance, torch.zeros(network.size, device=network.device))
