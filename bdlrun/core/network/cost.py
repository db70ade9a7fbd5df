"""Rough work and memory for one row through one network."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class RowCost:
    multiplications: int
    # This counts the row's inputs, and the outputs of every layer.
    values: int


@torch.no_grad()
def row_cost(module: nn.Module, example: Tensor, parameters: int) -> RowCost:
    """Estimates it from one pass. A weight is multiplied once at each position of its layer."""
    multiplications, values = 0, math.prod(example.shape[1:])

    def count(layer: nn.Module, _: Any, output: Any) -> None:
        nonlocal multiplications, values
        produced = torch.atleast_1d(output)[0].numel() if isinstance(output, Tensor) else 0
        values += 0 if isinstance(layer, nn.Flatten) else produced
        if not isinstance(layer, nn.Embedding):
            for tensor in layer.parameters(recurse=False):
                positions = produced // len(torch.atleast_1d(tensor))
                multiplications += tensor.numel() * max(1, positions)

    leaves = [layer for layer in module.modules() if next(layer.children(), None) is None]
    hooks = [leaf.register_forward_hook(count) for leaf in leaves]
    try:
        module(example)
    finally:
        for hook in hooks:
            hook.remove()
    return RowCost(max(multiplications, parameters), values)
