"""A digest of all that a module's function can depend on: structure, code, attributes, constants.

It is taken from the objects in memory, so it does not matter which files they came from. The code
of libraries counts by its name, and the user's by its instructions and the values that they name.
Stored runs are found by this digest, so the way in which it is taken must not change.
"""

import dis
import hashlib
import inspect
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun.core.network.copying import cell_contents
from bdlrun.core.network.held_values import GRADIENT_MASKS
from bdlrun.core.network.weights import inferred
from bdlrun.core.user_code import is_users, users_file

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
# These attributes depend on where a class is written, and not on what it computes.
_IGNORED_IN_A_CLASS = {"__doc__", "__module__", "__firstlineno__", "_abc_impl"}


def definition_digest(module: nn.Module) -> str:
    """Digests a module. Its inferred weights count by their shapes alone."""
    return _Walk(module).digest(module).hex()


def object_digest(value: Any, is_copied: bool = False) -> str:
    """Digests a function or any other object.

    Copying or digesting an object leaves a cache in its class. That counts only for what bdlrun
    always copies first, since stored digests of those include it.
    """
    return _Walk(nn.Module(), () if is_copied else ("__slotnames__",)).digest(value).hex()


class _Walk:
    """Digests each object from the digests of its parts, and visits it only once."""

    def __init__(self, module: nn.Module, ignored: tuple[str, ...] = ()) -> None:
        self._ignored = {*_IGNORED_IN_A_CLASS, *ignored}
        self._inferred = {id(tensor): name for name, tensor in inferred(module).items()}
        self._layers = {type(layer) for layer in module.modules()}
        # The objects are kept, or a later one might take the address of an earlier.
        self._seen: dict[int, tuple[bytes, Any]] = {}

    def digest(self, value: Any) -> bytes:
        if type(value) in _PLAIN:
            return hashlib.sha256(repr(value).encode(errors="backslashreplace")).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = b"a cycle", value
            hasher = hashlib.sha256()
            for part in self._parts(value):
                hasher.update(part if isinstance(part, memoryview) else self.digest(part))
            self._seen[id(value)] = hasher.digest(), value
        return self._seen[id(value)][0]

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, Tensor):
            yield from (value.dtype, *value.shape, self._inferred.get(id(value)))
            if id(value) not in self._inferred:
                with suppress(RuntimeError):  # such as what a hook has collected under vmap
                    dense = value.detach().cpu().to_dense().contiguous().flatten()
                    yield dense.view(torch.uint8).numpy().data
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield from (value.dtype.str, *value.shape, memoryview(value.tobytes()))
        elif type(value) in (list, tuple):
            yield from (type(value).__name__, *value)
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.digest, value))
        elif isinstance(value, nn.Module):
            yield from self._layer(value)
        elif isinstance(value, type):
            yield from self._class(value)
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_names, value.co_varnames, value.co_consts)
        elif isinstance(value, property | staticmethod | classmethod):
            yield value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, ModuleType | logging.Logger):
            yield getattr(value, "__name__", None)
        else:
            yield from (type(value), inspect.getattr_static(value, "__wrapped__", None))
            yield value.code if isinstance(value, torch.jit.ScriptFunction) else None
            yield from _state(value)

    def _layer(self, layer: nn.Module) -> Iterator[Any]:
        yield type(layer)
        for name, value in sorted(vars(layer).items()):
            # Hooks are filed under running numbers, and each torch has other empty tables.
            if "_hooks" in name and isinstance(value, dict):
                value = list(value.values())
            is_empty = name.startswith("_") and isinstance(value, dict | list | set) and not value
            # The values that a mask holds are in the draws, and so a stored posterior needs none.
            if not is_empty and name != GRADIENT_MASKS:
                yield from (name, list(value.items()) if isinstance(value, dict) else value)

    def _class(self, kind: type) -> Iterator[Any]:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or "<notebook>"
        is_user_class = kind.__module__ not in sys.builtin_module_names and is_users(file)
        package = kind.__module__.partition(".")[0]
        yield kind.__name__ if is_user_class else f"{package}.{kind.__name__}"
        for name, value in sorted(vars(kind).items()):
            is_patch = isinstance(value, FunctionType) and is_users(value.__code__.co_filename)
            # What a layer's constructor did shows in its attributes.
            has_run = name == "__init__" and any(kind in cls.__mro__ for cls in self._layers)
            if (is_user_class or is_patch) and not has_run and name not in self._ignored:
                yield from (name, value)
        yield from kind.__bases__

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code = function.__code__
        yield from cell_contents(function.__closure__).values()  # a decorator may be a library's
        if not is_users(code.co_filename):
            yield function.__qualname__
            return
        yield from (code, function.__defaults__, function.__kwdefaults__, vars(function))
        steps = list(_instructions(code))
        values = [function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"]
        values += [sys.modules.get(s.argval) for s in steps if s.opname == "IMPORT_NAME"]
        # What these instructions could take from one of the user's Python modules counts too.
        names = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
        opened = set()
        for value in values:
            if users_file(value) and id(value) not in opened:
                opened.add(id(value))
                values += [vars(value)[name] for name in names if name in vars(value)]
        yield from values


def _state(value: Any) -> Iterator[Any]:
    """Yields what pickling would keep. An object that cannot be pickled yields nothing."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # each class refuses in its own way
        return
    for part in [reduced] if isinstance(reduced, str) else reduced[1:]:
        yield list(part) if isinstance(part, Iterator) else part


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
