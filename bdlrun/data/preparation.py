"""The steps that every dataset goes through: subset, validation rows, augmentation, scaling."""

import math
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from bdlrun.core.streams import Stream
from bdlrun.data.augmentation import augment, value_range
from bdlrun.data.dataset import Dataset, RawDataset, Scaling, Split
from bdlrun.data.provenance import provenance_notes
from bdlrun.data.splitting import Purpose, generator, hold_out, rows_in_share, subset
from bdlrun.errors import UsageError
from bdlrun.settings import ArraysSettings, DatasetSettings

_ROWS_TO_JUDGE_UNITS = 500
_PLAINLY_MORE_EVEN = 3
# The median deviation would bear more outliers, but it shrinks to nothing where half the targets
# lie close together.
_SHARE_OF_THE_BULK = 0.8
_STAND_INS, _VALUES_TO_SCALE_A_STREAM = 64, 10_000_000
_WEIGHTED = "The training rows count by their weights. The scores count each row once."


def prepare(raw: RawDataset, settings: DatasetSettings) -> Dataset:
    dataset = _set_validation_aside(_take_subset(raw.dataset, settings), settings)
    if settings.augment != "none":
        # The range comes from all the rows, so that black and white do not move with the subset.
        dataset = _augment(dataset, settings, raw.dataset.train.inputs[:])
    if raw.encode is not None:
        dataset = raw.encode(dataset)
    if raw.standardize:
        dataset = standardize(dataset, raw.standardize)
    # A built-in set keeps the scale on which its published results were made.
    if isinstance(settings, ArraysSettings) and settings.standardize not in (False, "inputs"):
        is_open = dataset.task == "regression" and settings.target_scale != "deviation"
        dataset = replace(dataset, may_rescale_targets=is_open)
        if settings.target_scale == "robust":
            dataset = with_robust_targets(dataset)
    if dataset.train.weights is not None:
        dataset = replace(dataset, notes=(*dataset.notes, _WEIGHTED))
    if not len(dataset.test):
        dataset = _without_test_rows(dataset)
    return replace(dataset, notes=dataset.notes + provenance_notes(dataset.files))


def _without_test_rows(dataset: Dataset) -> Dataset:
    rows = len(dataset.train)
    some = dataset.train.inputs[np.linspace(0, rows - 1, min(rows, _STAND_INS), dtype=int)]
    note = "No test rows are set aside, so none is scored."
    return replace(
        dataset, test=Split(some, None), has_test_rows=False, notes=(*dataset.notes, note)
    )


def fit_scaling(values: np.ndarray, axis: int = 1, weights: np.ndarray | None = None) -> Scaling:
    """A mean and deviation for each feature or channel along `axis`, or for a vector of targets.

    What is constant is centred and not scaled.
    """
    if values.ndim == 1:
        mean, std = _moments(values, weights)
        return Scaling(np.asarray(mean), np.asarray(std))
    means, stds = np.transpose(
        [_moments(feature, weights) for feature in np.moveaxis(values, axis, 0)]
    )
    shape = (-1,) + (1,) * (values.ndim - 1 - axis)
    return Scaling(means.reshape(shape), stds.reshape(shape))


def with_robust_targets(dataset: Dataset) -> Dataset:
    """Scaled so that outliers do not squeeze all other targets into a point."""
    targets = dataset.train.targets
    if not dataset.may_rescale_targets or targets is None:
        return dataset
    if (weights := dataset.train.weights) is not None and weights.any():
        targets = targets[weights > 0]
    median, spread = np.apply_along_axis(_median_and_spread, 0, targets)
    note = "Targets are scaled by their median and a spread that ignores outliers."
    return replace(
        dataset,
        target_scaling=Scaling(np.asarray(median), np.asarray(spread)),
        may_rescale_targets=False,
        notes=(*dataset.notes, note),
    )


def _median_and_spread(values: np.ndarray) -> tuple[float, float]:
    """For Gaussian values, they estimate the mean and the deviation."""
    median = float(np.median(values))
    if is_constant(values):
        return median, 1.0
    distances = np.abs(values - median)
    bulk = np.quantile(distances, _SHARE_OF_THE_BULK, method="lower")
    spread = bulk or np.median(distances[distances > 0])
    return median, float(spread) / NormalDist().inv_cdf((1 + _SHARE_OF_THE_BULK) / 2)


