"""A copy of a user's module that shares no weight with it, however it was patched."""

import copy
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap

Module = TypeVar("Module", bound=nn.Module)


def copied(module: Module, dtype: torch.dtype = torch.float32) -> Module:
    """Gives a copy on the CPU and in eval mode.

    `deepcopy` alone refuses computed tensors, such as pruned weights, and leaves a patch or a hook
    pointing at the original's layers. So the copies of both are made here, and put in its memo.
    """
    parts = {id(part) for part in (*module.modules(), *module.parameters(), *module.buffers())}
    lazy = (tensor for tensor in module.buffers() if isinstance(tensor, nn.UninitializedBuffer))
    memo: dict[int, Any] = {id(tensor): nn.UninitializedBuffer() for tensor in lazy}
    # These are functions that reach the module, each with a twin that is to reach the copy.
    twins: list[tuple[FunctionType, FunctionType]] = []

    def is_part(value: Any) -> bool:
        return id(value) in parts or id(getattr(value, "__self__", None)) in parts

    def prepare(value: Any) -> None:
        if id(value) in memo or id(value) in parts:
            return
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            new_dtype = dtype if value.is_floating_point() else value.dtype
            # A hook may have collected the tensor under vmap, which wraps it.
            memo[id(value)] = debug_unwrap(value).detach().to("cpu", new_dtype, copy=True)
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                prepare(item)
        elif isinstance(value, ModuleType):
            memo[id(value)] = value
        elif isinstance(value, partial):
            prepare(value.func)
        elif isinstance(value, FunctionType):
            held = [*cell_contents(value.__closure__).values(), *(value.__defaults__ or ())]
            named = [value.__globals__.get(name) for name in value.__code__.co_names]
            inner_functions = [item for item in held if isinstance(item, FunctionType)]
            if inner_functions or any(map(is_part, named + held)):
                cells = tuple(CellType() for _ in value.__closure__ or ())
                twin = FunctionType(value.__code__, dict(value.__globals__), closure=cells)
                memo[id(value)], twin.__kwdefaults__ = twin, value.__kwdefaults__
                twins.append((value, twin))
                prepare(inner_functions)

    def counterpart(value: Any) -> Any:
        return copy.deepcopy(value, memo) if is_part(value) or id(value) in memo else value

    for layer in module.modules():
        prepare(vars(layer))
    result = copy.deepcopy(module, memo)
    for function, twin in twins:
        for position, value in cell_contents(function.__closure__).items():
            (twin.__closure__ or ())[position].cell_contents = counterpart(value)
        twin.__defaults__ = tuple(map(counterpart, function.__defaults__ or ()))
        for name in twin.__globals__.keys() & twin.__code__.co_names:
            twin.__globals__[name] = counterpart(twin.__globals__[name])
    # The run chooses the device, and whether to compile, so the wrappers that would are disarmed.
    for layer in result.modules():
        if isinstance(layer, nn.DataParallel):
            layer.device_ids = []
        elif "_orig_mod" in layer._modules:
            vars(layer)["forward"] = layer._orig_mod
    return (result.double() if dtype == torch.float64 else result.float()).cpu().eval()


def cell_contents(cells: tuple[CellType, ...] | None) -> dict[int, Any]:
    """Gives what a closure holds, by position. A cell that is not yet assigned is left out."""
    contents = {}
    for position, cell in enumerate(cells or ()):
        with suppress(ValueError):
            contents[position] = cell.cell_contents
    return contents
