"""Where a module's tensors lie in the flat vector of parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor


@dataclass(frozen=True)
class Slot:
    """Where one of the module's tensors lies in the flat vector."""

    name: str
    shape: torch.Size
    span: slice

    @property
    def owner(self) -> str:
        return self.name.rpartition(".")[0]


def slots_of(tensors: Mapping[str, Tensor]) -> list[Slot]:
    ends = accumulate(tensor.numel() for tensor in tensors.values())
    return [
        Slot(name, tensor.shape, slice(end - tensor.numel(), end))
        for (name, tensor), end in zip(tensors.items(), ends, strict=True)
    ]
