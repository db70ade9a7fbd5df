"""The module's own forward and backward pass, and the one check of faster routes against them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bdlrun.core.network.weights import assign
from bdlrun.core.user_code import blamed_on
from bdlrun.core.wording import first_line

# From theta to some values and a gradient, each with a first dimension of members.
Computation = Callable[[Tensor], tuple[Tensor, Tensor]]

# A route's values may differ from the module's by this fraction of their norm.
_VALUE_TOLERANCE = 1e-4
# The same for a tensor's gradient. It allows for a unit that rounding puts across a kink.
_GRADIENT_TOLERANCE = 1e-2
# A tensor whose gradient is tiny may also differ by this fraction of the whole gradient's norm.
_FRACTION_OF_WHOLE_GRADIENT = 1e-3
# An ill-conditioned network may be off by this many times its answer to a change at rounding level.
_TIMES_THE_ROUNDING = 10


def own_pass(module: nn.Module, parameters: Iterable[Tensor], theta: Tensor, rows: Any) -> Tensor:
    """Puts each member's values into the module's own parameters, and calls the module.

    The result is `[members, rows, outputs]`, and is differentiable in theta.
    """
    tensors = list(parameters)
    return torch.stack([_OwnPass.apply(member, rows, module, tensors) for member in theta])


class _OwnPass(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, theta: Tensor, rows: Any, module: nn.Module, parameters: list[Tensor]
    ) -> Tensor:
        context.save_for_backward(theta)
        context.rows, context.module, context.parameters = rows, module, parameters
        assign(parameters, theta)
        return module(rows).clone()

    @staticmethod
    def backward(context: Any, errors: Tensor) -> tuple[Tensor, None, None, None]:
        (theta,) = context.saved_tensors
        assign(context.parameters, theta)  # another member may have been there since
        with torch.enable_grad():
            # Given the errors as `grad_outputs`, torch would spend a second importing SymPy.
            total = (context.module(context.rows) * errors).sum()
        with blamed_on("The model's backward pass"):
            pieces = torch.autograd.grad(total, context.parameters, materialize_grads=True)
        return torch.cat([piece.to_dense().flatten() for piece in pieces]), None, None, None


def with_gradient(function: Callable[[Tensor], Tensor]) -> Computation:
    """Adds the gradient of an uneven sum of the values, in which no two errors cancel."""

    @torch.enable_grad()
    def compute(theta: Tensor) -> tuple[Tensor, Tensor]:
        theta = theta.detach().requires_grad_()
        values = function(theta)
        weights = torch.arange(values[0].numel(), device=theta.device).cos().view_as(values[0])
        return values.detach(), torch.autograd.grad((values * weights).sum(), theta)[0]

    return compute


def difference(
    route: Computation, truth: Computation, theta: Tensor, sizes: Sequence[int], rounding: float
) -> str | None:
    """Says how the route departs from the truth, if it does. `sizes` are those of the tensors."""
    values, gradient = truth(theta)

    def errors_of(other_values: Tensor, other_gradient: Tensor) -> Tensor:
        return _norms_by_tensor(other_values - values, other_gradient - gradient, sizes)

    try:
        route_values, route_gradient = route(theta)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a user's code, vmap and compilers share no class of errors
        return f"it raised {type(error).__name__}: {first_line(error)}"
    if route_values.shape != values.shape:
        return "its outputs have another shape than the module's own"

    norms = _norms_by_tensor(values, gradient, sizes)
    errors = errors_of(route_values, route_gradient)
    allowed = _GRADIENT_TOLERANCE * norms + _FRACTION_OF_WHOLE_GRADIENT * _norms(gradient)[:, None]
    allowed[:, 0] = _VALUE_TOLERANCE * (norms[:, 0] + 0.1)
    # Where the module itself overflows, there is nothing to agree with.
    is_finite = (_norms(values) + _norms(gradient)).isfinite()
    if not (errors <= allowed)[is_finite].all():
        signs = torch.arange(theta.shape[1], device=theta.device).cos().sign()
        allowed += _TIMES_THE_ROUNDING * errors_of(*truth(theta * (1 + rounding * signs)))
    agrees = (errors <= allowed)[is_finite]
    if agrees.all():
        return None
    return f"its {'gradients' if agrees[:, 0].all() else 'outputs'} differ from the module's own"


def _norms(values: Tensor) -> Tensor:
    return values.cpu().double().reshape(len(values), -1).norm(dim=1)


def _norms_by_tensor(values: Tensor, gradient: Tensor, sizes: Sequence[int]) -> Tensor:
    """Gives, for each member, the norm of the values and then that of each tensor's gradient."""
    return torch.stack([_norms(part) for part in (values, *gradient.split(list(sizes), 1))], 1)
