"""An evenly thinned record of each chain, of bounded size."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Thinned:
    """`values[chain, slot]` is from draw number `slot * stride`. Strides are powers of two."""

    stride: int
    values: Tensor
    filled: list[int]

    @classmethod
    def empty(cls, chains: int, draws: int, capacity: int, *shape: int) -> "Thinned":
        stride = 1
        while -(-draws // stride) > capacity:
            stride *= 2
        return cls(stride, torch.zeros(chains, -(-draws // stride), *shape), [0] * chains)

    def wanted(self, indices: list[int]) -> list[int]:
        """The positions, among these draws, of those that are kept."""
        return [position for position, index in enumerate(indices) if index % self.stride == 0]

    def put(self, chain: int, index: int, value: Tensor) -> None:
        self.values[chain, index // self.stride] = value
        self.filled[chain] = index // self.stride + 1

    def copy_chains(self, source: "Thinned", first_chain: int = 0) -> None:
        """Take over a record whose stride is at most this one's."""
        for chain, filled in enumerate(source.filled):
            kept = source.values[chain, : filled : self.stride // source.stride]
            self.values[first_chain + chain, : len(kept)] = kept
            self.filled[first_chain + chain] = len(kept)

    def pooled(self, chains: slice, start: int) -> Tensor:
        """The chains' values in one row, from the slot that holds draw number `start`."""
        rows = zip(self.values[chains], self.filled[chains], strict=True)
        return torch.cat([values[start // self.stride : filled] for values, filled in rows])

    def side_by_side(self) -> Tensor:
        """All chains, cut to the length of the shortest."""
        return self.values[:, : min(self.filled)]

    @classmethod
    def joined(cls, parts: list["Thinned"]) -> "Thinned":
        stride = max(part.stride for part in parts)
        slots = max(-(-part.values.shape[1] * part.stride // stride) for part in parts)
        chains = sum(len(part.filled) for part in parts)
        whole = cls(stride, torch.zeros(chains, slots, *parts[0].values.shape[2:]), [0] * chains)
        first = 0
        for part in parts:
            whole.copy_chains(part, first)
            first += len(part.filled)
        return whole
