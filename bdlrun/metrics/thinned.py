"""An evenly thinned record of each chain, of bounded size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun.core import large_arrays
from bdlrun.core.large_arrays import OnDisk


@dataclass
class Thinned:
    """Keeps a value of every `stride`-th draw. Its fields are stored in checkpoints.

    `values[chain, slot]` is from draw number `slot * stride`, and a large record is kept in a file.
    Strides are powers of two, so that a longer run can take over a shorter one's record. Each slot
    is written once, and `filled` counts each chain's written slots.
    """

    stride: int
    values: Tensor | OnDisk
    filled: list[int]

    @classmethod
    def empty(
        cls, chains: int, draws: int, capacity: int, *shape: int, file: Path | None = None
    ) -> "Thinned":
        stride = 1
        while -(-draws // stride) > capacity:
            stride *= 2
        return cls(stride, _room((chains, -(-draws // stride), *shape), file), [0] * chains)

    def wanted(self, indices: list[int]) -> list[int]:
        """Gives the positions, among these draws, of those that are kept."""
        return [position for position, index in enumerate(indices) if index % self.stride == 0]

    def put(self, chain: int, index: int, value: Any) -> None:
        self.values[chain, index // self.stride] = torch.as_tensor(value)
        self.filled[chain] = index // self.stride + 1

    def copy_chains(self, source: "Thinned", first_chain: int = 0) -> None:
        """Takes over a record whose stride is at most this one's."""
        for chain, filled in enumerate(source.filled):
            for slot in range(0, filled, self.stride // source.stride):
                self.put(first_chain + chain, slot * source.stride, source.values[chain, slot])

    def count(self, chains: Sequence[int], start: int) -> int:
        """Counts the values that `pooled` gives."""
        return sum(max(0, self.filled[chain] - start // self.stride) for chain in chains)

    def pooled(self, chains: Sequence[int], start: int, rows: slice) -> np.ndarray:
        """Joins the chains' values, from the slot that holds draw number `start`.

        `rows` cuts their last dimension.
        """
        first = start // self.stride
        parts = (self.values[chain, first : self.filled[chain], ..., rows] for chain in chains)
        return np.concatenate([torch.as_tensor(part).cpu().numpy() for part in parts])

    def side_by_side(self) -> np.ndarray:
        """Gives all chains, cut to the length of the shortest."""
        return np.asarray(self.values[:, : min(self.filled)])

    @classmethod
    def joined(cls, parts: list["Thinned"], file: Path | None = None) -> "Thinned":
        """Puts the chains of several records side by side, at the longest of their strides."""
        stride = max(part.stride for part in parts)
        slots = max(-(-part.values.shape[1] * part.stride // stride) for part in parts)
        chains = sum(len(part.filled) for part in parts)
        joined = cls(stride, _room((chains, slots, *parts[0].values.shape[2:]), file), [0] * chains)
        first = 0
        for part in parts:
            joined.copy_chains(part, first)
            first += len(part.filled)
        return joined


def _room(shape: tuple[int, ...], file: Path | None) -> Tensor | OnDisk:
    is_large = 4 * math.prod(shape) > large_arrays.LARGE_BYTES
    return OnDisk(file, shape, np.float32) if file and is_large else torch.zeros(shape)
