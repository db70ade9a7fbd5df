"""Keeping each pass through a module independent of other passes, threads and gradient modes."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from bdlrun.core.devices import exact_arithmetic

# Torch computes with other weights by swapping them into the module, so two threads must not be in
# one module at once. The lock serves the whole process, because forward-mode differentiation and
# the switches of torch's libraries do too. Each operation still uses all of torch's own threads.
ONE_PASS_AT_A_TIME = threading.RLock()

_LAYERS_WITH_A_FAST_PATH = (
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.TransformerEncoder,
)


@contextmanager
def exclusive_arithmetic() -> Iterator[None]:
    """Enters `exact_arithmetic` in one thread at a time, since its switches are the process's."""
    with ONE_PASS_AT_A_TIME, exact_arithmetic():
        yield


@contextmanager
def restoring_attributes(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Undoes what a pass assigns to the attributes and buffers of these layers.

    A pruned layer keeps its masked weight, for example. If that came from a pass under `vmap`, or
    has a graph, then the module can no longer be copied or pickled.
    """
    tables = [table for layer in layers for table in (vars(layer), layer._buffers)]
    contents = [table.copy() for table in tables]
    try:
        yield
    finally:
        for table, content in zip(tables, contents, strict=True):
            table.update(content)
            if len(table) > len(content):
                for name in table.keys() - content.keys():
                    del table[name]


@contextmanager
def isolated(has_attention: bool) -> Iterator[None]:
    """Keeps other threads, and attention's fast path, out of a pass."""
    attention = PlainAttention() if has_attention else nullcontext()
    with ONE_PASS_AT_A_TIME, attention, warnings.catch_warnings():
        # vmap then loops over that one operation, which is still no slower than looping over all.
        warnings.filterwarnings("ignore", "There is a performance drop because")
        yield


class PlainAttention(TorchFunctionMode):
    """Within this context, attention layers compute what they do in training.

    Where no gradient is wanted, torch gives them a fast path that is another function: it puts
    zeros at padded positions, for one. Torch avoids that path under any function mode. Unlike
    the switch in `torch.backends.mha`, a mode affects only the thread that enters it.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An encoder asks this before it looks for a mode, and vmap cannot answer it.
        if func is torch._nested_tensor_from_mask_left_aligned:
            return False
        return func(*args, **(kwargs or {}))


def attention_layers(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, _LAYERS_WITH_A_FAST_PATH)]


def keep_attention_plain(module: nn.Module) -> None:
    """Makes `PlainAttention` part of a module that its user will call directly."""
    for layer in attention_layers(module):
        layer.forward = partial(_with_plain_attention, layer.forward)


def _with_plain_attention(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with PlainAttention():
        return forward(*arguments, **keywords)
