"""Cutting the parameters into the blocks that a sweep visits."""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from bdlrun.core.network.flat import FlatNetwork
from bdlrun.core.network.slots import Slot


@dataclass(frozen=True)
class Blocks:
    """Block b is `theta[order[bounds[b] : bounds[b + 1]]]`. Each parameter is in one block.

    `order` lists the layers in turn, within a layer the nodes, and within a node its incoming
    weights and then its bias.
    """

    order: np.ndarray
    bounds: np.ndarray
    # The number of each block's layer.
    layer: np.ndarray
    layer_names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.layer)

    @cached_property
    def per_layer(self) -> np.ndarray:
        """How many blocks each layer has."""
        return np.bincount(self.layer)

    @cached_property
    def first_of_layer(self) -> np.ndarray:
        """The number of each layer's first block, and at the end the number of blocks."""
        return np.r_[0, self.per_layer.cumsum()]

    @cached_property
    def block_of_parameter(self) -> np.ndarray:
        block = np.empty_like(self.order)
        block[self.order] = np.repeat(np.arange(len(self)), np.diff(self.bounds))
        return block


def make_blocks(network: FlatNetwork, blocking: str, block_size: int) -> Blocks:
    """Cuts the network as `method.blocking` says. A layer is a module with its own parameters."""
    slots_by_layer = groupby(network.slots, lambda slot: slot.owner)
    layers = {name: _nodes(list(slots)) for name, slots in slots_by_layer}
    order = np.concatenate([nodes.ravel() for layer in layers.values() for nodes in layer])
    if blocking == "all":
        return Blocks(order, np.array([0, len(order)]), np.array([0]), ("all",))
    sizes = [_block_sizes(layer, blocking, block_size) for layer in layers.values()]
    return Blocks(
        order=order,
        bounds=np.r_[0, np.concatenate(sizes).cumsum()],
        layer=np.repeat(np.arange(len(sizes)), [len(layer) for layer in sizes]),
        layer_names=tuple(name or "model" for name in layers),
    )


def _nodes(slots: list[Slot]) -> list[np.ndarray]:
    """The numbers of a layer's parameters, as `[node, position]` tables.

    A node is one index of the first dimension, across all of the layer's tensors: a unit, a
    filter, a word's embedding, one unit of a gate, or a channel's scale and shift. Tensors whose
    first dimensions differ each keep a table of their own.
    """
    tables = [
        np.arange(slot.span.start, slot.span.stop).reshape(slot.shape[0] if slot.shape else 1, -1)
        for slot in slots
    ]
    return [np.hstack(tables)] if len({len(table) for table in tables}) == 1 else tables


def _block_sizes(layer: list[np.ndarray], blocking: str, block_size: int) -> np.ndarray:
    if blocking == "layers":
        return np.array([sum(nodes.size for nodes in layer)])
    sizes = []
    for nodes in layer:
        count, width = nodes.shape
        pieces = max(1, width // block_size) if blocking == "finer_nodes" else 1
        size, remainder = divmod(width, pieces)
        sizes.append(np.tile(size + (np.arange(pieces) < remainder), count))
    return np.concatenate(sizes)
