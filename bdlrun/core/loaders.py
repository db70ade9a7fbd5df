"""Reading a torch Dataset or DataLoader as one fixed set of rows.

`load_rows` makes a first pass over the rows and checks them. It keeps them in memory if they fit
and are not randomly augmented, and otherwise leaves them as a `Stream`.
"""

import copy
import hashlib
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data
from tqdm.auto import tqdm

from bdlrun.core import streams
from bdlrun.core.network import named_inputs
from bdlrun.core.network.named_inputs import Parts
from bdlrun.core.randomness import derive, global_generators, seeded_globally
from bdlrun.core.rows import as_row_weights
from bdlrun.core.streams import ROWS_IN_A_READ, Draw, Reader, Stream
from bdlrun.core.user_code import blamed_on
from bdlrun.core.wording import listed
from bdlrun.errors import UsageError

# These options of the user's DataLoader are kept, so that its workers read the rows.
_WORKER_OPTIONS = (
    "num_workers",
    "prefetch_factor",
    "worker_init_fn",
    "multiprocessing_context",
    "timeout",
)
# A sampler is compared with itself over this many epochs, to see whether it takes the same rows.
_EPOCHS_TO_COMPARE = 3
_LARGEST_FLOAT32 = np.finfo(np.float32).max
# The numbers of a batch's rows, and the seed of everything that is random in reading them.
Request = tuple[list[int], int]


class Batch(NamedTuple):
    inputs: dict[str | int, Tensor]
    targets: np.ndarray
    used_random_numbers: bool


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
    # Where the rows stand in the loader's dataset, and how many rows that dataset has.
    numbers: np.ndarray
    dataset_rows: int

    def weights_from(self, row_weights: Any) -> np.ndarray | None:
        """Picks the sampled rows' weights from those of all the dataset's rows."""
        if row_weights is None:
            return None
        return as_row_weights(row_weights, self.dataset_rows)[self.numbers]


class _UnequalShapes(UsageError):
    """Two batches have inputs of different shapes."""


def load_rows(*given: Any, packs_whole_numbers: bool = False) -> list[LoadedRows]:
    """Reads the training rows and any test rows, which all get one shape.

    With `packs_whole_numbers`, a single input is packed too, unless it is plain values or bytes.
    """
    loaders = [Loader.of(source) for source in given]
    if not all(len(loader.numbers) for loader in loaders):
        raise UsageError("The dataset has no rows. Give it some.")

    def read_all() -> list[LoadedRows]:
        first = loaders[0].batch(_requests(loaders[0])[0])
        parts = named_inputs.parts_of(first.inputs)
        is_single = [part.name for part in parts] == [0]
        is_plain = parts[0].shape and parts[0].dtype in ("float", "uint8")
        packs = not is_single or (packs_whole_numbers and not is_plain)
        return [LoaderReader(loader, parts, packs).first_pass() for loader in loaders]

    try:
        return read_all()
    except _UnequalShapes:
        if not all(loader.may_pad for loader in loaders):
            raise
        longest = _longest_rows(loaders)
    for loader in loaders:
        loader.longest = longest
    return read_all()


