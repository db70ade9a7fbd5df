"""A stream of rows as the network takes them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun.core import streams
from bdlrun.core.streams import ROWS_IN_A_READ, Draw, Stream


class StreamedInputs:
    """Stands in for a tensor that is too large for memory. Indexing it reads and converts rows."""

    def __init__(
        self, stream: Stream, convert: Callable[[np.ndarray], Tensor], device: torch.device
    ) -> None:
        self.stream, self._convert, self.device = stream, convert, device
        self.set_draw(())

    def __len__(self) -> int:
        return len(self.stream)

    def set_draw(self, draw: Draw) -> None:
        """Fixes the random augmentation of all rows, until the next call."""
        self._draw = draw
        # The last batch is kept with its row numbers, since several chains may ask for the same.
        self._last: tuple[np.ndarray, Tensor] | None = None
        self.read_ahead([])

    def read_ahead(self, batches: Iterable[np.ndarray]) -> None:
        """Says which rows will be asked for next, so that a loader's workers can start on them."""
        self._coming = deque(self.stream.numbers[rows] for rows in batches)
        self._reading = self.stream.reader.read_ahead(list(self._coming), self._draw)

    def __getitem__(self, rows: Any) -> Tensor:
        """Takes the rows of one batch, or `[members, rows]` for a batch of each member's own."""
        numbers = self.stream.numbers[_on_the_host(rows)]
        if numbers.ndim == 1:
            return self._read(numbers)
        batches = [self._read(batch) for batch in numbers]
        return batches[0][None] if len(batches) == 1 else torch.stack(batches)

    def _read(self, numbers: np.ndarray) -> Tensor:
        if self._coming and np.array_equal(numbers, self._coming[0]):
            self._coming.popleft()
            self._last = numbers, self._convert(next(self._reading))
            if not self._coming:
                self.read_ahead([])  # which ends the workers
        elif self._last is None or not np.array_equal(numbers, self._last[0]):
            self._last = numbers, self._convert(self.stream.reader.read(numbers, self._draw))
        return self._last[1]

    def split(self, size: int) -> Iterator[Tensor]:
        return map(self._convert, self.stream.batches(size, self._draw))

    def subset(self, rows: Any) -> "Tensor | StreamedInputs":
        """Gives rows that are scored again and again, with one augmentation. Few are held."""
        subset = StreamedInputs(self.stream.subset(_on_the_host(rows)), self._convert, self.device)
        if len(subset) and 4 * subset.stream.size <= streams.MOST_HELD_BYTES // 2:
            return torch.cat([*subset.split(ROWS_IN_A_READ)])
        return subset


Inputs = Tensor | StreamedInputs


def subset_of(inputs: Inputs, rows: Any) -> Inputs:
    """Gives `inputs[rows]`, but still as a stream if they would not fit in memory."""
    return inputs[rows] if isinstance(inputs, Tensor) else inputs.subset(rows)


def _on_the_host(rows: Any) -> Any:
    return rows.cpu().numpy() if isinstance(rows, Tensor) else rows
