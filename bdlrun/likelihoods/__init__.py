"""Likelihoods: from a network's outputs to the target's distribution.

The arguments of each are its `likelihood.*` config keys.
"""

from bdlrun.likelihoods.auto import Auto
from bdlrun.likelihoods.base import Likelihood
from bdlrun.likelihoods.classes import Bernoulli, Categorical
from bdlrun.likelihoods.custom import Custom
from bdlrun.likelihoods.gaussian import Gaussian
from bdlrun.likelihoods.poisson import Poisson
from bdlrun.likelihoods.student_t import StudentT

__all__ = [
    "Auto",
    "Bernoulli",
    "Categorical",
    "Custom",
    "Gaussian",
    "Likelihood",
    "Poisson",
    "StudentT",
]
