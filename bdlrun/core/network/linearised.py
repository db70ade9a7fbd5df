"""The network linearised in its parameters: f(x, centre) + J(x) (theta - centre)."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import jvp
from torch.nn.attention import SDPBackend, sdpa_kernel

from bdlrun.core.network.named_inputs import require_grad


def first_order(function: Callable[[Tensor], Tensor], centre: Tensor, theta: Tensor) -> Tensor:
    """Expands the function around `centre` and evaluates it at `theta`, in forward mode."""
    with plain_kernels(), warnings.catch_warnings():
        # Torch's forward mode loads its rules by TorchScript.
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        value, change = jvp(function, (centre,), (theta - centre,))[:2]
    return value + change


def by_two_backward_passes(
    module: nn.Module, parameters: Iterable[Tensor], offsets: Tensor, rows: Any
) -> Tensor:
    """Does the same around the module's own `parameters`, for modules that forward mode refuses.

    J'u is linear in u, so the gradient of v'J'u in u is Jv, for each v among the `offsets`.
    """
    keeps_graph = torch.is_grad_enabled() and require_grad(rows)
    with torch.enable_grad(), plain_kernels():
        outputs = module(rows)
        u = torch.zeros_like(outputs, requires_grad=True)
        gradients = slopes((u * outputs).sum(), parameters, keeps_graph=True)
        pulled_back = torch.cat([gradient.flatten() for gradient in gradients])
        changes = [
            torch.autograd.grad(pulled_back @ v, u, retain_graph=True, create_graph=keeps_graph)[0]
            for v in offsets
        ]
    return (outputs if keeps_graph else outputs.detach()) + torch.stack(changes)


def slopes(value: Tensor, parameters: Iterable[Tensor], keeps_graph: bool = False) -> list[Tensor]:
    """Gives the value's gradient in each parameter, as a dense tensor even where it is zero."""
    gradients = torch.autograd.grad(
        value, [*parameters], retain_graph=True, create_graph=keeps_graph, materialize_grads=True
    )
    return [gradient.to_dense() for gradient in gradients]


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Turns off the fused recurrent and attention kernels, which have no forward derivative."""
    libraries: Any = torch.backends.mkldnn, torch.backends.cudnn
    were_enabled = [library.enabled for library in libraries]
    try:
        for library in libraries:
            library.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for library, was_enabled in zip(libraries, were_enabled, strict=True):
            library.enabled = was_enabled
