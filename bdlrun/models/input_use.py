"""What a module does with its inputs before they reach a weight that is inferred.

One pass is watched. Each tensor that is made from the rows alone gets a twin under autograd, whose
gradient shows which of the inputs it holds.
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

# Torch's functions, by their names without underscores at the ends.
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

    # Cast to whole numbers, rounded or compared.
    discrete: np.ndarray
    # Shifted or scaled by constants of the module's own, or under a logarithm.
    rescaled: np.ndarray
    # Whether some go through a layer of fixed weights or statistics.
    has_fixed_layer: bool


def input_use(module: nn.Module, rows: Tensor) -> InputUse:
    """`rows` are real numbers, as the user gave them."""
    watcher = _Watcher(module, rows := rows.clone())
    # A failure is explained by the checks of the module, and what came before it still counts.
    with suppress(Exception), torch.no_grad(), watcher:
        module(rows)
    masks = (watcher.inputs_behind(twins) for twins in (watcher.discrete, watcher.rescaled))
    return InputUse(next(masks), next(masks), watcher.has_fixed_layer)


class _Watcher(TorchFunctionMode):
    def __init__(self, module: nn.Module, rows: Tensor) -> None:
        self._source = rows.clone().requires_grad_()
        self._twins = {rows: self._source.clone()}
        # Inferred weights, and all that has passed them or a fixed layer.
        self._inner: set[Tensor] = set(inferred(module).values())
        self.discrete, self.rescaled, self.has_fixed_layer = list[Tensor](), list[Tensor](), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, operands = func(*args, **kwargs), _tensors_in((args, kwargs))
        twins = [self._twins[each] for each in operands if each in self._twins]
        name = getattr(func, "__name__", "").strip("_")
        is_fixed_layer = twins and self._record(name, tree_leaves((args, kwargs)), result, twins)
        if twins and _is_copy(result, twins[0]):  # even if detached, or cast like a weight
            self._twins[result] = twins[0]
        elif is_fixed_layer or any(each in self._inner for each in operands):
            self.has_fixed_layer |= bool(is_fixed_layer)
            for each in _tensors_in(result):
                self._twins.pop(each, None)
                self._inner.add(each)
        elif twins:
            self._follow(func, args, kwargs, result)
        return result

    def _record(self, name: str, arguments: list[Any], result: Any, twins: list[Tensor]) -> bool:
        """Returns whether this is a fixed layer."""
        fixed = [each for each in arguments if self._is_telling_constant(each)]
        if name in _BLIND_TO_SCALE or name.endswith("_like") or name.startswith("new_"):
            return False
        if isinstance(result, Tensor):
            is_discrete = not (result.is_floating_point() or result.is_complex())
            is_discrete |= name in _ROUNDING | _REMAINDERS or bool(
                {"floor", "trunc"} & _words(arguments)
            )
        else:
            is_discrete = name in _TO_PYTHON
        if is_discrete:
            self.discrete += twins
        elif name in _LOGARITHMS or (name in _ARITHMETIC and fixed):
            self.rescaled += twins
        elif name not in _JOINING:
            return bool(_tensors_in(fixed))
        return False

    def _is_telling_constant(self, value: Any) -> bool:
        """Masks, and statistics that were never gathered, hold only zeros and ones."""
        if isinstance(value, Tensor):
            is_fixed = value not in self._twins and value not in self._inner
            values = value.to_dense().abs() if is_fixed and value.is_floating_point() else None
            return values is not None and bool(((values != 0) & (values != 1)).any())
        return isinstance(value, int | float | np.number) and abs(value) not in (0, 1)

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        def twin_of(tensor: Tensor) -> Tensor:
            return self._twins[tensor] if tensor in self._twins else tensor.detach().clone()

        own_args, own_kwargs = tree_map_only(Tensor, twin_of, (args, kwargs))
        # Autograd does not take every function, and the user has had this one's warnings.
        with suppress(Exception), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            own_result = func(*own_args, **own_kwargs)
            # The first argument may have been written to.
            made = _tensors_in((result, args[:1])), _tensors_in((own_result, own_args[:1]))
            self._twins |= {
                real: twin for real, twin in zip(*made, strict=True) if twin.requires_grad
            }

    def inputs_behind(self, twins: list[Tensor]) -> np.ndarray:
        found, generator = torch.zeros_like(self._source).bool(), torch.Generator().manual_seed(0)
        for twin in set(twins):
            with suppress(RuntimeError):  # such as after a change in place
                total = (twin.real * torch.rand(twin.shape, generator=generator)).sum()
                found |= torch.autograd.grad(total, self._source, retain_graph=True)[0] != 0
        return found.any(0).numpy()


def _tensors_in(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _words(arguments: list[Any]) -> set[str]:
    return {each for each in arguments if isinstance(each, str)}


def _is_copy(result: Any, twin: Tensor) -> bool:
    is_real = isinstance(result, Tensor) and result.is_floating_point()
    return is_real and result.shape == twin.shape and torch.equal(result.to(twin.dtype), twin)
