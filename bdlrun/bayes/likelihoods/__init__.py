"""Likelihoods. Each formula stands in its class, and otherwise only in kernels that ask."""

from bdlrun.bayes.likelihoods.base import Likelihood
from bdlrun.bayes.likelihoods.categorical import Categorical
from bdlrun.bayes.likelihoods.gaussian import Gaussian
from bdlrun.errors import UsageError
from bdlrun.settings import LikelihoodSettings

__all__ = ["Categorical", "Gaussian", "Likelihood", "build_likelihood"]


def build_likelihood(settings: LikelihoodSettings, classes: int) -> Likelihood:
    """With no classes, the target is a quantity."""
    if not classes:
        return Gaussian(settings.noise_std)
    if settings.noise_std is not None:
        raise UsageError(
            "likelihood.noise_std is for regression, but this is a classification task. "
            "Leave the key out."
        )
    return Categorical(classes)