def _feature_axis(values: np.ndarray) -> int:
    """The last, unless it is plainly the first whose entries differ in units, as Conv1d's do."""

    def unevenness(axis: int) -> float:
        spreads = fit_scaling(some, axis).apply(some).std(0)[varies]
        return float(np.ptp(np.log(spreads + 1e-30))) if varies.any() else 0.0

    some, last = values[:: max(1, len(values) // _ROWS_TO_JUDGE_UNITS)], values.ndim - 1
    varies = some.min(0) < some.max(0)
    return 1 if unevenness(1) + np.log(_PLAINLY_MORE_EVEN) < unevenness(last) else last


def is_constant(values: np.ndarray) -> bool:
    """Up to the rounding of float64, which makes 0.1 + 0.2 differ from 0.3."""
    low, high = float(values.min()), float(values.max())
    # Whole numbers are exact, so large ones such as timestamps differ however close they are.
    return low == high or (high - low < 1 and math.isclose(low, high, rel_tol=1e-14))


def _moments(values: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, float]:
    if weights is not None and weights.any():
        values, weights = values[weights > 0], weights[weights > 0]
    # Rounding leaves a constant column a tiny deviation, so the deviation cannot be the test.
    if is_constant(values):
        return float(values.flat[0]), 1.0
    if weights is not None and weights.any():
        rows = values.reshape(len(values), -1).astype(float)
        mean = np.average(rows.mean(1), weights=weights)
        return float(mean), float(
            np.average(np.square(rows - mean).mean(1), weights=weights) ** 0.5
        )
    if values.dtype != np.uint8:
        return float(values.mean(dtype=np.float64)), float(values.std(dtype=np.float64))
    # Integer sums are exact, and spare a float copy of all the images.
    total = int(values.sum(dtype=np.uint64))
    squares = int(np.square(values, dtype=np.uint16).sum(dtype=np.uint64))
    return total / values.size, (values.size * squares - total**2) ** 0.5 / values.size


def _take_subset(dataset: Dataset, settings: DatasetSettings) -> Dataset:
    size, rows = settings.train_size, len(dataset.train)
    if size is None or size == rows:
        return dataset
    if size > rows:
        raise UsageError(
            f"dataset.train_size={size} is more than the {rows} training rows of {dataset.name}. "
            "Lower it, or set it to null to use them all."
        )
    random = generator(settings.seed, Purpose.SUBSET)
    return replace(dataset, train=subset(dataset.train, size, dataset.task, random))


def _set_validation_aside(dataset: Dataset, settings: DatasetSettings) -> Dataset:
    if settings.validation == 0:
        return dataset
    count = rows_in_share("dataset.validation", settings.validation, len(dataset.train))
    random = generator(settings.seed, Purpose.VALIDATION)
    train, validation = hold_out(dataset.train, count, dataset.task, random)
    return replace(dataset, train=train, validation=validation)


def _augment(dataset: Dataset, settings: DatasetSettings, all_images: np.ndarray) -> Dataset:
    if not dataset.are_images:
        raise UsageError(
            f"dataset.augment={settings.augment} alters images, and the inputs of {dataset.name} "
            "are not images. Set dataset.augment=none."
        )
    random = generator(settings.seed, Purpose.AUGMENTATION)
    images = augment(dataset.train.inputs[:], settings.augment, value_range(all_images), random)
    return replace(dataset, train=replace(dataset.train, inputs=images))


def standardize(dataset: Dataset, which: bool | str = True) -> Dataset:
    """Both inputs and targets, unless `which` names one of the two."""
    train, targets = dataset.train, dataset.train.targets
    if dataset.are_inputs_scalable and which != "targets":
        if isinstance(train.inputs, Stream):  # any fixed scale will do, so some rows are enough
            count = max(2, _VALUES_TO_SCALE_A_STREAM * len(train) // train.inputs.size)
            train = train.take(
                np.sort(generator(0, Purpose.SUBSET).permutation(len(train))[:count])
            )
        inputs = train.inputs[:]
        axis, notes = _feature_axis(inputs) if dataset.as_given else 1, dataset.notes
        if dataset.as_given:
            notes += (f"Axis {axis} is standardised as {inputs.shape[axis]} features.",)
        dataset = replace(
            dataset, input_scaling=fit_scaling(inputs, axis, train.weights), notes=notes
        )
    if dataset.task == "regression" and targets is not None and which != "inputs":
        dataset = replace(dataset, target_scaling=fit_scaling(targets, 1, dataset.train.weights))
    return dataset
