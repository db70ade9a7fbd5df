"""One scorer for each kind of task."""

from bdlrun.bayes.likelihoods import Likelihood, Several
from bdlrun.data.dataset import Scaling
from bdlrun.evaluation.scorers.base import Metrics, Scorer
from bdlrun.evaluation.scorers.classes import ClassScorer
from bdlrun.evaluation.scorers.several import SeveralScorer
from bdlrun.evaluation.scorers.values import ValueScorer

__all__ = ["Metrics", "Scorer", "scorer_for"]

_SCORERS: dict[str, type[Scorer]] = {"classification": ClassScorer, "regression": ValueScorer}


def scorer_for(
    likelihood: Likelihood,
    scaling: Scaling,
    class_names: tuple[str, ...],
    target_names: tuple[str, ...] = (),
) -> Scorer:
    if not isinstance(likelihood, Several):
        return _SCORERS[likelihood.task](likelihood, scaling, class_names)
    by_target = {
        name: scorer_for(likelihood.each, scaling.of_column(index), class_names)
        for index, name in enumerate(target_names)
    }
    return SeveralScorer(likelihood, scaling, class_names, by_target)
