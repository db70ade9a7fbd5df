"""Which of a module's weights are inferred, and their starting and trial values."""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun.core.network.differentiating import KeepingGraphs, backward_graph
from bdlrun.core.network.slots import Slot
from bdlrun.core.user_code import blamed_on
from bdlrun.core.wording import listed
from bdlrun.errors import UsageError

# So many random routers send a few rows to each of some dozen experts.
_MOST_ROUTINGS = 64
# Fewer are tried if more weights than this would have to be drawn for them.
_WEIGHTS_IN_ALL_ROUTINGS = 10_000_000


def inferred(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}


def infer_only(module: nn.Module, names: Collection[str]) -> None:
    """Freezes all other parameters. Weights that are tied may be named by any of their names."""
    module.requires_grad_(False)
    for name, tensor in module.named_parameters(remove_duplicate=False):
        if name in names:
            tensor.requires_grad_()


def matching(module: nn.Module, patterns: Iterable[str]) -> list[str]:
    """Names the parameters that the patterns match, by their own name or by a layer's."""
    names, found = [name for name, _ in module.named_parameters(remove_duplicate=False)], []
    for pattern in patterns:
        matches = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not matches:
            raise UsageError(
                f"model.infer names {pattern!r}, which matches no parameter. From the last, they "
                f"are {listed(reversed(names))}. Name some of those, or use model.infer=last_layer."
            )
        found += matches
    return found


def last_layer(module: nn.Module, rows: Tensor) -> list[str]:
    """Names the parameters on each path back from the output, up to the first matrix and its bias.

    Where the module differentiates a value, such as an energy, the paths start from that.
    """
    was_inferred = list(inferred(module))
    tensors = {name: p for name, p in module.named_parameters() if p.is_floating_point()}
    infer_only(module, tensors)
    try:
        with KeepingGraphs() as mode:
            output = module(rows.clone().requires_grad_(rows.is_floating_point()).clone())
    finally:
        infer_only(module, was_inferred)
    end = [*mode.differentiated, output][0]
    graph = backward_graph(end)
    weights_behind = _weights_alone_behind(graph, {id(p): name for name, p in tensors.items()})
    found: set[str] = set()
    waiting, seen = [end.grad_fn] if graph else [], set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            names = {name for earlier in graph[node] for name in weights_behind[earlier] or ()}
            found |= names
            if all(tensors[name].dim() < 2 for name in names):
                waiting += [earlier for earlier in graph[node] if weights_behind[earlier] is None]
    return [name for name in tensors if name in found]


def _weights_alone_behind(
    graph: dict[Any, list[Any]], names: dict[int, str]
) -> dict[Any, set[str] | None]:
    """Maps each node of a backward graph to its parameters, or to None if the rows reach it."""
    behind: dict[Any, set[str] | None] = {}
    for node in TopologicalSorter(graph).static_order():
        parts = [behind[earlier] for earlier in graph[node]]
        if hasattr(node, "variable"):
            parts = [{names[id(node.variable)]} if id(node.variable) in names else None]
        # Token ids, and what comes from under no_grad, leave no trace in the graph.
        takes_rows = "Embedding" in node.name() or (
            node.name().startswith(("Addmm", "Mm", "Bmm", "Convolution"))
            and len(parts) < len(node.next_functions)
        )
        behind[node] = None if takes_rows or None in parts else set().union(*filter(None, parts))
    return behind


def cut_off_by_no_grad(module: nn.Module, rows: Tensor) -> list[str]:
    """Names the parameters that shape the output and get no gradient, as under `no_grad`."""
    tensors, outputs = inferred(module), module(rows.clone())
    idle = _outside_the_graph(tensors, outputs)
    if len(idle) in (0, len(tensors)):
        return []
    given, rng = flattened(idle.values()), np.random.default_rng(0)
    shapes, cut_off = [tensor.shape for tensor in idle.values()], idle
    try:
        assign(idle.values(), trial_weights(shapes, 1.0, rng))
        if torch.equal(module(rows.clone()), outputs):
            return []
        # A router without a gradient is cut off, but not the experts that it has passed over.
        for _ in range(min(_MOST_ROUTINGS, _WEIGHTS_IN_ALL_ROUTINGS // len(given))):
            assign(idle.values(), trial_weights(shapes, 1.0, rng))
            with suppress(Exception):  # a module need not accept all weights
                cut_off = _outside_the_graph(cut_off, module(rows.clone()))
    finally:
        assign(idle.values(), given)
    return list(cut_off)


def _outside_the_graph(
    tensors: dict[str, nn.Parameter], outputs: Tensor
) -> dict[str, nn.Parameter]:
    if not (tensors and outputs.requires_grad):
        return tensors
    with blamed_on("The model's backward pass"):
        gradients = torch.autograd.grad(outputs.sum(), list(tensors.values()), allow_unused=True)
    pairs = zip(tensors.items(), gradients, strict=True)
    return {name: tensor for (name, tensor), gradient in pairs if gradient is None}


def initial_weights(
    module: nn.Module,
    slots: list[Slot],
    given: Tensor,
    kept: Collection[str],
    rng: np.random.Generator,
) -> Tensor:
    """Draws truncated normal weights by fan-in, with zero biases. The `kept` ones stay as given."""
    gain = getattr(module, "init_gain", 1.0)
    pieces = []
    for slot in slots:
        is_matrix = len(slot.shape) > 1
        # The map from an orthogonal weight's free values holds only for its own diagonal.
        maps = module.get_submodule(slot.owner).children() if is_matrix else ()
        if slot.name in kept or any(type(step).__name__ == "_Orthogonal" for step in maps):
            pieces.append(given[slot.span])
        elif is_matrix:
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


def trial_weights(shapes: Iterable[torch.Size], scale: float, rng: np.random.Generator) -> Tensor:
    """Draws a flat vector that ignores the module's own values. At scale 1, few units saturate."""
    pieces = [
        rng.standard_normal(shape.numel(), np.float32)
        * (scale / math.sqrt(max(1, shape[1:].numel())) if len(shape) > 1 else scale / 2)
        for shape in shapes
    ]
    return torch.from_numpy(np.concatenate(pieces))


def flattened(parameters: Iterable[Tensor]) -> Tensor:
    """Gives their values as one vector. Unlike torch's function, it takes any memory layout."""
    return torch.cat([tensor.detach().reshape(-1) for tensor in parameters])


@torch.no_grad()
def assign(parameters: Iterable[Tensor], theta: Tensor) -> None:
    """Copies the values of a flat vector into the parameters."""
    tensors = list(parameters)
    pieces = theta.split([tensor.numel() for tensor in tensors])
    for tensor, piece in zip(tensors, pieces, strict=True):
        tensor.copy_(piece.view_as(tensor))
