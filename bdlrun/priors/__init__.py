"""Priors over a network's weights. The arguments of each are its `prior.*` config keys."""

from bdlrun.priors.base import Prior
from bdlrun.priors.custom import Custom
from bdlrun.priors.families import Gaussian, Laplace, StudentT

__all__ = ["Custom", "Gaussian", "Laplace", "Prior", "StudentT"]