@dataclass
class Loader:
    """Which rows a DataLoader stands for, and how it makes a batch of them.

    Its order, its batch size and its `drop_last` play no part.
    """

    dataset: Any
    # The rows of the dataset that the loader stands for.
    numbers: np.ndarray
    collate: Callable[[Any], Any]
    worker_options: dict[str, Any]
    # These rows join every batch, so that a `collate_fn` that pads gives all batches one shape.
    longest: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, given: Any) -> "Loader":
        """Takes a DataLoader, a Dataset, or a pair of inputs and targets."""
        if is_pair(given):
            pair = _Pair(*given)
            return cls(pair, np.arange(len(pair)), _unchanged, {})
        loader = given if isinstance(given, data.DataLoader) else None
        dataset = given if loader is None else loader.dataset
        if not is_dataset(given):
            raise UsageError(
                "The data must be a pair (inputs, targets), a Dataset or a DataLoader, not a "
                f"{type(given).__name__}."
            )
        if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
            raise UsageError(
                f"The dataset {type(dataset).__name__} has no length, or its rows cannot be asked "
                "for by number. A posterior needs both. Give it __len__ and __getitem__."
            )
        if loader is None:
            return cls(dataset, np.arange(len(dataset)), _stacked, {})
        collate = _stacked if loader.collate_fn is data.default_collate else loader.collate_fn
        options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
        return cls(dataset, _sampled_rows(loader), collate, options if loader.num_workers else {})

    @property
    def may_pad(self) -> bool:
        return self.collate not in (_stacked, _unchanged)

    def batch(self, request: Request) -> Batch:
        numbers, seed = request
        with seeded_globally(seed), blamed_on("Reading the dataset"):
            before = global_generators()
            rows = self.rows(numbers)
            collated = self.collate([*rows, *copy.deepcopy(self.longest)] if self.longest else rows)
            used_random_numbers = global_generators() != before
        inputs, targets = _inputs_and_targets(collated)
        if {len(targets), *map(len, inputs.values())} != {len(numbers) + len(self.longest)}:
            raise UsageError(
                "The collate_fn does not give one input and one target for each row. Let it keep "
                "every row, and put the rows in the first dimension (batch_first=True)."
            )
        inputs = {name: values[: len(numbers)] for name, values in inputs.items()}
        return Batch(inputs, targets[: len(numbers)], used_random_numbers)

    def rows(self, numbers: list[int]) -> Any:
        if get_items := getattr(self.dataset, "__getitems__", None):
            return get_items(numbers)
        return [self.dataset[number] for number in numbers]

    def batches(self, requests: Sequence[Request]) -> Iterator[Batch]:
        if not self.worker_options or len(requests) < 2:
            yield from map(self.batch, requests)
            return
        workers = data.DataLoader(
            _InWorkers(self),
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # otherwise it would draw from the global one
            **self.worker_options,
        )
        for batch in workers:
            if isinstance(batch, UsageError):
                raise batch
            yield batch


def _request(numbers: np.ndarray, draw: Draw = ()) -> Request:
    """The seed follows from the rows, so that it is the same whichever process reads them."""
    rng = derive(zlib.crc32(numbers.tobytes()), "augmentation", *draw)
    return numbers.tolist(), int(rng.integers(2**32))


def _requests(loader: Loader) -> list[Request]:
    starts = range(0, len(loader.numbers), ROWS_IN_A_READ)
    return [_request(loader.numbers[i : i + ROWS_IN_A_READ]) for i in starts]


def _longest_rows(loaders: Sequence[Loader]) -> list[Any]:
    """For each dimension of each input, a row that makes it as long as it gets."""

    def sizes(batch: Batch) -> dict[Any, int]:
        return {
            (name, axis): size
            for name, values in batch.inputs.items()
            for axis, size in enumerate(values.shape[1:])
        }

    widest: dict[Any, tuple[int, Loader, Request]] = {}
    for loader in loaders:
        requests = _requests(loader)
        for request, batch in zip(requests, loader.batches(requests), strict=True):
            for key, size in sizes(batch).items():
                if key not in widest or size > widest[key][0]:
                    widest[key] = size, loader, request
    rows = {}
    for key, (_, loader, (numbers, seed)) in widest.items():
        number = max(numbers, key=lambda row: sizes(loader.batch(([row], seed)))[key])
        with seeded_globally(seed):
            rows[id(loader), number] = loader.rows([number])[0]
    return list(rows.values())


