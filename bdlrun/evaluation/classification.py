"""Scores of class probabilities, `[rows, classes]`."""

import math

import numpy as np
from scipy.special import betaincinv


def correct(probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return probs.argmax(1) == labels


def negative_log_likelihood(probs: np.ndarray, labels: np.ndarray) -> float:
    of_label = probs[np.arange(len(labels)), labels].astype(float)
    return float(-np.log(np.maximum(of_label, np.finfo(float).tiny)).mean())


def brier(probs: np.ndarray, labels: np.ndarray) -> float:
    """The squared error summed over classes, so between 0 and 2."""
    return float(np.square(probs - (labels[:, None] == np.arange(probs.shape[1]))).sum(1).mean())


def reliability(
    probs: np.ndarray, labels: np.ndarray, bins: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, mean confidence and accuracy of each occupied bin. Bins are (low, high]."""
    confidence = probs.max(1)
    which = np.searchsorted(np.arange(1, bins) / bins, confidence, side="left")
    rows = np.bincount(which)
    sums = np.bincount(which, confidence), np.bincount(which, correct(probs, labels))
    used = rows > 0
    return rows[used], sums[0][used] / rows[used], sums[1][used] / rows[used]


def expected_calibration_error(probs: np.ndarray, labels: np.ndarray, bins: int) -> float:
    rows, confidence, accuracy = reliability(probs, labels, bins)
    return float(np.average(np.abs(accuracy - confidence), weights=rows))


def confident_accuracy(probs: np.ndarray, labels: np.ndarray, share: float) -> float:
    """Accuracy on the most confident share. Rows tied at the cut count in equal parts."""
    confidence, hits = probs.max(1), correct(probs, labels)
    count = max(1, math.ceil(round(share * len(labels), 9)))
    cut = np.sort(confidence)[-count]
    above = confidence > cut
    return float(
        (hits[above].sum() + (count - above.sum()) * hits[confidence == cut].mean()) / count
    )


def accuracy_lower_bound(hits: int, rows: int, level: float) -> float:
    """The one-sided Clopper-Pearson bound."""
    return float(betaincinv(hits, rows - hits + 1, 1 - level)) if hits else 0.0


def agreement(probs: np.ndarray, reference: np.ndarray) -> float:
    return float(np.mean(probs.argmax(1) == reference.argmax(1)))


def total_variation(probs: np.ndarray, reference: np.ndarray) -> float:
    return float(np.abs(probs - reference).sum(1).mean() / 2)
