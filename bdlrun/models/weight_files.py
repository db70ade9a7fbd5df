"""Reading a saved `state_dict`, as trainers, wrappers and torchvision itself write it."""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from bdlrun.data.reading import decoding, expect

# A trainer's checkpoint keeps the `state_dict` under one of these keys.
_WRAPPING_KEYS = ("state_dict", "model_state_dict", "model")
# DenseNet's published files have `norm.1` for the layer that is named `norm1`.
_DOTTED_NAME = re.compile(r"(denselayer\d+\.[a-z]+)\.([12]\.)")


def read_weights(path: Path, module: nn.Module) -> dict[str, Tensor]:
    """The file's tensors, under the names that they have in `module`."""
    with decoding(path, "Save the model's state_dict() with torch.save or safetensors."):
        stored = _tensors_in(path)
        expect(isinstance(stored, dict), "it holds no state_dict")
        stored = next((stored[key] for key in _WRAPPING_KEYS if key in stored), stored)
        expect(isinstance(stored, dict), "it holds no state_dict")
        # Trainers and wrappers put their own names in front.
        first = next(iter(module.state_dict()))
        named = [key for key in stored if str(key).endswith(first)]
        prefix = min(named, key=len, default=first).removesuffix(first)
        state: Any = OrderedDict(
            (_DOTTED_NAME.sub(r"\1\2", str(key).removeprefix(prefix)), tensor)
            for key, tensor in stored.items()
            if str(key).startswith(prefix) and isinstance(tensor, Tensor)
        )
        are_finite = all(tensor.isfinite().all() for tensor in state.values())
        expect(are_finite, "some weights are not finite")
    # MNASNet's layers depend on the version of its file, which a plain dict does not keep.
    version = getattr(stored, "_metadata", {}).get(prefix.removesuffix("."))
    state._metadata = {"": version or {"version": module._version}}
    return state


def _tensors_in(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, "cpu", weights_only=True)
    except safetensors.SafetensorError as error:
        raise ValueError(error) from error
    except pickle.UnpicklingError as error:
        raise ValueError("it holds more than tensors, and loading that can run code") from error
