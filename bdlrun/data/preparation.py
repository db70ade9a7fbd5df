"""The steps that every dataset goes through: subset, validation rows, augmentation, scaling."""

from dataclasses import replace

import numpy as np

from bdlrun.data.augmentation import augment, value_range
from bdlrun.data.dataset import Dataset, RawDataset, Scaling
from bdlrun.data.provenance import provenance_notes
from bdlrun.data.splitting import Purpose, generator, hold_out, rows_in_share
from bdlrun.errors import UsageError
from bdlrun.settings import DatasetSettings


def prepare(raw: RawDataset, settings: DatasetSettings) -> Dataset:
    dataset = _set_validation_aside(_take_subset(raw.dataset, settings), settings)
    if settings.augment != "none":
        # The range comes from all the rows, so that black and white do not move with the subset.
        dataset = _augment(dataset, settings, raw.dataset.train.inputs)
    if raw.encode is not None:
        dataset = raw.encode(dataset)
    if raw.standardize:
        dataset = standardize(dataset)
    return replace(dataset, notes=dataset.notes + provenance_notes(dataset.files))


def fit_scaling(values: np.ndarray) -> Scaling:
    """A mean and deviation per feature, per image channel, or for a vector of targets.

    What is constant is centred and not scaled.
    """
    if values.ndim == 1:
        mean, std = _moments(values)
        return Scaling(np.asarray(mean), np.asarray(std))
    means, stds = np.transpose([_moments(values[:, index]) for index in range(values.shape[1])])
    shape = (-1,) + (1,) * (values.ndim - 2)
    return Scaling(means.reshape(shape), stds.reshape(shape))


def _moments(values: np.ndarray) -> tuple[float, float]:
    # Rounding leaves a constant column a tiny deviation, so the deviation cannot be the test.
    if values.min() == values.max():
        return float(values.flat[0]), 1.0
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
    subset, _ = hold_out(dataset.train, rows - size, dataset.task, random)
    return replace(dataset, train=subset)


def _set_validation_aside(dataset: Dataset, settings: DatasetSettings) -> Dataset:
    if settings.validation == 0:
        return dataset
    count = rows_in_share("dataset.validation", settings.validation, len(dataset.train))
    random = generator(settings.seed, Purpose.VALIDATION)
    train, validation = hold_out(dataset.train, count, dataset.task, random)
    return replace(dataset, train=train, validation=validation)


def _augment(dataset: Dataset, settings: DatasetSettings, all_images: np.ndarray) -> Dataset:
    if len(dataset.input_shape) != 3:
        raise UsageError(
            f"dataset.augment={settings.augment} alters images, and the inputs of {dataset.name} "
            "are not images. Set dataset.augment=none."
        )
    random = generator(settings.seed, Purpose.AUGMENTATION)
    images = augment(dataset.train.inputs, settings.augment, value_range(all_images), random)
    return replace(dataset, train=replace(dataset.train, inputs=images))


def standardize(dataset: Dataset) -> Dataset:
    if dataset.vocabulary_size is None:
        dataset = replace(dataset, input_scaling=fit_scaling(dataset.train.inputs))
    if dataset.task == "regression" and dataset.train.targets is not None:
        dataset = replace(dataset, target_scaling=fit_scaling(dataset.train.targets))
    return dataset
