"""Torch, imported when it is first used.

A method's file also holds its settings, and a mistyped key should not wait seconds for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Tensor", "torch"]


class _Torch:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("torch"), name)


if TYPE_CHECKING:
    import torch
    from torch import Tensor
else:
    torch, Tensor = _Torch(), Any  # so `Tensor` serves in annotations only
