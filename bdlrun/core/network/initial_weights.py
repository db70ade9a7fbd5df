"""Where a network's parameters start."""

import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun.core.network.slots import Slot


def initial_weights(
    module: nn.Module,
    slots: list[Slot],
    given: Tensor,
    kept: Collection[str],
    rng: np.random.Generator,
) -> Tensor:
    """What is not kept gets truncated normal weights by fan-in, and zero biases."""
    gain = getattr(module, "init_gain", 1.0)
    pieces = []
    for slot in slots:
        # The map from an orthogonal weight's free values holds only for its own diagonal.
        maps = module.get_submodule(slot.owner).children() if len(slot.shape) > 1 else ()
        if slot.name in kept or any(type(m).__name__ == "_Orthogonal" for m in maps):
            pieces.append(given[slot.span])
        elif len(slot.shape) > 1:
            is_embedding = isinstance(module.get_submodule(slot.owner), nn.Embedding)
            std = 1.0 if is_embedding else gain / math.sqrt(slot.shape[1:].numel())
            pieces.append(torch.from_numpy(_truncated_normal(slot.shape.numel(), rng)) * std)
        elif slot.name.rpartition(".")[2].startswith("bias"):
            pieces.append(torch.zeros(slot.shape.numel(), device="cpu"))
        else:
            pieces.append(given[slot.span])
    return torch.cat(pieces)


def _truncated_normal(size: int, rng: np.random.Generator) -> np.ndarray:
    values = rng.standard_normal(size, np.float32)
    while len(outside := np.flatnonzero(np.abs(values) > 2)):
        values[outside] = rng.standard_normal(len(outside), np.float32)
    return values
