"""Rows that are read when they are needed, because they are too many or randomly augmented."""

import json
import math
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

# Fixed rows of up to this size are held in memory. The fast routes keep a few copies of them.
MOST_HELD_BYTES = 250_000_000
# This many rows are asked for at once. The seed of an augmentation follows from that grouping.
ROWS_IN_A_READ = 64
# A draw names one outcome of a random augmentation. Outside training, the empty one is used.
Draw = tuple[int, ...]


class Reader(ABC):
    """A source of rows that are asked for by number."""

    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_random = False
    # The first pass over all the rows sets their hash, and their lowest and highest value.
    digest = b""
    limits = (0.0, 0.0)

    @abstractmethod
    def read(self, numbers: np.ndarray, draw: Draw) -> np.ndarray:
        """The same rows in the same order, under the same draw, always have the same values."""

    def read_ahead(self, batches: Sequence[np.ndarray], draw: Draw) -> Iterator[np.ndarray]:
        """Yields these batches in turn. A reader that has workers starts on the later ones."""
        return (self.read(numbers, draw) for numbers in batches)


class _ArrayReader(Reader):
    def __init__(self, rows: np.ndarray) -> None:
        self._rows, self.row_shape, self.dtype = rows, rows.shape[1:], rows.dtype

    def read(self, numbers: np.ndarray, draw: Draw) -> np.ndarray:
        return self._rows[numbers]


class FileReader(Reader):
    """Rows in a temporary file, which has no name and so cannot outlive the process."""

    def __init__(self, blocks: Iterable[np.ndarray] = ()) -> None:
        self._file, self.rows = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for block in blocks:
            self.append(block)

    def append(self, block: np.ndarray) -> None:
        self._file.write(np.ascontiguousarray(block).data)
        self._file.flush()
        self.row_shape, self.dtype = block.shape[1:], block.dtype
        self.rows += len(block)

    def read(self, numbers: np.ndarray, draw: Draw) -> np.ndarray:
        # The file is mapped anew each time, since mapped pages count as memory in use.
        rows = np.memmap(self._file, self.dtype, "r", shape=(self.rows, *self.row_shape))
        return np.asarray(rows[numbers])


class Stream:
    """A selection of a reader's rows. It stands in for an array, and indexing it gives one."""

    def __init__(self, reader: Reader, numbers: np.ndarray) -> None:
        self.reader, self.numbers, self.dtype = reader, numbers, reader.dtype
        self.shape = (len(numbers), *reader.row_shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    @classmethod
    def of(cls, rows: "np.ndarray | Stream") -> "Stream":
        return rows if isinstance(rows, Stream) else cls(_ArrayReader(rows), np.arange(len(rows)))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, int | np.integer):
            return self[[rows]][0]
        subset = self.subset(rows)
        values = np.empty(subset.shape, self.dtype)
        for index, batch in enumerate(subset.batches(ROWS_IN_A_READ)):
            values[index * ROWS_IN_A_READ : (index + 1) * ROWS_IN_A_READ] = batch
        return values

    def subset(self, rows: Any) -> "Stream":
        return Stream(self.reader, self.numbers[rows])

    def batches(self, size: int, draw: Draw = ()) -> Iterator[np.ndarray]:
        starts = range(0, len(self), size)
        return self.reader.read_ahead([self.numbers[i : i + size] for i in starts], draw)

    def held(self) -> "np.ndarray | Stream":
        """The rows as an array, if they fit in memory. Augmented rows then keep one draw."""
        return self[:] if self.size * self.dtype.itemsize <= MOST_HELD_BYTES else self

    def min(self) -> float:
        return self.reader.limits[0]

    def max(self) -> float:
        return self.reader.limits[1]


def for_digest(values: np.ndarray | Stream) -> np.ndarray:
    """An array that changes whenever these values do."""
    if isinstance(values, Stream):
        return np.frombuffer(values.reader.digest + values.numbers.tobytes(), np.uint8)
    if values.dtype == object:  # texts
        return np.frombuffer(json.dumps(values.tolist()).encode(), np.uint8)
    return values
