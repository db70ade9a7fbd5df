"""Which of a module's weights are inferred, and trial values for them."""

import math
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_map_only

from bdlrun.errors import UsageError
from bdlrun.support.wording import listed


def inferred(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}


def infer_only(module: nn.Module, names: Collection[str]) -> None:
    """Weights that are tied may be named by any of their names."""
    module.requires_grad_(False)
    for name, tensor in module.named_parameters(remove_duplicate=False):
        if name in names:
            tensor.requires_grad_()


def matching(module: nn.Module, patterns: Iterable[str]) -> list[str]:
    """A pattern matches a parameter's name, or that of a layer above it."""
    names, found = [name for name, _ in module.named_parameters(remove_duplicate=False)], []
    for pattern in patterns:
        own = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not own:
            raise UsageError(
                f"model.infer names {pattern!r}, which matches no parameter. From the last, they "
                f"are {listed(reversed(names))}. Name some of those, or use model.infer=last_layer."
            )
        found += own
    return found


def last_layer(module: nn.Module, rows: Tensor) -> list[str]:
    """The parameters that reach the output through no other layer with weights."""

    def cut_off(_: nn.Module, arguments: Any, named: Any) -> Any:
        return tree_map_only(Tensor, Tensor.detach, (arguments, named))

    was_inferred, tensors = list(inferred(module)), dict(module.named_parameters())
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    hooks = [
        layer.register_forward_pre_hook(cut_off, with_kwargs=True)
        for layer in module.modules()
        if list(layer.parameters(recurse=False)) or parametrize.is_parametrized(layer)
    ]
    infer_only(module, tensors)
    try:
        total = module(rows).sum()
        gradients = torch.autograd.grad(total, list(tensors.values()), allow_unused=True)
    except RuntimeError:  # the module ends in something that has no gradient
        return []
    finally:
        infer_only(module, was_inferred)
        for hook in hooks:
            hook.remove()
    return [name for name, gradient in zip(tensors, gradients, strict=True) if gradient is not None]


def trial_weights(shapes: Iterable[torch.Size], scale: float, rng: np.random.Generator) -> Tensor:
    """A flat vector that owes nothing to the module's own values. At scale 1 little saturates."""
    pieces = [
        rng.standard_normal(shape.numel(), np.float32)
        * (scale / math.sqrt(max(1, shape[1:].numel())) if len(shape) > 1 else scale / 2)
        for shape in shapes
    ]
    return torch.from_numpy(np.concatenate(pieces))


@torch.no_grad()
def assign(parameters: Collection[Tensor], theta: Tensor) -> None:
    for tensor, piece in zip(parameters, theta.split([p.numel() for p in parameters]), strict=True):
        tensor.copy_(piece.view_as(tensor))
