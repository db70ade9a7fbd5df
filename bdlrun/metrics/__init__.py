"""Scores, distances and diagnostics. They take tensors or arrays, and return numbers.

Class probabilities are `[rows, classes]`. Samples of a regression are `[rows, samples]`, so those
of `posterior.predictive(x).sample((n,))` are given transposed.
"""

from bdlrun.metrics.classification import (
    accuracy,
    agreement,
    auroc,
    average_precision,
    balanced_accuracy,
    brier,
    confident_accuracy,
    expected_calibration_error,
    negative_log_likelihood,
    total_variation,
)
from bdlrun.metrics.diagnostics import ess, rhat
from bdlrun.metrics.regression import coverage, crps, rmse, wasserstein

__all__ = [
    "accuracy",
    "agreement",
    "auroc",
    "average_precision",
    "balanced_accuracy",
    "brier",
    "confident_accuracy",
    "coverage",
    "crps",
    "ess",
    "expected_calibration_error",
    "negative_log_likelihood",
    "rhat",
    "rmse",
    "total_variation",
    "wasserstein",
]
