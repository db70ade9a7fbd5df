"""The plain way to a loader's rows: iterating over it, and storing what it yields.

It is the measure of the shortcut in `indexed.py`, and takes its place where the two differ.
"""

import hashlib
from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch.utils import data

from bdlrun.core.loaders.batches import Batch, joined_targets
from bdlrun.core.loaders.samplers import SampledRows, most_batches
from bdlrun.core.loaders.workers import worker_options
from bdlrun.core.randomness import derive, seeded_globally
from bdlrun.core.streams import FileReader
from bdlrun.core.user_code import blamed_on
from bdlrun.errors import UsageError

# These methods of a DataLoader decide what it yields from its dataset, sampler and `collate_fn`.
_ITERATION = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")
_ROW_BY_ROW = "Transform each row in the dataset, and let a plain DataLoader's collate_fn only pad."


def torch_loader_in(given: Any) -> Any:
    """Gives the DataLoader that this is or wraps, or None if there is no single one."""
    if issubclass(type(given), data.DataLoader):  # a wrapper may feign its `__class__`
        return given
    name = None if hasattr(type(given), "__getitem__") else _wrapped_loader(given)
    return name and torch_loader_in(getattr(given, name))


def _wrapped_loader(wrapper: Any) -> str | None:
    attributes = getattr(wrapper, "__dict__", {})
    names = [name for name, value in attributes.items() if isinstance(value, data.DataLoader)]
    return names[0] if len(names) == 1 else None


def has_own_iteration(loader: Any) -> bool:
    return any(
        getattr(type(loader), name, None) is not getattr(data.DataLoader, name)
        for name in _ITERATION
    )


def iterates_as_torch_does(loader: Any, sampled: SampledRows) -> bool:
    """Whether an epoch has the rows that torch's own DataLoader makes from the same parts."""
    inner, order = torch_loader_in(loader), _Order(sampled.numbers.tolist())
    given = _in_order(loader, order, sampled.batch_size)
    plain = data.DataLoader(
        inner.dataset,
        sampled.batch_size,
        sampler=order,
        collate_fn=inner.collate_fn,
        **worker_options(inner),
    )
    try:
        expected = _sorted_hashes(plain)
    except UsageError:  # only its own iteration makes inputs and targets of them
        return False
    return _sorted_hashes(given) == expected


class StoredRows:
    """One epoch of a loader in temporary files, as a dataset that gives whole batches."""

    def __init__(self, loader: Any, sampled: SampledRows | None) -> None:
        """`sampled` has the rows that the loader's sampler takes, if it has one."""
        numbers = np.zeros(0, int) if sampled is None else sampled.numbers
        order = _Order(numbers.tolist())
        if sampled is not None:
            loader = _in_order(loader, order, sampled.batch_size)
        hashes = self._store(loader)

        # The second epoch has another seed, and gives each row other neighbours in its batch.
        places = derive(0, "second epoch").permutation(len(numbers))
        order[:] = numbers[places].tolist()
        # Whether the loader gives one row for each of the sampler's, in the sampler's order.
        self.follows_sampler = len(self) == len(places)
        later_hashes: list[bytes] = []
        with closing(_epoch(loader, seed=1)) as batches:
            for batch in batches:
                expected = places[len(later_hashes) :][: len(batch.targets)].tolist()
                self.follows_sampler = self.follows_sampler and batch.is_close_to(
                    Batch.of(self.__getitems__(expected))
                )
                later_hashes += _hashes(batch)
        self.follows_sampler &= len(later_hashes) == len(self)
        if not self.follows_sampler and sorted(hashes) != sorted(later_hashes):
            raise UsageError(
                "The loader's rows change with the epoch, or with the other rows of their batch, "
                "so it does not stand for one set of rows. Its collate_fn or its own __iter__ may "
                "mix, scale, drop or augment whole batches, or its targets may be random. "
                f"{_ROW_BY_ROW}"
            )

    def _store(self, loader: Any) -> list[bytes]:
        self._files: dict[str | int, FileReader] = {}
        targets, hashes, parts = [], [], None
        with closing(_epoch(loader, seed=0)) as batches:
            for batch in batches:
                parts = parts or batch.parts
                batch.require_parts(
                    parts,
                    "They cannot be padded alike, since the loader's own __iter__ or collate_fn "
                    f"also sorts or changes them. Keep the rows in their order. {_ROW_BY_ROW}",
                )
                self._files = self._files or {name: FileReader() for name in batch.inputs}
                for name, values in batch.inputs.items():
                    self._files[name].append(values.numpy())
                targets.append(batch.targets)
                hashes += _hashes(batch)
        if not targets:
            raise UsageError("The loader yields no rows. Give it some.")
        self._targets = joined_targets(targets)
        return hashes

    def __len__(self) -> int:
        return len(self._targets)

    def __getitems__(self, numbers: list[int]) -> tuple[Any, np.ndarray]:
        rows = np.array(numbers, int)
        inputs = {name: torch.from_numpy(file.read(rows, ())) for name, file in self._files.items()}
        return inputs, self._targets[rows]


class _Order(list[int]):
    """A sampler that takes the listed rows in their order."""

    def set_epoch(self, epoch: int) -> None:
        """A loader may call this on the distributed sampler that it was given."""


def _in_order(loader: Any, order: _Order, batch_size: int) -> Any:
    """Copies a loader, and makes the copy take these rows, without dropping the last batch."""
    copied = object.__new__(type(loader))
    attributes = vars(copied)
    attributes.update(vars(loader))
    if torch_loader_in(loader) is loader:
        batches = data.BatchSampler(order, batch_size, drop_last=False)
        attributes.update(sampler=order, batch_sampler=batches, drop_last=False, in_order=True)
        # The user's generator and persistent workers stay as they are.
        attributes.update(generator=None, persistent_workers=False, _iterator=None)
    elif name := _wrapped_loader(loader):
        attributes[name] = _in_order(attributes[name], order, batch_size)
    return copied


def _epoch(loader: Any, seed: int) -> Generator[Batch]:
    with seeded_globally(seed), blamed_on("Reading the dataset"):
        inner = torch_loader_in(loader)
        limit = most_batches(len(loader if inner is None else inner))
        for index, collated in enumerate(loader):
            if index == limit:
                raise UsageError(
                    "The loader does not come to the end of an epoch. Give a plain DataLoader."
                )
            batch = Batch.of(collated)
            batch.require_rows(len(batch.targets))
            if len(batch.targets):
                yield batch


def _sorted_hashes(loader: Any) -> list[bytes]:
    with closing(_epoch(loader, seed=0)) as batches:
        return sorted(row for batch in batches for row in _hashes(batch))


def _hashes(batch: Batch) -> list[bytes]:
    """Gives a hash of each row. Floats count in float32, in which the module computes."""
    names = sorted(batch.inputs, key=str)
    arrays = [batch.inputs[name].numpy() for name in names]
    arrays = [array.astype(np.float32) if array.dtype.kind == "f" else array for array in arrays]
    layout = names, [array.shape[1:] for array in arrays]
    targets = batch.targets.astype(np.float32) if batch.targets.dtype.kind == "f" else batch.targets
    hashes = []
    for target, *inputs in zip(targets.reshape(len(targets), -1).tolist(), *arrays, strict=True):
        described = repr((layout, target)).encode()
        hashes.append(hashlib.sha256(described + b"".join(x.tobytes() for x in inputs)).digest())
    return hashes
