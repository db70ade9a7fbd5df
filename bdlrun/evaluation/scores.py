"""Predictions to named metrics."""

import numpy as np

from bdlrun.data.dataset import Dataset, Scaling
from bdlrun.data.reference import Reference
from bdlrun.evaluation import classification, regression
from bdlrun.evaluation.predictions import ClassPredictions, Predictions, ValuePredictions
from bdlrun.settings import EvaluationSettings

Metrics = dict[str, float]


def against_targets(
    predictions: Predictions,
    targets: np.ndarray | None,
    scaling: Scaling,
    settings: EvaluationSettings,
) -> Metrics:
    """Regression scores are in the target's own units."""
    if targets is None:
        return {}
    if isinstance(predictions, ClassPredictions):
        return _class_scores(predictions.probs, targets, settings)
    unit, standard = float(scaling.std), (targets - scaling.mean) / scaling.std
    metrics = {"rmse": unit * float(np.sqrt(np.mean(np.square(predictions.mean - standard))))}
    if predictions.log_density is not None:
        metrics["nll"] = float(np.log(unit) - predictions.log_density.mean())
    metrics["crps"] = unit * regression.crps(predictions.samples, standard)
    cdf = predictions.cdf
    if cdf is None:
        cdf = (predictions.samples < standard[:, None]).mean(1)
    return metrics | {"coverage": regression.coverage(cdf, settings.interval)}


def _class_scores(probs: np.ndarray, labels: np.ndarray, settings: EvaluationSettings) -> Metrics:
    hits, rows = int(classification.correct(probs, labels).sum()), len(labels)
    return {
        "accuracy": hits / rows,
        "nll": classification.negative_log_likelihood(probs, labels),
        "ece": classification.expected_calibration_error(probs, labels, settings.ece_bins),
        "brier": classification.brier(probs, labels),
        "confident_accuracy": classification.confident_accuracy(
            probs, labels, settings.confident_share
        ),
        "accuracy_lower_bound": classification.accuracy_lower_bound(
            hits, rows, settings.confidence_level
        ),
    }


def uncertainties(predictions: Predictions, scaling: Scaling) -> Metrics:
    """Means over rows of the whole uncertainty, the data's part and the model's."""
    parts = (predictions.uncertainty, predictions.data_uncertainty, predictions.model_uncertainty)
    if isinstance(predictions, ClassPredictions):
        names, unit = ("entropy", "data_entropy", "mutual_information"), 1.0
    else:
        names, unit = ("variance", "data_variance", "model_variance"), float(scaling.std) ** 2
    return {n: unit * float(p.mean()) for n, p in zip(names, parts, strict=True) if p is not None}


def distances(ours: np.ndarray, theirs: np.ndarray, task: str) -> Metrics:
    """Between class probabilities, or between standardised samples."""
    if task == "regression":
        return dict(zip(("w1", "w2"), regression.wasserstein(ours, theirs), strict=True))
    return {
        "agreement": classification.agreement(ours, theirs),
        "total_variation": classification.total_variation(ours, theirs),
    }


def comparable_values(predictions: Predictions) -> np.ndarray:
    return predictions.samples if isinstance(predictions, ValuePredictions) else predictions.probs


def against_reference(predictions: Predictions, reference: Reference, dataset: Dataset) -> Metrics:
    """Over the rows that both cover, and over each of the dataset's named groups of rows."""
    ours, theirs = comparable_values(predictions), reference.values
    if dataset.task == "regression":
        theirs = dataset.target_scaling.apply(theirs)
    shared = min(len(ours), len(theirs))
    ours, theirs = ours[:shared], theirs[:shared]
    metrics = distances(ours, theirs, dataset.task)
    for group, rows in dataset.test_groups.items():
        if len(ours[rows]):
            metrics |= prefixed(f"{group}_", distances(ours[rows], theirs[rows], dataset.task))
    return metrics


def out_of_distribution(familiar: Predictions, foreign: Predictions) -> Metrics:
    """AUROC for telling foreign rows from test rows by the whole, or the model's, uncertainty."""
    from sklearn.metrics import roc_auc_score

    is_foreign = np.repeat([0, 1], [len(familiar.uncertainty), len(foreign.uncertainty)])
    scores = {
        "ood_auroc": np.r_[familiar.uncertainty, foreign.uncertainty],
        "ood_auroc_model": np.r_[familiar.model_uncertainty, foreign.model_uncertainty],
    }
    # Rounded, so that the rounding error in a single network's zero cannot pass for a signal.
    scores["ood_auroc_model"] = scores["ood_auroc_model"].round(12)
    return {name: float(roc_auc_score(is_foreign, score)) for name, score in scores.items()}


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {prefix + name: value for name, value in metrics.items()}
