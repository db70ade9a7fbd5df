"""Seeded choices of rows: stratified, by whole groups, or by time."""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from bdlrun.core.related_rows import leaving_rows, units_in_order
from bdlrun.data.dataset import Partition, RawDataset, Split, Task
from bdlrun.errors import UsageError
from bdlrun.settings import DatasetSettings, OwnDataSettings


class Purpose(IntEnum):
    """Each use of `dataset.seed` has its own stream, so that one does not shift another."""

    TEST = 0
    SUBSET = 1
    VALIDATION = 2
    AUGMENTATION = 3
    SIMULATION = 4


def generator(seed: int, purpose: Purpose) -> np.random.Generator:
    return np.random.default_rng([seed, purpose.value])


def rows_in_share(key: str, fraction: float, rows: int) -> int:
    count = round(fraction * rows)
    if count < 1 or rows - count < 2:
        raise UsageError(
            f"{key}={fraction} sets {count} of {rows} rows aside, but at least one must be set "
            f"aside and two left to train on. Change {key}, or use more rows."
        )
    return count


def choose_partition(raw: RawDataset, settings: DatasetSettings) -> Partition:
    """Chooses the test rows, then any subset of the others, and then the validation rows."""
    dataset, task = raw.dataset, raw.dataset.task
    # With positions in place of the inputs, no step copies the inputs.
    train = replace(dataset.train, inputs=np.arange(len(dataset.train)))
    test = validation = None
    if raw.test_rows is not None:
        train, test = (train.take(np.flatnonzero(rows)) for rows in (~raw.test_rows, raw.test_rows))
    elif isinstance(settings, OwnDataSettings) and settings.test_share and not len(dataset.test):
        count = rows_in_share("dataset.test_share", settings.test_share, len(train))
        train, test = hold_out(train, count, task, generator(settings.seed, Purpose.TEST))
    if (size := settings.train_size) and size != len(train):
        if size > len(train):
            raise UsageError(
                f"dataset.train_size={size} is more than the {len(train)} training rows of "
                f"{dataset.name}. Lower it, or set it to null to use them all."
            )
        train = subset(train, size, task, generator(settings.seed, Purpose.SUBSET))
    if settings.validation:
        count = rows_in_share("dataset.validation", settings.validation, len(train))
        random = generator(settings.seed, Purpose.VALIDATION)
        train, validation = hold_out(train, count, task, random)
    splits = {"train": train, "validation": validation, "test": test}
    parts = {name: split.inputs[:] for name, split in splits.items() if split is not None}
    return Partition(len(dataset.train), parts)


def hold_out(
    split: Split, count: int, task: Task, random: np.random.Generator
) -> tuple[Split, Split]:
    """Gives the rows that stay and the `count` that leave, each in their original order.

    Classes keep their proportions to within a row. scikit-learn's splitter is not used because
    it refuses a class with a single row. Rows of one group or time stay together, so their count
    is only near `count`.
    """
    strata = _strata(split, task)
    if split.are_related:
        leaves = leaving_rows(split.groups, split.times, count, random, strata)
        if not leaves.any() or (~leaves).sum() < 2:
            raise UsageError(
                f"No rows can be set aside from these {len(split):,}, since nearly all are of one "
                f"{'time' if split.groups is None else 'group'}. Use more rows, or "
                "dataset.split=random for scores that hold only within it."
            )
    else:
        shuffled, leaves = random.permutation(len(split)), np.zeros(len(split), bool)
        for stratum, quota in enumerate(_quotas(np.bincount(strata), count)):
            leaves[shuffled[strata[shuffled] == stratum][:quota]] = True
    return split.take(np.flatnonzero(~leaves)), split.take(np.flatnonzero(leaves))


def subset(split: Split, size: int, task: Task, random: np.random.Generator) -> Split:
    """Takes exactly `size` rows. Related ones come as whole groups or times, but for the last."""
    if not split.are_related:
        return hold_out(split, len(split) - size, task, random)[0]
    units, order = units_in_order(split.groups, split.times, random, _strata(split, task))
    turns = np.argsort(order)[units]
    return split.take(np.sort(np.argsort(turns, kind="stable")[:size]))


def _strata(split: Split, task: Task) -> np.ndarray:
    if task == "classification" and split.targets is not None and split.targets.ndim == 1:
        return split.targets
    return np.zeros(len(split), np.int64)


def middle_rows(values: np.ndarray, count: int) -> np.ndarray:
    """Marks about `count` rows with middling values. Equal values are never parted."""
    ordered, distinct = np.sort(values), np.unique(values)
    if len(distinct) < 3:
        raise UsageError(
            "A gap needs at least three different values, so that some remain on each side. "
            "Choose another dataset.gap_column."
        )
    first = (len(values) - count) // 2
    low, high = np.clip(ordered[[first, first + count - 1]], distinct[1], distinct[-2])
    return (values >= low) & (values <= high)


def gap_of(test: Split, feature: int) -> tuple[int, float, float]:
    values = test.inputs[:, feature]
    return feature, float(values.min()), float(values.max())


def _quotas(sizes: np.ndarray, count: int) -> np.ndarray:
    """Divides `count` rows among classes of these sizes, in proportion.

    The largest remainders round up first, but a class gives its last row only if it must.
    """
    quotas, remainders = np.divmod(sizes * count, sizes.sum())
    rounding_order = np.lexsort((-remainders, quotas + 1 >= sizes, sizes == 0))
    quotas[rounding_order[: count - quotas.sum()]] += 1
    return quotas
