"""The first pass over a loader's rows, and reading them again where they are a stream."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
from tqdm.auto import tqdm

from bdlrun.core import streams
from bdlrun.core.loaders.batches import Batch, joined_targets
from bdlrun.core.loaders.indexed import Loader, Request, longest_rows, request_for
from bdlrun.core.network import named_inputs
from bdlrun.core.network.named_inputs import Parts
from bdlrun.core.rows import PaddedRow
from bdlrun.core.streams import ROWS_IN_A_READ, Draw, Reader, Stream
from bdlrun.errors import UsageError

_LARGEST_FLOAT32 = np.finfo(np.float32).max
# A module is checked on this many padded rows of a loader, since a large one is slow to run.
_PADDED_ROWS = 4


class LoaderReader(Reader):
    """Reads a loader's rows as arrays, and checks that they stay what the first pass found."""

    def __init__(self, loader: Loader, parts: Parts, packs: bool) -> None:
        self._loader, self._parts, self._packs = loader, parts, packs
        # The first pass sets the targets, and finds a few rows that are padded.
        self.targets = np.zeros(0)
        self.padded: list[PaddedRow] = []

    def read(self, numbers: np.ndarray, draw: Draw) -> np.ndarray:
        return next(self.read_ahead([numbers], draw))

    def read_ahead(self, batches: Sequence[np.ndarray], draw: Draw) -> Iterator[np.ndarray]:
        requests = [request_for(self._loader.numbers[rows], draw) for rows in batches]
        for rows, batch in zip(batches, self._loader.batches(requests), strict=False):
            _require_same_targets(batch.targets, self.targets[rows])
            yield self._values(batch)

    def first_pass(self) -> np.ndarray | Stream:
        """Checks every row. Gives the inputs as an array, if they fit and are not augmented."""
        loader, requests = self._loader, self._loader.requests()
        first = loader.batch(requests[0])
        values = self._values(first)
        self._look_for_randomness(requests[0], first, values)
        self.row_shape, self.dtype = values.shape[1:], values.dtype
        shape = (len(loader.numbers), *self.row_shape)
        fits = math.prod(shape) * self.dtype.itemsize <= streams.MOST_HELD_BYTES
        held = np.empty(shape, self.dtype) if fits and not self.is_random else None
        hasher, targets, smallest_rows = hashlib.sha256(), [], []
        low, high = math.inf, -math.inf
        batches = tqdm(
            loader.batches(requests), "reading", len(requests), leave=False, disable=None, delay=2
        )
        for index, (request, batch) in enumerate(zip(requests, batches, strict=True)):
            values = self._values(batch)
            lowest, highest = float(values.min()), float(values.max())
            if not max(-lowest, highest) <= _LARGEST_FLOAT32:  # NaN fails the comparison too
                _refuse_not_finite(values, request[0])
            if index and batch.used_random_numbers and not self.is_random:
                self._look_for_randomness(request, batch, values)
                held = None if self.is_random else held
            if held is not None:
                held[index * ROWS_IN_A_READ :][: len(values)] = values
            hasher.update(np.ascontiguousarray(values).data)
            low, high = min(low, lowest), max(high, highest)
            targets.append(batch.targets)
            smallest_rows.append(min(batch.row_sizes, default=0))
        self.targets, self.limits = joined_targets(targets), (low, high)
        self.digest = hasher.digest() + repr((shape, self.dtype.str, self.is_random)).encode()
        self.padded = loader.padded_rows(requests[np.argmin(smallest_rows)])[:_PADDED_ROWS]
        if held is None and self.padded and not loader.source.longest:
            # Each batch so far had a longest row in it, but a method's own batches need not.
            self._loader = loader.padded_to(longest_rows([loader], batches=1))
        return Stream(self, np.arange(shape[0])) if held is None else held

    def _look_for_randomness(self, request: Request, batch: Batch, values: np.ndarray) -> None:
        """Reads the batch again, with the same seed and with another."""
        numbers, seed = request
        if not np.array_equal(self._values(self._loader.batch(request)), values, equal_nan=True):
            raise UsageError(
                "The dataset gives the same rows other values each time, from a generator of its "
                "own, so no seed decides them. Draw from the global generator of torch, "
                "numpy.random or random, or seed yours from one of them for each row."
            )
        reseeded = self._loader.batch((numbers, seed ^ 1))
        _require_same_targets(reseeded.targets, batch.targets)
        self.is_random = not np.array_equal(self._values(reseeded), values, equal_nan=True)

    def _values(self, batch: Batch) -> np.ndarray:
        batch.require_parts(
            self._parts,
            "Resize or pad them to one shape, in the dataset or in a DataLoader's collate_fn.",
        )
        if self._packs:
            return named_inputs.packed(batch.inputs, self._parts)
        return batch.inputs[0].numpy()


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
