"""Reading a torch Dataset or DataLoader as one fixed set of rows.

The rows are those that iterating over the loader gives, in all processes and with its last batch.
They are read from its dataset by number (`indexed.py`) where that gives the same rows, and are
otherwise stored from one epoch (`iterated.py`). A first pass then checks them (`reader.py`). It
keeps them in memory if they fit and are not randomly augmented, and else leaves them as a `Stream`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils import data

from bdlrun.core.loaders import iterated
from bdlrun.core.loaders.batches import UnequalShapes, as_targets, stacked, unchanged
from bdlrun.core.loaders.indexed import Loader, Source, longest_rows
from bdlrun.core.loaders.reader import LoaderReader
from bdlrun.core.loaders.samplers import SampledRows, sampled_rows
from bdlrun.core.loaders.workers import end_idle_workers, worker_options
from bdlrun.core.network import named_inputs
from bdlrun.core.network.named_inputs import Parts
from bdlrun.core.rows import PaddedRow, as_row_weights
from bdlrun.core.streams import ROWS_IN_A_READ, Stream
from bdlrun.errors import UsageError


def is_pair(given: Any) -> bool:
    """Whether this is a pair of inputs and targets. A longer list is a dataset of rows."""
    return isinstance(given, tuple | list) and len(given) == 2


def is_dataset(given: Any) -> bool:
    """Whether this is a loader or a dataset, which for torch is anything that gives rows."""
    is_array = hasattr(given, "__array__") or isinstance(given, tuple | str | Mapping)
    return not (is_array or is_pair(given)) and (
        hasattr(given, "__getitem__") or isinstance(given, Iterable)
    )


def are_plain_arrays(given: Any) -> bool:
    return is_pair(given) and not isinstance(given[0], Mapping | tuple)


class LoadedRows(NamedTuple):
    inputs: np.ndarray | Stream
    targets: np.ndarray
    # The parts that the inputs are packed from, or none if they are the loader's one tensor.
    parts: Parts
    # A few rows that the `collate_fn` has padded, if there are any.
    padded: tuple[PaddedRow, ...]
    # Where the rows stand in the loader's dataset, and how many rows that dataset has. If the
    # loader's own code chooses or orders the rows, these are their places in an epoch, and None.
    numbers: np.ndarray
    dataset_rows: int | None

    def weights_from(self, row_weights: Any) -> np.ndarray | None:
        """Picks the sampled rows' weights from those of all the dataset's rows."""
        if row_weights is None:
            return None
        if self.dataset_rows is None:
            raise UsageError(
                "The loader's own __iter__ or collate_fn chooses or orders its rows, so "
                "row_weights cannot be matched to them. Give a plain DataLoader that keeps their "
                "order."
            )
        return as_row_weights(row_weights, self.dataset_rows)[self.numbers]


class _Opened(NamedTuple):
    """A way to read one source's rows, and the last two fields of its `LoadedRows`."""

    loader: Loader
    numbers: np.ndarray
    dataset_rows: int | None


def load_rows(*given: Any, packs_whole_numbers: bool = False) -> list[LoadedRows]:
    """Reads the training rows and any test rows, which all get one shape.

    With `packs_whole_numbers`, a single input is packed too, unless it is plain values or bytes.
    """
    end_idle_workers()
    opened = [_opened(source, _workers_for(source, given)) for source in given]
    loaders = [source.loader for source in opened]

    def read_all(loaders: Sequence[Loader]) -> list[LoadedRows]:
        parts = loaders[0].batch(loaders[0].first_request).parts
        is_single = [part.name for part in parts] == [0]
        is_plain = parts[0].shape and parts[0].dtype in ("float", "uint8")
        packs = not is_single or (packs_whole_numbers and not is_plain)
        loaded = []
        for loader, source in zip(loaders, opened, strict=True):
            reader = LoaderReader(loader, parts, packs)
            inputs = reader.first_pass()
            about = (
                parts if packs else (),
                tuple(reader.padded),
                source.numbers,
                source.dataset_rows,
            )
            loaded.append(LoadedRows(inputs, reader.targets, *about))
        return loaded

    try:
        return read_all(loaders)
    except UnequalShapes:
        if not all(loader.source.may_pad for loader in loaders):
            raise
    longest = longest_rows(loaders)
    return read_all([loader.padded_to(longest) for loader in loaders])


