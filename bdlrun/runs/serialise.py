"""Saving a nested state without pickle, which could run code when it is loaded.

The tensors go into a safetensors file. The structure around them goes into its header, as JSON.
"""

import json
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from bdlrun.core.large_arrays import OnDisk
from bdlrun.errors import UsageError
from bdlrun.runs.files import damaged

# In the JSON, an entry with this key stands for the tensor of that name.
_TENSOR = "__tensor__"
# An entry with this key stands for a large array that stays in a file of its own.
_FILE = "__file__"
# The header holds the JSON under this key.
_STRUCTURE = "structure"


def to_bytes(state: Any) -> bytes:
    tensors: dict[str, Tensor] = {}
    storages: set[int] = set()

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            tensor = value.detach().cpu().contiguous()
            storage = tensor.untyped_storage().data_ptr()
            # Safetensors refuses tensors that share their memory.
            tensors[path] = tensor.clone() if storage in storages else tensor
            storages.add(storage)
            return {_TENSOR: path}
        if isinstance(value, OnDisk):
            value.sync()
            return {_FILE: value.path.name, "shape": value.shape, "exists": value.path.exists()}
        if is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in fields(value)}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: encode(item, f"{path}/{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [encode(item, f"{path}/{i}") for i, item in enumerate(value)]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise UsageError(
            f"The state's entry {path} is a {type(value).__name__}, which cannot be saved. A state "
            "may hold tensors, numbers, text, lists, dataclasses and dicts with text keys."
        )

    structure = json.dumps(encode(state, ""))
    return safetensors.torch.save(tensors, metadata={_STRUCTURE: structure})


def from_bytes(content: bytes, folder: Path = Path()) -> Any:
    """Returns dicts, lists, CPU tensors, and the arrays that were kept in files of `folder`."""
    tensors = safetensors.torch.load(content)
    header_length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + header_length])

    def decode(entry: dict[str, Any]) -> Any:
        if _FILE in entry:
            array = OnDisk(folder / Path(entry[_FILE]).name, tuple(entry["shape"]), "float32")
            is_whole = array.path.exists() and array.path.stat().st_size == array.nbytes
            if entry["exists"] and not is_whole:
                raise damaged(array.path, "it is missing or cut short")
            return array
        # The clone is in torch's own aligned memory. Some kernels round differently off alignment.
        return tensors[entry[_TENSOR]].clone() if _TENSOR in entry else entry

    return json.loads(header["__metadata__"][_STRUCTURE], object_hook=decode)


def shaped_like(template: Any, saved: Any, device: torch.device) -> Any:
    """Returns saved values in the classes that a fresh state has, with tensors on `device`."""
    if isinstance(saved, Tensor):
        if isinstance(template, OnDisk):  # The run that saved it had room for it in memory.
            return saved
        if isinstance(template, Tensor):
            return saved.to(template.device, template.dtype)
        lacks_float64 = device.type == "mps" and saved.dtype == torch.float64
        return saved.to(device, torch.float32 if lacks_float64 else saved.dtype)
    if isinstance(saved, dict):
        if is_dataclass(template) and not isinstance(template, type):
            values = {
                name: shaped_like(getattr(template, name), item, device)
                for name, item in saved.items()
            }
            return replace(template, **values)
        known = template if isinstance(template, dict) else {}
        return {key: shaped_like(known.get(key), item, device) for key, item in saved.items()}
    if isinstance(saved, list):
        is_alike = isinstance(template, list | tuple) and len(template) == len(saved)
        templates = template if is_alike else [None] * len(saved)
        items = [shaped_like(*pair, device) for pair in zip(templates, saved, strict=True)]
        if hasattr(template, "_make"):  # It is a named tuple.
            return template._make(items)
        return tuple(items) if isinstance(template, tuple) else items
    return saved
