"""Modules that differentiate inside `forward`, as a force is the gradient of an energy."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bdlrun.errors import UsageError


def let_differentiate(module: nn.Module, rows: Tensor) -> None:
    """Lets a module that differentiates do so even where its caller wants no gradient."""
    with suppress(Exception), torch.enable_grad(), KeepingGraphs() as mode:
        module(rows.clone().requires_grad_(rows.is_floating_point()))
    if mode.has_called_backward:
        raise UsageError(
            "The model calls backward() inside forward, and no gradient of that reaches its "
            "weights. Take the derivative with torch.autograd.grad."
        )
    if mode.differentiated:
        module.forward = _WithGradients(module)


def differentiates(module: nn.Module) -> bool:
    return isinstance(module.forward, _WithGradients)


def backward_graph(output: Tensor) -> dict[Any, list[Any]]:
    """Maps each node of autograd's graph behind `output` to the nodes before it."""
    graph, waiting = {}, [output.grad_fn] if output.grad_fn else []
    while waiting:
        if (node := waiting.pop()) not in graph:
            graph[node] = [earlier for earlier, _ in node.next_functions if earlier is not None]
            waiting += graph[node]
    return graph


def graph_leaves(output: Tensor) -> set[Tensor]:
    """Gives the tensors that a backward pass from `output` would give a gradient."""
    return {node.variable for node in backward_graph(output) if hasattr(node, "variable")}


class _WithGradients:
    """Replaces a module's `forward`. Its name and its attributes are part of stored digests."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.forward = module, module.forward

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        def with_gradient(rows: Tensor) -> Tensor:
            if rows.requires_grad:
                return rows
            return rows.detach().requires_grad_(rows.is_floating_point())

        is_wanted, given = torch.is_grad_enabled(), (arguments, keywords)
        have_gradient = any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves(given))
        with torch.enable_grad(), KeepingGraphs():
            arguments, keywords = tree_map_only(Tensor, with_gradient, given)
            outputs = self.forward(*arguments, **keywords)
        if not isinstance(outputs, Tensor):
            return outputs
        if is_wanted and (have_gradient or self._is_trainable(outputs)):
            return outputs
        return outputs.detach()

    def _is_trainable(self, outputs: Tensor) -> bool:
        """Tells whether the outputs' graph reaches a weight, and not only the rows."""
        if any(tensor.requires_grad for tensor in self.module.parameters()):
            return True
        return any(isinstance(leaf, nn.Parameter) for leaf in graph_leaves(outputs))


class KeepingGraphs(TorchFunctionMode):
    """Makes each derivative inside `forward` keep its graph, and notes what was differentiated.

    With the usual `create_graph=self.training`, no gradient would reach the weights in eval mode.
    """

    def __init__(self) -> None:
        self.differentiated: list[Tensor] = []
        self.has_called_backward = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The rows that `forward` asks a gradient of may have one already, and then be no leaf.
        if func == Tensor.requires_grad.__set__ and args[0].requires_grad == args[1]:  # type: ignore[attr-defined]
            return None
        self.has_called_backward |= func in (Tensor.backward, torch.autograd.backward)
        # The transforms of `torch.func` keep their graphs, and work in any grad mode.
        if func is torch.autograd.grad and debug_unwrap(value := tree_leaves(args)[0]) is value:
            self.differentiated.append(value)
            kwargs |= {"create_graph": True, "retain_graph": True}
        return func(*args, **kwargs)
