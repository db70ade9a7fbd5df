"""The network linearised in its parameters: f(x, centre) + J(x) (theta - centre)."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import jvp
from torch.nn.attention import SDPBackend, sdpa_kernel


def first_order(function: Callable[[Tensor], Tensor], centre: Tensor, theta: Tensor) -> Tensor:
    """The function's expansion around `centre`, at `theta`, by forward-mode differentiation."""
    with plain_kernels(), warnings.catch_warnings():
        # Torch's forward mode loads its rules by TorchScript.
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        value, change = jvp(function, (centre,), (theta - centre,))[:2]
    return value + change


def by_two_backward_passes(
    module: nn.Module, parameters: Sequence[Tensor], offsets: Tensor, rows: Tensor
) -> Tensor:
    """The same around the module's own `parameters`, for modules that forward mode refuses.

    J'u is linear in u, so the gradient of v'J'u in u is Jv.
    """
    with torch.enable_grad(), plain_kernels():
        outputs = module(rows)
        u = torch.zeros_like(outputs, requires_grad=True)
        pulled = torch.cat(
            [each.flatten() for each in slopes((u * outputs).sum(), parameters, True)]
        )
        changes = [
            torch.autograd.grad(pulled @ v, u, retain_graph=True, create_graph=rows.requires_grad)[
                0
            ]
            for v in offsets
        ]
    return outputs + torch.stack(changes)


def slopes(value: Tensor, parameters: Sequence[Tensor], keeps_graph: bool = False) -> list[Tensor]:
    found = torch.autograd.grad(
        value, parameters, retain_graph=True, create_graph=keeps_graph, materialize_grads=True
    )
    return [each.to_dense() for each in found]


@contextmanager
def plain_kernels() -> Iterator[None]:
    """The libraries' fused recurrent and attention kernels have no forward derivative."""
    libraries: Any = torch.backends.mkldnn, torch.backends.cudnn
    before = [library.enabled for library in libraries]
    try:
        for library in libraries:
            library.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for library, was in zip(libraries, before, strict=True):
            library.enabled = was
