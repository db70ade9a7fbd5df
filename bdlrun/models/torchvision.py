"""Torchvision's classification networks, with their weights and the preprocessing those expect."""

import difflib
import math
import os
import re
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bdlrun import checks
from bdlrun.core.wording import listed
from bdlrun.data.reading import existing_file
from bdlrun.errors import UsageError
from bdlrun.models.weight_files import read_weights
from bdlrun.preprocessing.framing import Framing
from bdlrun.settings import TorchvisionSettings

# These models' published weights expect a further rescaling, which only loading by name turns on.
_RESCALING_MODELS = ("googlenet", "inception_v3")

# Classifiers on middle layers, which serve training alone. A file may have them in any shape.
_AUXILIARIES = ("aux1", "aux2", "AuxLogits")
# The name of a vision transformer's position embeddings.
_POSITIONS = "encoder.pos_embedding"


@dataclass(frozen=True)
class Preprocessing:
    """A hook that frames and normalises grey or colour pictures, whose pixels lie from 0 to 1."""

    framing: Framing
    mean: list[float]
    std: list[float]

    def __call__(self, _: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        from torchvision.transforms import InterpolationMode, functional

        images = arguments[0].expand(-1, 3, -1, -1)
        size, resize, interpolation = self.framing
        if images.shape[2:] != (size, size):
            images = functional.resize(images, [resize], InterpolationMode(interpolation))
            images = functional.center_crop(images, [size])
        # These are filled in on the device, since a CUDA graph cannot copy from the host.
        mean, std = (
            torch.stack([images.new_full((1, 1), value) for value in by_channel])
            for by_channel in (self.mean, self.std)
        )
        return (images - mean) / std


def preprocessing_of(settings: TorchvisionSettings) -> Preprocessing:
    """Weights from a file are taken to expect what the architecture's default weights do."""
    steps = (_named_weights(settings) or _catalogue(settings.name).DEFAULT).transforms()
    size = settings.size or steps.crop_size[0]
    resize = round(size * steps.resize_size[0] / steps.crop_size[0])
    framing = Framing(size, resize, steps.interpolation.value)
    return Preprocessing(framing, steps.mean, steps.std)


def torchvision_model(
    settings: TorchvisionSettings, input_shape: tuple[int, ...], outputs: int
) -> nn.Module:
    """Builds the network. If its last layer had to be made anew, `fresh_layer` names that layer."""
    from torchvision.models import get_model

    if len(input_shape) != 3 or input_shape[0] not in (1, 3):
        raise UsageError(
            f"model=torchvision takes grey or colour images, not rows of shape "
            f"{list(input_shape)}. Use dataset=images, or another model."
        )
    named, options = _named_weights(settings), {}
    if named:
        _fetch(named)
    elif settings.name in _RESCALING_MODELS:
        options = {"transform_input": bool(settings.weights), "init_weights": False}
    module = get_model(settings.name, weights=named, **options)
    head = [name for name, layer in module.named_modules() if hasattr(layer, "weight")][-1]
    if settings.weights and not named:
        _load_file(module, head, existing_file(settings.weights), settings)
    if len(module.get_submodule(head).weight) != outputs:
        _resize(module, head, outputs)
        module.fresh_layer = head
    preprocessing = preprocessing_of(settings)
    if hasattr(module, "patch_size"):
        _resize_positions(module, preprocessing.framing.size)
    module.register_forward_pre_hook(preprocessing)
    return module


def is_file(weights: str | None) -> bool:
    return weights is not None and bool(Path(weights).suffix) and "_Weights." not in weights


def _catalogue(name: str) -> Any:
    from torchvision import models

    if name not in (known := models.list_models(models)):
        close = difflib.get_close_matches(name, known, n=5, cutoff=0)
        raise UsageError(
            f"model.name={name} is not one of torchvision's classification networks. The nearest "
            f"names are {listed(close)}."
        )
    return models.get_model_weights(name)


def _named_weights(settings: TorchvisionSettings) -> Any:
    """Torchvision's entry for `model.weights`, or None if that is a file or null."""
    known = _catalogue(settings.name).__members__
    if settings.weights is None or is_file(settings.weights):
        return None
    if (name := settings.weights.rpartition("_Weights.")[2].upper()) not in known:
        raise UsageError(
            f"model.weights={settings.weights} is not among the weights of {settings.name}. Give "
            f"one of {listed(known)}, a .safetensors or .pt file, or null."
        )
    return known[name]


def _fetch(weights: Any) -> None:
    path = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    try:
        if not path.exists() and os.environ.get("BDLRUN_OFFLINE", "0") not in ("", "0"):
            raise OSError("BDLRUN_OFFLINE forbids it")
        weights.get_state_dict(check_hash=True)
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"The weights {weights} could not be downloaded ({error}). Get {weights.url} and save "
            f"it as {path}, or give a file as model.weights."
        ) from error


def _load_file(module: Any, head: str, path: Path, settings: TorchvisionSettings) -> None:
    state = read_weights(path, module)
    if f"{head}.weight" in state:
        _resize(module, head, len(state[f"{head}.weight"]))
    else:
        state |= module.get_submodule(head).state_dict(prefix=f"{head}.")
        module.fresh_layer = head
    _drop_unfit_auxiliaries(module, state)
    if hasattr(module, "patch_size") and _POSITIONS in state:
        size = module.patch_size * math.isqrt(state[_POSITIONS].shape[1])
        if settings.size is None and size != preprocessing_of(settings).framing.size:
            raise UsageError(f"{path} is for pictures of side {size}. Set model.size={size}.")
        _resize_positions(module, size)
    try:
        missing, left_over = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        missing, left_over = re.findall(r"size mismatch for (\S+):", str(error)), []
        if not missing:
            raise
    if unfit := [*missing, *left_over]:
        raise UsageError(
            f"{path} does not hold the weights of torchvision's {settings.name}. Missing, left "
            f"over or of another shape are {listed(unfit)}. Set model.name to their architecture."
        )


def _drop_unfit_auxiliaries(module: Any, state: dict[str, Tensor]) -> None:
    for name in _AUXILIARIES:
        if (layer := getattr(module, name, None)) is None:
            continue
        keys = [key for key in state if key.startswith(f"{name}.")]
        shapes = [tensor.shape for tensor in layer.parameters()]
        given = [state.get(key) for key, _ in layer.named_parameters(name)]
        if [getattr(tensor, "shape", None) for tensor in given] != shapes:
            setattr(module, name, None)
            for key in keys:
                del state[key]


def _resize_positions(module: Any, size: int) -> None:
    """Interpolates a vision transformer's embedding of each patch to pictures of this size."""
    from torchvision.models.vision_transformer import interpolate_embeddings

    patch = module.patch_size
    checks.require(size % patch == 0, "model.size", size, f"a multiple of the patches' {patch}")
    old = OrderedDict({_POSITIONS: module.encoder.pos_embedding.detach()})
    positions = interpolate_embeddings(size, patch, old)[_POSITIONS]
    module.encoder.pos_embedding = nn.Parameter(positions)
    module.image_size, module.seq_length = size, positions.shape[1]


def _resize(module: nn.Module, head: str, outputs: int) -> None:
    """Replaces the last layer by a new one with this many outputs."""
    old: Any = module.get_submodule(head)
    is_linear = isinstance(old, nn.Linear)
    width = old.weight.shape[1]
    module.set_submodule(
        head, nn.Linear(width, outputs) if is_linear else nn.Conv2d(width, outputs, 1)
    )