class LoaderReader(Reader):
    """Reads a loader's rows as arrays, and checks that they stay what the first pass found."""

    def __init__(self, loader: Loader, parts: Parts, packs: bool) -> None:
        self._loader, self._parts, self._packs = loader, parts, packs
        self._targets = np.zeros(0)

    def read(self, numbers: np.ndarray, draw: Draw) -> np.ndarray:
        return next(self.read_ahead([numbers], draw))

    def read_ahead(self, batches: Sequence[np.ndarray], draw: Draw) -> Iterator[np.ndarray]:
        requests = [_request(self._loader.numbers[rows], draw) for rows in batches]
        for rows, batch in zip(batches, self._loader.batches(requests), strict=False):
            _require_same_targets(batch.targets, self._targets[rows])
            yield self._values(batch)

    def first_pass(self) -> LoadedRows:
        loader, requests = self._loader, _requests(self._loader)
        first = self._values(loader.batch(requests[0]))
        self.row_shape, self.dtype = first.shape[1:], first.dtype
        shape = (len(loader.numbers), *self.row_shape)
        fits = math.prod(shape) * self.dtype.itemsize <= streams.MOST_HELD_BYTES
        held = np.empty(shape, self.dtype) if fits else None
        hasher, targets = hashlib.sha256(), []
        low, high = math.inf, -math.inf
        batches = tqdm(
            loader.batches(requests), "reading", len(requests), leave=False, disable=None, delay=2
        )
        for index, (request, batch) in enumerate(zip(requests, batches, strict=True)):
            values = self._values(batch)
            lowest, highest = float(values.min()), float(values.max())
            if not max(-lowest, highest) <= _LARGEST_FLOAT32:  # NaN fails the comparison too
                _refuse_not_finite(values, request[0])
            if index == 0 or (batch.used_random_numbers and not self.is_random):
                self._look_for_randomness(request, batch, values)
                held = None if self.is_random else held
            if held is not None:
                held[index * ROWS_IN_A_READ :][: len(values)] = values
            hasher.update(np.ascontiguousarray(values).data)
            low, high = min(low, lowest), max(high, highest)
            targets.append(batch.targets)
        if len({batch_targets.shape[1:] for batch_targets in targets}) > 1:
            raise UsageError("The rows' targets have unequal shapes. Give each as many targets.")
        self._targets, self.limits = np.concatenate(targets), (low, high)
        self.digest = hasher.digest() + repr((shape, self.dtype.str, self.is_random)).encode()
        inputs = Stream(self, np.arange(shape[0])) if held is None else held
        parts = self._parts if self._packs else ()
        return LoadedRows(inputs, self._targets, parts, loader.numbers, len(loader.dataset))

    def _look_for_randomness(self, request: Request, batch: Batch, values: np.ndarray) -> None:
        """Reads the batch again: with the same seed, backwards, and with another seed."""
        loader = self._loader
        numbers, seed = request
        other_seed = seed ^ 1
        if not np.array_equal(self._values(loader.batch(request)), values):
            raise UsageError(
                "The dataset gives the same rows other values each time, from a generator of its "
                "own, so no seed decides them. Draw from the global generator of torch, "
                "numpy.random or random, or seed yours from one of them for each row."
            )
        backwards = loader.batch((numbers[::-1], other_seed))
        _require_same_targets(backwards.targets[::-1], batch.targets)
        if batch.used_random_numbers:
            reseeded = loader.batch((numbers, other_seed))
            self.is_random = not np.array_equal(self._values(reseeded), values)
        elif not np.allclose(self._values(backwards)[::-1], values, rtol=1e-4, atol=1e-5):
            raise UsageError(
                "The collate_fn sorts the rows of a batch, or mixes their inputs. Let it keep each "
                "row as it is, and in its place."
            )

    def _values(self, batch: Batch) -> np.ndarray:
        found = named_inputs.parts_of(batch.inputs)
        if set(found) != set(self._parts):
            raise _UnequalShapes(
                f"The rows have unequal shapes or types: {named_inputs.described(self._parts)} in "
                f"some, and {named_inputs.described(found)} in others. Resize or pad them to one "
                "shape, in the dataset or in a DataLoader's collate_fn."
            )
        if self._packs:
            return named_inputs.packed(batch.inputs, self._parts)
        values = batch.inputs[0].detach().cpu()
        is_half = values.dtype in (torch.float16, torch.bfloat16)
        return (values.float() if is_half else values).numpy()


def _require_same_targets(found: np.ndarray, expected: np.ndarray) -> None:
    if not np.array_equal(found, expected, equal_nan=found.dtype.kind == "f"):
        raise UsageError(
            "The dataset gave the same rows other targets than before. An augmentation may change "
            "only the inputs, a collate_fn must keep the rows in their order, and the files must "
            "stay as they are."
        )


def _refuse_not_finite(values: np.ndarray, numbers: list[int]) -> None:
    fits = (np.abs(values) <= _LARGEST_FLOAT32).reshape(len(values), -1).all(1)
    raise UsageError(
        f"Row {numbers[fits.argmin()]} of the dataset (counting from 0) has an input that is "
        "missing, or not finite in float32. Fill it in, or leave the row out."
    )


