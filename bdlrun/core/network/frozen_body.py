"""Cutting a module into a frozen body and a head, and keeping the body's features for each row.

The head holds all that is inferred. A cut is only a proposal: the network uses it after it has
agreed with the whole module.
"""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from tqdm.auto import tqdm

from bdlrun.core import streams
from bdlrun.core.network.adoption import is_altered
from bdlrun.core.network.streamed_inputs import Inputs, StreamedInputs
from bdlrun.core.network.weights import inferred
from bdlrun.core.streams import FileReader, Stream

# The name of this route in notes.
CACHING = "Caching the frozen layers"
# Where the rows themselves are in memory, their features may take this much of it.
_MOST_BYTES_BESIDE_ROWS = 2_000_000_000

# The body and the head.
Cut = tuple[nn.Module, nn.Module]


def cut_between_layers(module: nn.Module, rows: Tensor) -> Cut:
    """Cuts before the first inferred layer, if only a chain of layers follows it.

    The head is then an `nn.Sequential`, which the kernels and Gibbs's stages can take further.
    """
    called: list[nn.Module] = []
    depth = 0
    is_chain = True
    # The last layer's output, and its version, which shows a change in place.
    passed_on = (None, 0)

    def is_passed_on(values: Any) -> bool:
        return values is passed_on[0] and getattr(values, "_version", 0) == passed_on[1]

    def enter(layer: nn.Module, arguments: Any, keywords: Any) -> None:
        nonlocal depth, is_chain
        if not depth and (called or inferred(layer)):
            takes_one_value = len(arguments) == 1 and not keywords
            is_chain &= takes_one_value and (not called or is_passed_on(arguments[0]))
            called.append(layer)
        depth += 1

    def leave(_: nn.Module, __: Any, outputs: Any) -> None:
        nonlocal depth, passed_on
        depth -= 1
        passed_on = (outputs, getattr(outputs, "_version", 0))

    layers = [layer for layer in module.modules() if not _only_holds_others(layer, module)]
    hooks = [
        layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True) for layer in layers
    ]
    hooks += [layer.register_forward_hook(leave) for layer in layers]
    try:
        with torch.no_grad():
            # What is done between the layers or after them may show on too few rows to be seen.
            if not (is_passed_on(module(rows)) and is_chain):
                raise ValueError("more than layers follow the frozen part")
    finally:
        for hook in hooks:
            hook.remove()
    return _UpTo(module, called[0]), nn.Sequential(*called)


class _HeadReached(Exception):
    """Ends the module's forward pass at the head."""


class _UpTo(nn.Module):
    """Runs a module as far as one of its layers, and gives that layer's input."""

    def __init__(self, module: nn.Module, layer: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.layer = layer

    def forward(self, inputs: Tensor) -> Tensor:
        seen: list[Tensor] = []

        def stop(_: nn.Module, arguments: tuple[Tensor]) -> None:
            seen.append(arguments[0])
            if not torch.compiler.is_exporting():  # whose tracer does not survive an exception
                raise _HeadReached

        with suppress(_HeadReached), self.layer.register_forward_pre_hook(stop, prepend=True):
            self.module(inputs)
        return seen[0]


def _only_holds_others(layer: nn.Module, module: nn.Module) -> bool:
    """Tells whether the cut may lie inside this layer."""
    is_partly_frozen = len({tensor.requires_grad for tensor in layer.parameters()}) == 2
    has_weights = bool(list(layer.parameters(recurse=False)))
    is_container = type(layer) is nn.Sequential or (is_partly_frozen and not has_weights)
    return layer is module or (is_container and not is_altered(layer))


class _Tracer(fx.Tracer):
    def is_leaf_module(self, layer: nn.Module, name: str) -> bool:
        return not _only_holds_others(layer, self.root)


class _TracedPart(nn.Module):
    """Runs a graph. Hooks go on this module, because a copy of a `GraphModule` loses its hooks."""

    def __init__(self, module: nn.Module, graph: fx.Graph) -> None:
        super().__init__()
        self.traced = fx.GraphModule(module, graph)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.traced(*arguments, **keywords)


def cut_in_the_graph(module: nn.Module, rows: Tensor) -> Cut:
    """Cuts the traced graph, for a head with functions between its layers, or with branches."""
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    has_users_hook = any(not getattr(h, "__module__", "").startswith("bdlrun.") for h in hooks)
    is_patched = "forward" in vars(module) or type(module).__call__ is not nn.Module.__call__
    if has_users_hook or is_patched:
        raise ValueError("the module has hooks or patches, which a trace would leave out")

    graph = _Tracer().trace(module)
    names = inferred(module)
    in_head: set[fx.Node] = set()
    from_rows: set[fx.Node] = set()
    for node in graph.nodes:
        is_stored = node.op in ("call_module", "get_attr")
        is_inferred = is_stored and any(f"{name}.".startswith(f"{node.target}.") for name in names)
        if is_inferred or in_head.intersection(node.all_input_nodes):
            in_head.add(node)
        elif node.op == "placeholder" or from_rows.intersection(node.all_input_nodes):
            from_rows.add(node)
    crossing = [node for node in from_rows if in_head.intersection(node.users)]
    if len(crossing) != 1:
        raise ValueError(f"the inferred part takes {len(crossing)} values from the frozen one")

    body_graph, head_graph = fx.Graph(), fx.Graph()
    body_nodes: dict[fx.Node, fx.Node] = {}
    head_nodes = {crossing[0]: head_graph.placeholder("features")}
    for node in graph.nodes:
        if node not in in_head:
            body_nodes[node] = body_graph.node_copy(node, body_nodes.__getitem__)
        if node not in from_rows:
            head_nodes[node] = head_graph.node_copy(node, head_nodes.__getitem__)
    body_graph.output(body_nodes[crossing[0]])

    body, head = _TracedPart(module, body_graph), _TracedPart(module, head_graph)
    body._forward_pre_hooks.update(module._forward_pre_hooks)
    body._forward_pre_hooks_with_kwargs.update(module._forward_pre_hooks_with_kwargs)
    head._forward_hooks.update(module._forward_hooks)
    return body, head


def cached_features(
    inputs: np.ndarray | Stream,
    body: Callable[[np.ndarray], Tensor],
    example: Tensor,
    rows_at_once: int,
) -> Inputs | None:
    """Computes the features of all rows, and keeps them in memory or else in a temporary file.

    `example` is the features of one row. The result is None if there is no room for all.
    """
    rows = Stream.of(inputs)
    is_streamed = inputs is rows
    needed = len(rows) * example.nbytes
    memory = streams.MOST_HELD_BYTES if is_streamed else _MOST_BYTES_BESIDE_ROWS
    if needed > max(memory, shutil.disk_usage(tempfile.gettempdir()).free // 2):
        return None
    size = min(rows_at_once, streams.ROWS_IN_A_READ) if is_streamed else rows_at_once
    count = -(-len(rows) // size)
    batches = tqdm(rows.batches(size), "frozen layers", count, leave=False, disable=None, delay=2)
    blocks = map(body, batches)
    if needed > memory:
        device = example.device
        stored = Stream(FileReader(block.cpu().numpy() for block in blocks), np.arange(len(rows)))
        return StreamedInputs(stored, lambda block: torch.from_numpy(block).to(device), device)
    features = example.new_empty(len(rows), *example.shape)
    for index, block in enumerate(blocks):
        features[index * size :][: len(block)] = block
    return features
