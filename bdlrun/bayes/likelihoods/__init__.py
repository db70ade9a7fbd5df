"""Likelihoods. Each formula stands in its class, and otherwise only in kernels that ask for it."""

from typing import Any

from bdlrun.bayes.likelihoods.base import Likelihood
from bdlrun.bayes.likelihoods.categorical import Categorical
from bdlrun.bayes.likelihoods.gaussian import Gaussian
from bdlrun.bayes.likelihoods.noise import MeanAndNoise
from bdlrun.bayes.likelihoods.several import Several
from bdlrun.errors import UsageError
from bdlrun.settings import LikelihoodSettings
from bdlrun.settings.conf_folder import named_class

__all__ = ["Categorical", "Gaussian", "Likelihood", "Several", "build_likelihood"]


def build_likelihood(
    settings: LikelihoodSettings,
    classes: int,
    outputs: int | None = None,
    targets: int = 1,
    given: Any = None,
) -> Likelihood:
    """With no classes, each target is a quantity.

    `outputs` are those of a given network, and `given` is a function that was given in Python.
    """
    kind, task = settings.kind, "classification" if classes else "regression"
    if kind == "auto":
        is_binary = outputs == 1 or targets > 1
        kind = "gaussian" if not classes else "bernoulli" if is_binary else "categorical"
    family = named_class("likelihood", kind)
    if getattr(family, "task", task) != task:
        raise UsageError(
            f"likelihood={kind} is for {family.task}, and this is a {task} task. Use "
            f"likelihood={'categorical' if classes else 'gaussian'}."
        )
    each = family.of(settings, classes, given)
    if settings.noise_std is not None and not isinstance(each, MeanAndNoise):
        raise UsageError(
            "likelihood.noise_std is for regression with Gaussian or Student's t noise, and this "
            f"is {task} with likelihood={kind}. Use likelihood.noise_std=null."
        )
    return each if targets == 1 else Several(each, targets)
