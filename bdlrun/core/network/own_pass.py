"""The module's own forward and backward pass, and the one check of faster routes against them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bdlrun.core.network.weights import assign
from bdlrun.core.user_code import blamed_on
from bdlrun.core.wording import first_line

# From theta to some values and a gradient, each with a first dimension of members.
Computation = Callable[[Tensor], tuple[Tensor, Tensor]]

_VALUE_TOLERANCE = 1e-4
# Wide enough for a unit that rounding puts on the other side of a kink.
_GRADIENT_TOLERANCE, _SHARE_OF_WHOLE_GRADIENT = 1e-2, 1e-3
# An ill-conditioned network may be off by this many times its answer to a change at rounding level.
_TIMES_THE_ROUNDING = 10


class OwnPass(torch.autograd.Function):
    """One member's values are put into the module's own parameters, and the module is called."""

    @staticmethod
    def forward(
        context: Any, theta: Tensor, rows: Tensor, module: nn.Module, parameters: list[Tensor]
    ) -> Tensor:
        context.save_for_backward(theta, rows)
        context.module, context.parameters = module, parameters
        assign(parameters, theta)
        return module(rows).clone()

    @staticmethod
    def backward(context: Any, errors: Tensor) -> tuple[Tensor, None, None, None]:
        theta, rows = context.saved_tensors
        assign(context.parameters, theta)  # another member may have been there since
        with torch.enable_grad():
            # Given the errors as `grad_outputs`, torch would spend a second importing SymPy.
            total = (context.module(rows) * errors).sum()
        with blamed_on("The model's backward pass"):
            pieces = torch.autograd.grad(total, context.parameters, materialize_grads=True)
        return torch.cat([piece.to_dense().flatten() for piece in pieces]), None, None, None


def with_gradient(function: Callable[[Tensor], Tensor]) -> Computation:
    """The gradient is of an uneven sum, so that no two errors in the values cancel in it."""

    @torch.enable_grad()
    def compute(theta: Tensor) -> tuple[Tensor, Tensor]:
        values = function(theta := theta.detach().requires_grad_())
        weights = torch.arange(values[0].numel(), device=theta.device).cos().view_as(values[0])
        return values.detach(), torch.autograd.grad((values * weights).sum(), theta)[0]

    return compute


def difference(
    route: Computation, truth: Computation, theta: Tensor, sizes: Sequence[int], rounding: float
) -> str | None:
    """How the route departs from the truth, if it does. `sizes` are those of the tensors."""
    expected = truth(theta)
    try:
        found = route(theta)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a user's code, vmap and compilers share no class of errors
        return f"it raised {type(error).__name__}: {first_line(error)}"
    if found[0].shape != expected[0].shape:
        return "its outputs have another shape than the module's own"
    # Where the module itself overflows, there is nothing to agree with.
    sound = (_norms(expected[0]) + _norms(expected[1])).isfinite()
    sizes_found, errors = _sizes(expected, sizes), _errors(found, expected, sizes)
    allowed = (
        _GRADIENT_TOLERANCE * sizes_found + _SHARE_OF_WHOLE_GRADIENT * _norms(expected[1])[:, None]
    )
    allowed[:, 0] = _VALUE_TOLERANCE * (sizes_found[:, 0] + 0.1)
    if not (errors <= allowed)[sound].all():
        signs = torch.arange(theta.shape[1], device=theta.device).cos().sign()
        allowed += _TIMES_THE_ROUNDING * _errors(
            truth(theta * (1 + rounding * signs)), expected, sizes
        )
    agrees = (errors <= allowed)[sound]
    if agrees.all():
        return None
    return f"its {'gradients' if agrees[:, 0].all() else 'outputs'} differ from the module's own"


def _norms(values: Tensor) -> Tensor:
    return values.cpu().double().reshape(len(values), -1).norm(dim=1)


def _sizes(result: tuple[Tensor, Tensor], sizes: Sequence[int]) -> Tensor:
    """For each member, the norm of the values and then that of each tensor's gradient."""
    return torch.stack([_norms(part) for part in (result[0], *result[1].split(list(sizes), 1))], 1)


def _errors(
    found: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor], sizes: Sequence[int]
) -> Tensor:
    return _sizes((found[0] - expected[0], found[1] - expected[1]), sizes)
