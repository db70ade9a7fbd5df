"""Scores of class probabilities, `[rows, classes]`."""

import math
from typing import Any

import numpy as np

from bdlrun.checks import require
from bdlrun.errors import UsageError
from bdlrun.metrics.shapes import arrays

# A row's probabilities must add up to 1 within this, which admits rounded ones but no logits.
_SUM_TOLERANCE = 0.05


def correct(probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns, for each row, whether its most probable class is its label."""
    return probs.argmax(1) == labels


def accuracy(probs: Any, labels: Any) -> float:
    """Returns the fraction of rows whose most probable class is their label."""
    return float(correct(*_with_labels(probs, labels)).mean())


def balanced_accuracy(probs: Any, labels: Any) -> float:
    """Returns the accuracy within each class that has rows, averaged over those classes."""
    probs, labels = _with_labels(probs, labels)
    rows, hits = np.bincount(labels), np.bincount(labels, correct(probs, labels))
    return float(np.mean(hits[rows > 0] / rows[rows > 0]))


def auroc(probs: Any, labels: Any) -> float:
    """Returns the area under the ROC curve of two classes, or NaN if one of them has no rows."""
    return _of_ranking("roc_auc_score", probs, labels)


def average_precision(probs: Any, labels: Any) -> float:
    """Returns the precision in finding the second of two classes, averaged over its rows."""
    return _of_ranking("average_precision_score", probs, labels)


def _of_ranking(score: str, probs: Any, labels: Any) -> float:
    """Applies the function of this name in `sklearn.metrics` to the second class's log-odds."""
    import sklearn.metrics  # It is slow to import.

    probs, labels = _with_labels(probs, labels)
    require(probs.shape[1] == 2, "The number of classes", probs.shape[1], "2 for this score")
    if labels.min() == labels.max():
        return math.nan
    # Odds still rank the rows whose probability has been rounded to 1.
    logs = np.log(np.maximum(probs.astype(float), np.finfo(float).tiny))
    return float(getattr(sklearn.metrics, score)(labels, logs[:, 1] - logs[:, 0]))


def negative_log_likelihood(probs: Any, labels: Any) -> float:
    """Returns minus the log-probability of a row's label, in nats, averaged over the rows."""
    probs, labels = _with_labels(probs, labels)
    of_label = probs[np.arange(len(labels)), labels].astype(float)
    return float(-np.log(np.maximum(of_label, np.finfo(float).tiny)).mean())


def brier(probs: Any, labels: Any) -> float:
    """Returns the squared error summed over classes and averaged over rows, from 0 to 2."""
    probs, labels = _with_labels(probs, labels)
    return float(np.square(probs - (labels[:, None] == np.arange(probs.shape[1]))).sum(1).mean())


def reliability(
    probs: np.ndarray, labels: np.ndarray, bins: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the rows, mean confidence and accuracy of each occupied bin, (low, high]."""
    confidence = probs.max(1)
    bin_of_row = np.searchsorted(np.arange(1, bins) / bins, confidence, side="left")
    rows = np.bincount(bin_of_row)
    confidence_sums = np.bincount(bin_of_row, confidence)
    hits = np.bincount(bin_of_row, correct(probs, labels))
    used = rows > 0
    return rows[used], confidence_sums[used] / rows[used], hits[used] / rows[used]


def expected_calibration_error(probs: Any, labels: Any, bins: int = 15) -> float:
    """Returns the mean gap between confidence and accuracy, over equal bins of confidence."""
    probs, labels = _with_labels(probs, labels)
    rows, confidence, hit_rate = reliability(probs, labels, bins)
    return float(np.average(np.abs(hit_rate - confidence), weights=rows))


def confident_accuracy(probs: Any, labels: Any, share: float = 0.8) -> float:
    """Returns the accuracy on the most confident `share` of the rows. Ties count in equal parts."""
    require(0 < share <= 1, "share", share, "above 0 and at most 1")
    probs, labels = _with_labels(probs, labels)
    confidence, hits = probs.max(1), correct(probs, labels)
    count = max(1, math.ceil(round(share * len(labels), 9)))
    cut = np.sort(confidence)[-count]
    above = confidence > cut
    hits_at_cut = (count - above.sum()) * hits[confidence == cut].mean()
    return float((hits[above].sum() + hits_at_cut) / count)


def accuracy_lower_bound(hits: int, rows: int, level: float) -> float:
    """Returns the one-sided Clopper-Pearson bound on the accuracy, at this confidence level."""
    from scipy.special import betaincinv

    return float(betaincinv(hits, rows - hits + 1, 1 - level)) if hits else 0.0


def agreement(p: Any, q: Any) -> float:
    """Returns the fraction of rows for which both have the same most probable class."""
    p, q = _two_sets(p, q)
    return float(np.mean(p.argmax(1) == q.argmax(1)))


def total_variation(p: Any, q: Any) -> float:
    """Returns half the summed difference of a row's probabilities, averaged over the rows."""
    p, q = _two_sets(p, q)
    return float(np.abs(p - q).sum(1).mean() / 2)


def _two_sets(p: Any, q: Any) -> tuple[np.ndarray, np.ndarray]:
    p, q = arrays("rows classes, rows classes", p=p, q=q)
    return _checked("p", p), _checked("q", q)


def _with_labels(probs: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    probs, labels = arrays("rows classes, rows", probs=probs, labels=labels)
    if not np.isin(labels, np.arange(probs.shape[1])).all():
        raise UsageError(f"The labels must be class numbers from 0 to {probs.shape[1] - 1}.")
    return _checked("probs", probs), labels.astype(int)


def _checked(name: str, probs: np.ndarray) -> np.ndarray:
    if not (probs.min() >= 0 and np.allclose(probs.sum(1), 1, rtol=0, atol=_SUM_TOLERANCE)):
        raise UsageError(
            f"{name} must be probabilities that add up to 1 in each row. Are they logits?"
        )
    return probs
