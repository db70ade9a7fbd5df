"""Cutting a module into a frozen body and the head that holds all that is inferred.

These are proposals. The network uses one only after it has agreed with the whole module.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from bdlrun.core.network.adoption import is_altered
from bdlrun.core.network.weights import inferred

Cut = tuple[nn.Module, nn.Module]


class _Reached(Exception):
    """Ends the module's forward pass at the head."""


def cut_between_layers(module: nn.Module, rows: Tensor) -> Cut:
    """The head is the layers that are called from the first inferred one on, one after another.

    It is an `nn.Sequential`, which the kernels and Gibbs's stages can take further.
    """
    called: list[nn.Module] = []
    depth, passed_on, is_chain = 0, (None, 0), True

    def is_passed_on(values: Any) -> bool:
        return values is passed_on[0] and getattr(values, "_version", 0) == passed_on[1]

    def enter(layer: nn.Module, arguments: Any, named: Any) -> None:
        nonlocal depth, is_chain
        if not depth and (called or inferred(layer)):
            is_chain &= (
                len(arguments) == 1 and not named and (not called or is_passed_on(arguments[0]))
            )
            called.append(layer)
        depth += 1

    def leave(_: nn.Module, __: Any, outputs: Any) -> None:
        nonlocal depth, passed_on
        depth, passed_on = depth - 1, (outputs, getattr(outputs, "_version", 0))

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


class _UpTo(nn.Module):
    """Runs a module as far as one of its layers, and gives that layer's input."""

    def __init__(self, module: nn.Module, layer: nn.Module) -> None:
        super().__init__()
        self.module, self.layer = module, layer

    def forward(self, inputs: Tensor) -> Tensor:
        seen: list[Tensor] = []

        def stop(_: nn.Module, arguments: tuple[Tensor]) -> None:
            seen.append(arguments[0])
            if not torch.compiler.is_exporting():  # whose tracer does not survive an exception
                raise _Reached

        with suppress(_Reached), self.layer.register_forward_pre_hook(stop, prepend=True):
            self.module(inputs)
        return seen[0]


def _only_holds_others(layer: nn.Module, module: nn.Module) -> bool:
    """Whether to look inside it for the cut."""
    is_mixed = len({tensor.requires_grad for tensor in layer.parameters()}) == 2
    has_own = bool(list(layer.parameters(recurse=False)))
    is_holder = type(layer) is nn.Sequential or (is_mixed and not has_own)
    return layer is module or (is_holder and not is_altered(layer))


class _Tracer(fx.Tracer):
    def is_leaf_module(self, layer: nn.Module, name: str) -> bool:
        return not _only_holds_others(layer, self.root)


def cut_in_the_graph(module: nn.Module, rows: Tensor) -> Cut:
    """For a head with functions between its layers, or with branches."""
    before, after = list(module._forward_pre_hooks.values()), list(module._forward_hooks.values())
    is_foreign = any(
        not getattr(hook, "__module__", "").startswith("bdlrun.") for hook in before + after
    )
    if is_foreign or "forward" in vars(module) or type(module).__call__ is not nn.Module.__call__:
        raise ValueError("the module has hooks or patches, which a trace would leave out")
    graph, names = _Tracer().trace(module), inferred(module)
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
    body, head = fx.Graph(), fx.Graph()
    of_body: dict[fx.Node, fx.Node] = {}
    of_head = {crossing[0]: head.placeholder("features")}
    for node in graph.nodes:
        if node not in in_head:
            of_body[node] = body.node_copy(node, of_body.__getitem__)
        if node not in from_rows:
            of_head[node] = head.node_copy(node, of_head.__getitem__)
    body.output(of_body[crossing[0]])
    first, second = fx.GraphModule(module, body), fx.GraphModule(module, head)
    first._forward_pre_hooks.update(module._forward_pre_hooks)
    first._forward_pre_hooks_with_kwargs.update(module._forward_pre_hooks_with_kwargs)
    second._forward_hooks.update(module._forward_hooks)
    return first, second
