"""Likelihoods. Each formula stands in its class, and otherwise only in kernels that ask."""

from bdlrun.bayes.likelihoods.base import Likelihood
from bdlrun.bayes.likelihoods.bernoulli import Bernoulli
from bdlrun.bayes.likelihoods.categorical import Categorical
from bdlrun.bayes.likelihoods.gaussian import Gaussian
from bdlrun.errors import UsageError
from bdlrun.settings import LikelihoodSettings

__all__ = ["Bernoulli", "Categorical", "Gaussian", "Likelihood", "build_likelihood"]


def build_likelihood(
    settings: LikelihoodSettings, classes: int, outputs: int | None = None
) -> Likelihood:
    """With no classes, the target is a quantity. `outputs` are those of a given network."""
    if not classes:
        return Gaussian(settings.noise_std)
    if settings.noise_std is not None:
        raise UsageError(
            "likelihood.noise_std is for regression, but this is a classification task. "
            "Leave the key out."
        )
    return Bernoulli() if outputs == 1 else Categorical(classes)
