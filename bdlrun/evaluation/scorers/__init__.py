"""One scorer for each kind of task. No other part of scoring asks which task it is."""

from bdlrun.bayes.likelihoods import Likelihood
from bdlrun.data.dataset import Scaling
from bdlrun.evaluation.scorers.base import Metrics, Scorer
from bdlrun.evaluation.scorers.classes import ClassScorer
from bdlrun.evaluation.scorers.values import ValueScorer

__all__ = ["Metrics", "Scorer", "scorer_for"]

_SCORERS: dict[str, type[Scorer]] = {"classification": ClassScorer, "regression": ValueScorer}


def scorer_for(likelihood: Likelihood, scaling: Scaling, class_names: tuple[str, ...]) -> Scorer:
    return _SCORERS[likelihood.task](likelihood, scaling, class_names)
