"""Checks predictions from outside before any score is computed from them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bdlrun.core.rows import require_finite
from bdlrun.data.dataset import Dataset
from bdlrun.errors import UsageError

# This admits probabilities that were rounded to three decimals.
_SUM_TOLERANCE = 0.005
# With fewer columns than this, they are likelier a mean, a deviation and bounds than samples.
_FEWEST_SAMPLES = 5
# A run scores with this many samples for each row. Fewer add noise that worsens the scores.
_ENOUGH_SAMPLES = 1000


def checked_predictions(
    values: np.ndarray, dataset: Dataset, row_counts: Sequence[int], path: Path
) -> np.ndarray:
    """Returns `values`, which has a row for each test row, as `Reference.values` holds them."""
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise UsageError(
            f"{path} holds {values.dtype} of shape {list(values.shape)}. Save a matrix of numbers "
            "with a row for each test row, and a column for each class or predictive sample."
        )
    if len(values) not in row_counts:
        raise UsageError(
            f"{path} has {len(values)} rows of {values.shape[1]} values, but {dataset.name} needs "
            f"{' or '.join(map(str, row_counts))} rows. Give one for each test row, in order."
        )
    values = np.ascontiguousarray(values, np.float64)
    require_finite(values, str(path))
    if dataset.task == "classification":
        return _checked_probabilities(values, dataset, path)
    if values.shape[1] < _FEWEST_SAMPLES:
        raise UsageError(
            f"{path} has only {values.shape[1]} values a row. Regression is scored on predictive "
            f"samples, noise included: give at least {_FEWEST_SAMPLES} a row, ideally 1,000."
        )
    return values


def _checked_probabilities(values: np.ndarray, dataset: Dataset, path: Path) -> np.ndarray:
    classes = len(dataset.class_names)
    if values.shape[1] != classes:
        raise UsageError(
            f"{path} has {values.shape[1]} columns, but {dataset.name} has {classes} classes. "
            "Give one probability for each class and nothing else."
        )
    sums = values.sum(axis=1)
    bad_rows = np.flatnonzero((np.abs(sums - 1) > _SUM_TOLERANCE) | (values < 0).any(axis=1))
    if bad_rows.size:
        row = bad_rows[0]
        raise UsageError(
            f"Row {row} of {path} (counting from 0) is not a probability distribution: its sum "
            f"is {sums[row]:.6g} and its least value {values[row].min():.6g}. If these are "
            "logits, apply a softmax; if they are rounded, keep more digits."
        )
    return values / sums[:, None]


def few_samples_note(values: np.ndarray, dataset: Dataset, path: Path) -> tuple[str, ...]:
    if dataset.task != "regression" or values.shape[-1] >= _ENOUGH_SAMPLES:
        return ()
    return (
        f"{path.name} has {values.shape[-1]} samples a row, where a run has {_ENOUGH_SAMPLES:,}. "
        "Their noise raises W1, W2, CRPS and RMSE and lowers coverage, so do not compare these "
        "with a run's. Give more samples.",
    )
