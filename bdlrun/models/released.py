"""What release 0.1.0 knew a user's network by. It misses many edits, so no new id has it."""

import hashlib

import torch
from torch import nn

from bdlrun.data import Dataset
from bdlrun.models.copying import copied
from bdlrun.models.weights import inferred
from bdlrun.settings import CustomModelSettings, ModelSettings
from bdlrun.support import user_code


def released_digest(settings: ModelSettings, module: nn.Module, dataset: Dataset) -> str | None:
    """None for a network that the release could not have been given in this way."""
    if not isinstance(settings, CustomModelSettings):
        return None
    if (settings.start, settings.infer) != ("fresh", "all"):
        return None
    if settings.factory:
        return factory_digest(settings.factory)
    generator, module = torch.Generator().manual_seed(0), copied(module)
    weights = {
        name: torch.randn(tensor.shape, generator=generator) / tensor.numel() ** 0.25
        for name, tensor in inferred(module).items()
    }
    rows = torch.from_numpy(dataset.network_inputs(dataset.train.inputs[:8]))
    try:
        outputs = torch.func.functional_call(module, weights, (rows,)).detach()
    except RuntimeError:
        return None
    return hashlib.sha256(repr(module).encode() + outputs.half().numpy().tobytes()).hexdigest()


def factory_digest(factory: str) -> str:
    return user_code.source_digest(user_code.split_function(factory)[0])