def _opened(given: Any, options: dict[str, Any]) -> _Opened:
    """Takes a DataLoader, a Dataset, or a pair of inputs and targets."""
    if is_pair(given):
        pair = _Pair(*given)
        return _by_number(Source(pair, unchanged), np.arange(len(pair)), {})
    if not is_dataset(given):
        raise UsageError(
            "The data must be a pair (inputs, targets), a Dataset or a DataLoader, not a "
            f"{type(given).__name__}."
        )
    if _is_indexed(given):
        sampled = SampledRows(np.arange(len(given)), ROWS_IN_A_READ)
        given = data.DataLoader(given, ROWS_IN_A_READ, collate_fn=stacked, **options)
        return _checked_shortcut(given, sampled, options)
    inner = iterated.torch_loader_in(given)
    if inner is not None and _is_indexed(inner.dataset) and inner.batch_sampler is not None:
        return _checked_shortcut(given, sampled_rows(inner), options)
    dataset = given if inner is None else inner.dataset
    if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise UsageError(
            f"The dataset {type(dataset).__name__} has no length, or its rows cannot be asked "
            "for by number. A posterior needs both. Give it __len__ and __getitem__."
        )
    if not iterated.has_own_iteration(given):
        raise UsageError(
            "The loader has batch_size=None, so its dataset's items are not single rows. Give a "
            "dataset of rows, with any batch_size."
        )
    return _by_iterating(given, None)


def _checked_shortcut(given: Any, sampled: SampledRows, options: dict[str, Any]) -> _Opened:
    """Reads the dataset by number if that gives the loader's rows, and else iterates."""
    inner = iterated.torch_loader_in(given)
    collate = stacked if inner.collate_fn is data.default_collate else inner.collate_fn
    shortcut = _by_number(Source(inner.dataset, collate), sampled.numbers, options)
    if iterated.has_own_iteration(given) and not iterated.iterates_as_torch_does(given, sampled):
        return _by_iterating(given, sampled)
    return shortcut if shortcut.loader.keeps_rows_apart() else _by_iterating(given, sampled)


def _by_number(source: Source, numbers: np.ndarray, options: dict[str, Any]) -> _Opened:
    if not len(numbers):
        raise UsageError("The dataset has no rows. Give it some.")
    return _Opened(Loader(source, numbers, options), numbers, len(source.dataset))


def _by_iterating(given: Any, sampled: SampledRows | None) -> _Opened:
    stored = iterated.StoredRows(given, sampled)
    loader = Loader(Source(stored, unchanged), np.arange(len(stored)), {})
    if sampled is not None and stored.follows_sampler:
        return _Opened(loader, sampled.numbers, len(iterated.torch_loader_in(given).dataset))
    return _Opened(loader, loader.numbers, None)


def _is_indexed(dataset: Any) -> bool:
    """Whether its rows can be asked for by number."""
    has_items = any(hasattr(type(dataset), name) for name in ("__getitem__", "__getitems__"))
    return (
        has_items and hasattr(dataset, "__len__") and not isinstance(dataset, data.IterableDataset)
    )


def _workers_for(source: Any, sources: Sequence[Any]) -> dict[str, Any]:
    """Gives the options of its own workers, or else of those that read the same dataset.

    Training and test rows are often subsets of one dataset, which the main process must then leave
    untouched for the sake of the other's workers.
    """
    for other in (source, *sources):
        loader = iterated.torch_loader_in(other)
        if loader is not None and loader.num_workers and _whole(other) is _whole(source):
            return worker_options(loader)
    return {}


def _whole(source: Any) -> Any:
    """Gives the dataset behind any loader and subsets."""
    loader = iterated.torch_loader_in(source)
    dataset = source if loader is None else loader.dataset
    return _whole(dataset.dataset) if isinstance(dataset, data.Subset) else dataset


class _Pair:
    """A pair of inputs and targets, as a dataset that gives whole batches."""

    def __init__(self, inputs: Any, targets: Any) -> None:
        self.inputs, self.targets = named_inputs.by_name(inputs), as_targets(targets)
        if len(self) != len(self.targets):
            raise UsageError(
                f"There are {len(self):,} rows of inputs and {len(self.targets):,} of targets. "
                "Give one target for each row."
            )

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))

    def __getitems__(self, numbers: list[int]) -> tuple[Any, np.ndarray]:
        inputs = {name: values[numbers] for name, values in self.inputs.items()}
        return inputs, self.targets[numbers]
