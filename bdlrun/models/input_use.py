"""What a module does with its inputs before they reach a weight that is inferred.

A column that the module rounds, or rescales by itself, must not be standardised first. To find
such columns, one forward pass is watched. Each tensor that is made from the rows alone gets a twin
under autograd, whose gradient shows which of the inputs it holds.
"""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bdlrun.core.network.weights import inferred

# These sets hold the names of torch's functions, without the underscores at their ends.
_ROUNDING = {"round", "floor", "ceil", "trunc", "fix", "frac", "sign", "sgn", "heaviside"}
_REMAINDERS = {"remainder", "fmod", "mod", "floor_divide", "floordiv"}
_TO_PYTHON = {"item", "tolist", "numpy", "array", "int", "float", "bool", "index"}
_LOGARITHMS = {"log", "log2", "log10", "log1p", "logit"}
_ARITHMETIC = {
    *(side + name for side in ("", "r", "i") for name in ("add", "sub", "mul", "div", "truediv")),
    *("subtract", "multiply", "divide", "true_divide"),
    *("clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum"),
}
_JOINING = {"cat", "concat", "concatenate", "stack", "hstack", "column_stack", "where", "setitem"}
_BLIND_TO_SCALE = {"isnan", "isinf", "isfinite"}


@dataclass(frozen=True)
class InputUse:
    """Both masks have the shape of a row."""

    # The inputs that are cast to whole numbers, rounded or compared.
    discrete: np.ndarray
    # The inputs that are shifted or scaled by the module's own constants, or go into a logarithm.
    rescaled: np.ndarray
    # Whether any input goes through a layer of fixed weights or statistics.
    has_fixed_layer: bool


def input_use(module: nn.Module, rows: Tensor) -> InputUse:
    """Watches the module on these rows, which are real numbers as the user gave them."""
    rows = rows.clone()
    watcher = _Watcher(module, rows)
    # A failure is explained by the checks of the module, and what came before it still counts.
    with suppress(Exception), torch.no_grad(), watcher:
        module(rows)
    return InputUse(
        discrete=watcher.inputs_behind(watcher.discrete),
        rescaled=watcher.inputs_behind(watcher.rescaled),
        has_fixed_layer=watcher.has_fixed_layer,
    )


class _Watcher(TorchFunctionMode):
    def __init__(self, module: nn.Module, rows: Tensor) -> None:
        self._source = rows.clone().requires_grad_()
        self._twins = {rows: self._source.clone()}
        # The inferred weights, and every tensor that has passed them or a fixed layer.
        self._inner: set[Tensor] = set(inferred(module).values())
        self.discrete: list[Tensor] = []
        self.rescaled: list[Tensor] = []
        self.has_fixed_layer = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, operands = func(*args, **kwargs), _tensors_in((args, kwargs))
        twins = [self._twins[operand] for operand in operands if operand in self._twins]
        name = getattr(func, "__name__", "").strip("_")
        is_fixed_layer = twins and self._record(name, tree_leaves((args, kwargs)), result, twins)
        if twins and _is_copy(result, twins[0]):  # even if detached, or cast like a weight
            self._twins[result] = twins[0]
        elif is_fixed_layer or any(operand in self._inner for operand in operands):
            self.has_fixed_layer |= bool(is_fixed_layer)
            for tensor in _tensors_in(result):
                self._twins.pop(tensor, None)
                self._inner.add(tensor)
        elif twins:
            self._follow(func, args, kwargs, result)
        return result

    def _record(self, name: str, arguments: list[Any], result: Any, twins: list[Tensor]) -> bool:
        """Notes a call that makes the twins discrete or rescales them.

        Returns whether the call is a fixed layer instead.
        """
        constants = [argument for argument in arguments if self._is_telling_constant(argument)]
        if name in _BLIND_TO_SCALE or name.endswith("_like") or name.startswith("new_"):
            return False
        if isinstance(result, Tensor):
            is_whole = not (result.is_floating_point() or result.is_complex())
            has_rounding_mode = any(
                isinstance(argument, str) and argument in ("floor", "trunc")
                for argument in arguments
            )
            is_discrete = is_whole or has_rounding_mode or name in _ROUNDING | _REMAINDERS
        else:
            is_discrete = name in _TO_PYTHON
        if is_discrete:
            self.discrete += twins
        elif name in _LOGARITHMS or (name in _ARITHMETIC and constants):
            self.rescaled += twins
        elif name not in _JOINING:
            return bool(_tensors_in(constants))
        return False

    def _is_telling_constant(self, value: Any) -> bool:
        """Whether this is a constant other than 0 and 1, which masks and fresh statistics hold."""
        if isinstance(value, Tensor):
            is_fixed = value not in self._twins and value not in self._inner
            values = value.to_dense().abs() if is_fixed and value.is_floating_point() else None
            return values is not None and bool(((values != 0) & (values != 1)).any())
        return isinstance(value, int | float | np.number) and abs(value) not in (0, 1)

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Repeats the call on the twins, which gives its results their twins."""

        def twin_of(tensor: Tensor) -> Tensor:
            return self._twins[tensor] if tensor in self._twins else tensor.detach().clone()

        twin_args, twin_kwargs = tree_map_only(Tensor, twin_of, (args, kwargs))
        # Autograd does not take every function, and the user has had this one's warnings.
        with suppress(Exception), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            twin_result = func(*twin_args, **twin_kwargs)
            # The first argument may have been written to.
            made = _tensors_in((result, args[:1])), _tensors_in((twin_result, twin_args[:1]))
            self._twins |= {
                real: twin for real, twin in zip(*made, strict=True) if twin.requires_grad
            }

    def inputs_behind(self, twins: list[Tensor]) -> np.ndarray:
        """A mask of the inputs that any of these twins depends on."""
        found, generator = torch.zeros_like(self._source).bool(), torch.Generator().manual_seed(0)
        for twin in set(twins):
            with suppress(RuntimeError):  # such as after a change in place
                total = (twin.real * torch.rand(twin.shape, generator=generator)).sum()
                found |= torch.autograd.grad(total, self._source, retain_graph=True)[0] != 0
        return found.any(0).numpy()


def _tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _is_copy(result: Any, twin: Tensor) -> bool:
    is_real = isinstance(result, Tensor) and result.is_floating_point()
    return is_real and result.shape == twin.shape and torch.equal(result.to(twin.dtype), twin)
