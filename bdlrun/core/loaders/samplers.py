"""Finding the rows that a DataLoader's sampler stands for, by drawing some epochs from it."""

import copy
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from bdlrun.core.randomness import seeded_globally
from bdlrun.core.user_code import blamed_on
from bdlrun.errors import UsageError

# A sampler is compared with itself over at least this many epochs.
_FEWEST_EPOCHS = 3
# Short epochs can agree by chance, so there are enough of them to draw this many rows in all.
_ROWS_TO_COMPARE = 100
# An epoch that has this many batches for each row of the dataset is taken to have no end.
_MOST_BATCHES_PER_ROW = 20
# A small dataset may still be repeated for this many batches.
_BATCHES_ALWAYS_ALLOWED = 1000
# Under these names, one sampler holds another that it draws from.
_INNER_SAMPLERS = ("sampler", "batch_sampler")
# Under these names, the samplers of torch and other libraries hold the number of processes.
_PROCESS_COUNTS = ("num_replicas", "world_size", "num_processes")
# Under these names, they hold the number of their own process.
_RANKS = ("rank", "process_index")
# Under these names, they hold how many rows one process and all processes take.
_ROW_COUNTS = ("num_samples", "total_size")
# These switches make a sampler drop or repeat rows, so that all batches have one size.
_EVEN_BATCHES = ("drop_last", "even_batches")


class SampledRows(NamedTuple):
    # Their places in the dataset, sorted.
    numbers: np.ndarray
    # The most rows that the sampler puts in one batch.
    batch_size: int


def most_batches(length: int) -> int:
    """An epoch over so many rows or batches is taken to have no end if it gets to this many."""
    return _MOST_BATCHES_PER_ROW * length + _BATCHES_ALWAYS_ALLOWED


def sampled_rows(loader: Any) -> SampledRows:
    """Gives the rows that the loader takes in all processes together, whatever its `drop_last`."""
    given, rows = loader.batch_sampler, len(loader.dataset)
    name = type(_chain(given)[-1]).__name__
    with blamed_on(f"Drawing rows from the loader's {name}"):
        sampler = _copied(given)
        for link in _chain(sampler):
            _make_whole(link, loader.dataset)
        first = _epoch(sampler, 0, rows)
        epochs = max(_FEWEST_EPOCHS, _ROWS_TO_COMPARE // max(1, len(first.numbers)))
        for epoch in range(1, epochs):
            if not np.array_equal(_epoch(sampler, epoch, rows).numbers, first.numbers):
                raise UsageError(
                    f"The loader's {name} takes other rows in each epoch, so it does not stand for "
                    "one set of rows. Leave it out. To weigh rows, give row_weights=, and for some "
                    "of them, a torch.utils.data.Subset."
                )
        taken = len(first.numbers)
        may_be_a_shard = taken < rows and any(map(_is_distributed, _chain(given)))
        if may_be_a_shard and taken <= len(_epoch(_copied(given), 0, rows).numbers):
            raise UsageError(
                f"The loader's {name} takes only the rows of one process, which are {taken:,} of "
                f"{rows:,}. Leave it out, so that all rows count."
            )
    return first


def _epoch(sampler: Any, epoch: int, rows: int) -> SampledRows:
    for link in _chain(sampler):
        if hasattr(link, "set_epoch"):
            link.set_epoch(epoch)
    numbers: list[int] = []
    batch_size = 1
    with seeded_globally(epoch):
        batches = iter(sampler)
        for batch in islice(batches, most_batches(rows)):
            before = len(numbers)
            numbers.extend(batch)
            batch_size = max(batch_size, len(numbers) - before)
        if next(batches, None) is not None:
            raise UsageError(
                "The loader's sampler does not come to the end of an epoch. Leave it out, or give "
                "the loader's dataset."
            )
    return SampledRows(np.sort(np.fromiter(numbers, np.int64)), batch_size)


def _attributes(sampler: Any) -> dict[str, Any]:
    """A plain list or range is a sampler too, and has none."""
    return getattr(sampler, "__dict__", {})


def _chain(sampler: Any) -> list[Any]:
    """Gives a sampler and those that it draws from, the outermost first."""
    inner = (_attributes(sampler).get(name) for name in _INNER_SAMPLERS)
    return [sampler, *(link for held in inner if held is not None for link in _chain(held))]


def _copied(sampler: Any) -> Any:
    """Copies all but the dataset, so that the user's sampler and its generator stay as they are."""
    if not _attributes(sampler):
        return sampler
    sampler = copy.copy(sampler)
    for name, value in vars(sampler).items():
        if name in _INNER_SAMPLERS:
            vars(sampler)[name] = _copied(value)
        elif isinstance(value, torch.Generator):
            vars(sampler)[name] = value.clone_state()
    return sampler


def _is_distributed(sampler: Any) -> bool:
    return any((_attributes(sampler).get(name) or 1) > 1 for name in _PROCESS_COUNTS)


def _make_whole(sampler: Any, dataset: Any) -> None:
    """Turns our copy of a sampler into that of a single process that keeps its last batch."""
    attributes = _attributes(sampler)
    changes: dict[str, int] = dict.fromkeys(_EVEN_BATCHES, False)
    if _is_distributed(sampler):
        # A distributed sampler's own "dataset" may be the rows of another sampler.
        rows = len(attributes.get("dataset", dataset))
        changes |= dict.fromkeys(_PROCESS_COUNTS, 1) | dict.fromkeys(_RANKS, 0)
        changes |= dict.fromkeys(_ROW_COUNTS, rows)
    attributes.update({name: value for name, value in changes.items() if name in attributes})
