"""What a torch Dataset or DataLoader consists of: which rows, and how a batch of them is made."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from bdlrun.core.network import named_inputs
from bdlrun.core.randomness import global_generators, seeded_globally
from bdlrun.core.user_code import blamed_on
from bdlrun.core.wording import listed
from bdlrun.errors import UsageError

_WORKER_OPTIONS = (
    "num_workers",
    "prefetch_factor",
    "worker_init_fn",
    "multiprocessing_context",
    "timeout",
)
# The numbers of a batch's rows, and the seed of all that is random in reading them.
Request = tuple[list[int], int]


class Batch(NamedTuple):
    inputs: dict[str | int, Tensor]
    targets: np.ndarray
    used_random_numbers: bool


def is_pair(given: Any) -> bool:
    """Of inputs and targets. A longer list is a dataset of rows."""
    return isinstance(given, tuple | list) and len(given) == 2


def is_dataset(given: Any) -> bool:
    """Or a loader. As for torch, anything whose rows can be asked for by number is one."""
    is_array = hasattr(given, "__array__") or isinstance(given, tuple | str | Mapping)
    return not (is_array or is_pair(given)) and (
        hasattr(given, "__getitem__") or isinstance(given, Iterable)
    )


def are_plain_arrays(given: Any) -> bool:
    return is_pair(given) and not isinstance(given[0], Mapping | tuple)


@dataclass
class Loader:
    """The loader's own order, batch size and `drop_last` play no part."""

    dataset: Any
    # The rows of the dataset that the loader stands for.
    numbers: np.ndarray
    collate: Callable[[Any], Any]
    worker_options: dict[str, Any]
    # These rows join every batch, so that a `collate_fn` that pads gives all batches one shape.
    longest: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, given: Any) -> "Loader":
        """From a DataLoader, a Dataset, or a pair of inputs and targets."""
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
        if at_once := getattr(self.dataset, "__getitems__", None):
            return at_once(numbers)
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
            generator=torch.Generator(),  # or it would draw from the caller's
            **self.worker_options,
        )
        for batch in workers:
            if isinstance(batch, UsageError):
                raise batch
            yield batch


class _Pair:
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
        return {name: each[numbers] for name, each in self.inputs.items()}, self.targets[numbers]


@dataclass
class _InWorkers(data.Dataset[Any]):
    loader: Loader

    def __getitem__(self, request: Request) -> Batch | UsageError:
        try:
            return self.loader.batch(request)
        except UsageError as error:  # if raised, torch would bury its message in a traceback
            return error


def _unchanged(batch: Any) -> Any:
    return batch


def _sampled_rows(loader: data.DataLoader[Any]) -> np.ndarray:
    """A sampler is honoured if it takes the same rows in every epoch, each as often."""
    batches: Any = loader.batch_sampler
    if batches is None:
        raise UsageError(
            "The loader has batch_size=None, so its dataset's items are not single rows. Give a "
            "dataset of rows, with any batch_size."
        )
    is_plain, rows = type(batches) is data.BatchSampler, len(loader.dataset)  # type: ignore[arg-type]
    sampler = batches.sampler if is_plain else batches
    shuffles = type(sampler) is data.RandomSampler and not sampler.replacement
    if (shuffles and len(sampler) == rows) or type(sampler) is data.DistributedSampler:
        return np.arange(rows)
    epochs = []
    for seed in range(3):
        with seeded_globally(seed):
            drawn = sampler if is_plain else (row for batch in sampler for row in batch)
            epochs.append(np.sort(np.fromiter(drawn, np.int64)))
    weighs = getattr(sampler, "replacement", False)
    if weighs or not all(np.array_equal(each, epochs[0]) for each in epochs):
        raise UsageError(
            f"The loader's {type(sampler).__name__} takes other rows in each epoch, so it does not "
            "stand for one set of rows. Leave it out. To weigh rows, give row_weights=, and for "
            "some of them, a torch.utils.data.Subset."
        )
    return epochs[0]


def _stacked(rows: Sequence[Any], name: str = "rows") -> Any:
    """As torch's default, but a list of numbers is one input, and not one for each number."""
    first = rows[0]
    if isinstance(first, Mapping):
        return {key: _stacked([row[key] for row in rows], f"rows' {key!r}") for key in first}
    is_numbers = isinstance(first, list) and all(isinstance(each, Number | list) for each in first)
    if isinstance(first, tuple | list) and (name == "rows" or not is_numbers):
        return tuple(_stacked(each, "rows' items") for each in zip(*rows, strict=True))
    if isinstance(first, str):
        return np.array(rows)
    tensors = [row if isinstance(row, Tensor) else torch.tensor(np.array(row)) for row in rows]
    if len(shapes := dict.fromkeys(each.shape for each in tensors)) > 1:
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
