"""The first pass over a loader: it checks the rows, and keeps them or leaves them as a stream."""

import hashlib
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from bdlrun.core import streams
from bdlrun.core.loaders import Batch, Loader, Request
from bdlrun.core.network import named_inputs
from bdlrun.core.network.named_inputs import Parts
from bdlrun.core.randomness import derive, seeded_globally
from bdlrun.core.rows import as_row_weights
from bdlrun.core.streams import ROWS_IN_A_READ, Draw, Reader, Stream
from bdlrun.errors import UsageError


class LoadedRows(NamedTuple):
    inputs: np.ndarray | Stream
    targets: np.ndarray
    # What the inputs are packed from. Empty where they are one tensor, as the loader gave it.
    parts: Parts
    # Where the rows stand in the loader's dataset, and how many that has.
    numbers: np.ndarray
    dataset_rows: int

    def weights_from(self, row_weights: Any) -> np.ndarray | None:
        """`row_weights` has one for each row of the dataset, whichever of them are sampled."""
        if row_weights is None:
            return None
        return as_row_weights(row_weights, self.dataset_rows)[self.numbers]


class _UnequalShapes(UsageError):
    """Between batches."""


def load_rows(*given: Any, packs_whole_numbers: bool = False) -> list[LoadedRows]:
    """For the training rows, and any test rows. All get one shape.

    With `packs_whole_numbers`, a single input is packed too, unless it is plain values or bytes.
    """
    loaders = [Loader.of(each) for each in given]
    if not all(len(each.numbers) for each in loaders):
        raise UsageError("The dataset has no rows. Give it some.")

    def read_all() -> list[LoadedRows]:
        first = loaders[0].batch(_requests(loaders[0])[0])
        parts = named_inputs.parts_of(first.inputs)
        is_single = [part.name for part in parts] == [0]
        is_plain = parts[0].shape and parts[0].dtype in ("float", "uint8")
        packs = not is_single or (packs_whole_numbers and not is_plain)
        return [LoaderReader(each, parts, packs).first_pass() for each in loaders]

    try:
        return read_all()
    except _UnequalShapes:
        if not all(each.may_pad for each in loaders):
            raise
        longest = _longest_rows(loaders)
    for loader in loaders:
        loader.longest = longest
    return read_all()


def _request(numbers: np.ndarray, draw: Draw = ()) -> Request:
    """Its seed follows from the rows, so that it is the same whichever process reads them."""
    rng = derive(zlib.crc32(numbers.tobytes()), "augmentation", *draw)
    return numbers.tolist(), int(rng.integers(2**32))


def _requests(loader: Loader) -> list[Request]:
    starts = range(0, len(loader.numbers), ROWS_IN_A_READ)
    return [_request(loader.numbers[i : i + ROWS_IN_A_READ]) for i in starts]


def _longest_rows(loaders: Sequence[Loader]) -> list[Any]:
    """For each dimension of each input, a row that makes it as long as it gets."""

    def sizes(batch: Batch) -> dict[Any, int]:
        shapes = ((name, enumerate(each.shape[1:])) for name, each in batch.inputs.items())
        return {(name, axis): size for name, shape in shapes for axis, size in shape}

    widest: dict[Any, tuple[int, Loader, Request]] = {}
    for loader in loaders:
        for request, batch in zip(
            requests := _requests(loader), loader.batches(requests), strict=True
        ):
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
        loader, requests, hasher = self._loader, _requests(self._loader), hashlib.sha256()
        first = self._values(loader.batch(requests[0]))
        self.row_shape, self.dtype = first.shape[1:], first.dtype
        shape, low, high, targets = (len(loader.numbers), *self.row_shape), math.inf, -math.inf, []
        fits = math.prod(shape) * self.dtype.itemsize <= streams.MOST_HELD_BYTES
        held = np.empty(shape, self.dtype) if fits else None
        batches = tqdm(
            loader.batches(requests), "reading", len(requests), False, disable=None, delay=2
        )
        for index, (request, batch) in enumerate(zip(requests, batches, strict=True)):
            values = self._values(batch)
            lowest, highest = float(values.min()), float(values.max())
            if not max(-lowest, highest) <= np.finfo(np.float32).max:  # as NaN is not
                _refuse_not_finite(values, request[0])
            if not index or (batch.used_random_numbers and not self.is_random):
                self._look_for_randomness(request, batch, values)
                held = None if self.is_random else held
            if held is not None:
                held[index * ROWS_IN_A_READ :][: len(values)] = values
            hasher.update(np.ascontiguousarray(values).data)
            low, high = min(low, lowest), max(high, highest)
            targets.append(batch.targets)
        if len({each.shape[1:] for each in targets}) > 1:
            raise UsageError("The rows' targets have unequal shapes. Give each as many targets.")
        self._targets, self.limits = np.concatenate(targets), (low, high)
        self.digest = hasher.digest() + repr((shape, self.dtype.str, self.is_random)).encode()
        inputs = Stream(self, np.arange(shape[0])) if held is None else held
        parts = self._parts if self._packs else ()
        return LoadedRows(inputs, self._targets, parts, loader.numbers, len(loader.dataset))

    def _look_for_randomness(self, request: Request, batch: Batch, values: np.ndarray) -> None:
        (numbers, seed), loader = request, self._loader
        if not np.array_equal(self._values(loader.batch(request)), values):
            raise UsageError(
                "The dataset gives the same rows other values each time, from a generator of its "
                "own, so no seed decides them. Draw from the global generator of torch, "
                "numpy.random or random, or seed yours from one of them for each row."
            )
        backwards = loader.batch((numbers[::-1], seed ^ 1))
        _require_same_targets(backwards.targets[::-1], batch.targets)
        if batch.used_random_numbers:
            self.is_random = not np.array_equal(
                self._values(loader.batch((numbers, seed ^ 1))), values
            )
        elif not np.allclose(self._values(backwards)[::-1], values, 1e-4, 1e-5):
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
    fits = (np.abs(values) <= np.finfo(np.float32).max).reshape(len(values), -1).all(1)
    raise UsageError(
        f"Row {numbers[fits.argmin()]} of the dataset (counting from 0) has an input that is "
        "missing, or not finite in float32. Fill it in, or leave the row out."
    )