class _Pair:
    """A pair of inputs and targets, as a dataset that gives whole batches."""

    def __init__(self, inputs: Any, targets: Any) -> None:
        self.inputs, self.targets = named_inputs.by_name(inputs), _as_array(targets)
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


@dataclass
class _InWorkers(data.Dataset[Any]):
    """A dataset whose items are whole batches, so that torch's workers can serve requests."""

    loader: Loader

    def __getitem__(self, request: Request) -> Batch | UsageError:
        try:
            return self.loader.batch(request)
        except UsageError as error:  # if raised, torch would bury its message in a traceback
            return error


def _unchanged(batch: Any) -> Any:
    return batch


def _sampled_rows(loader: data.DataLoader[Any]) -> np.ndarray:
    """The rows that the loader's sampler takes, which must be the same in every epoch."""
    batches: Any = loader.batch_sampler
    if batches is None:
        raise UsageError(
            "The loader has batch_size=None, so its dataset's items are not single rows. Give a "
            "dataset of rows, with any batch_size."
        )
    rows = len(loader.dataset)  # type: ignore[arg-type]
    is_plain = type(batches) is data.BatchSampler
    sampler = batches.sampler if is_plain else batches
    shuffles = type(sampler) is data.RandomSampler and not sampler.replacement
    if (shuffles and len(sampler) == rows) or type(sampler) is data.DistributedSampler:
        return np.arange(rows)
    epochs = []
    for seed in range(_EPOCHS_TO_COMPARE):
        with seeded_globally(seed):
            drawn = sampler if is_plain else (row for batch in sampler for row in batch)
            epochs.append(np.sort(np.fromiter(drawn, np.int64)))
    with_replacement = getattr(sampler, "replacement", False)
    if with_replacement or not all(np.array_equal(epoch, epochs[0]) for epoch in epochs):
        raise UsageError(
            f"The loader's {type(sampler).__name__} takes other rows in each epoch, so it does not "
            "stand for one set of rows. Leave it out. To weigh rows, give row_weights=, and for "
            "some of them, a torch.utils.data.Subset."
        )
    return epochs[0]


def _stacked(rows: Sequence[Any], name: str = "rows") -> Any:
    """Collates as torch does, except that a list of numbers is one input and not several."""
    first = rows[0]
    if isinstance(first, Mapping):
        return {key: _stacked([row[key] for row in rows], f"rows' {key!r}") for key in first}
    is_numbers = isinstance(first, list) and all(isinstance(item, Number | list) for item in first)
    if isinstance(first, tuple | list) and (name == "rows" or not is_numbers):
        return tuple(_stacked(items, "rows' items") for items in zip(*rows, strict=True))
    if isinstance(first, str):
        return np.array(rows)
    tensors = [row if isinstance(row, Tensor) else torch.tensor(np.array(row)) for row in rows]
    if len(shapes := dict.fromkeys(tensor.shape for tensor in tensors)) > 1:
        raise UsageError(
            f"The {name} have unequal shapes: {listed(map(str, map(list, shapes)), 3)}. Resize or "
            "pad them to one shape, in the dataset or in a DataLoader's collate_fn."
        )
    return data.default_collate(tensors)


def _inputs_and_targets(batch: Any) -> tuple[dict[str | int, Tensor], np.ndarray]:
    if isinstance(batch, Mapping) and (
        keys := [key for key in named_inputs.TARGET_KEYS if key in batch]
    ):
        inputs: Any = {name: values for name, values in batch.items() if name != keys[0]}
        targets = batch[keys[0]]
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        inputs, targets = batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    else:
        found = (
            f"the keys {listed(map(repr, batch))}" if isinstance(batch, Mapping) else "no target"
        )
        raise UsageError(
            f"The dataset's rows have {found}. Give each as (inputs, target), or as a dict with "
            "its target under 'labels'."
        )
    return named_inputs.by_name(inputs), _as_array(targets)


def _as_array(targets: Any) -> np.ndarray:
    if isinstance(targets, Tensor):
        targets = targets.detach().cpu()
        targets = targets.double() if targets.is_floating_point() else targets
    return np.array(np.asarray(targets), copy=True, ndmin=1)
