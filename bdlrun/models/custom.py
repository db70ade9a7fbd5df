"""A user's own network, and what it must satisfy to define a likelihood."""

import copy
import hashlib
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from bdlrun.errors import UsageError
from bdlrun.settings import CustomModelSettings
from bdlrun.support import user_code


def custom(
    settings: CustomModelSettings,
    input_shape: tuple[int, ...],
    outputs: int,
    vocabulary_size: int | None,
) -> nn.Module:
    """Call the factory with its options, and with whichever facts of the data it asks for."""
    if settings.factory is None:
        raise UsageError(
            "model=custom needs model.factory, the function that returns your nn.Module, "
            "as file.py:function or module.function."
        )
    module_name, name = user_code.split_function(settings.factory)
    facts = {"input_shape": input_shape, "outputs": outputs, "vocabulary_size": vocabulary_size}
    # Whatever the code draws at random, such as fixed features, must be the same in every run.
    torch.default_generator.manual_seed(0)
    factory = user_code.function_in(user_code.load_module(module_name), name)
    asked = {key: facts[key] for key in inspect.signature(factory).parameters if key in facts}
    with user_code.blamed_on(f"Calling {settings.factory}"):
        module = factory(**asked | settings.options)
    return adopted(module, input_shape, outputs, vocabulary_size)


def adopted(
    module: Any, input_shape: tuple[int, ...], outputs: int, vocabulary_size: int | None
) -> nn.Module:
    """A checked float32 copy on the CPU, in which frozen parameters are constants."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"The model must be an nn.Module, not a {type(module).__name__}.")
    module = copy.deepcopy(module).float().cpu().eval()
    for name, layer in module.named_modules():
        _refuse_unsuitable(name or "the model", layer)
    generator, shape = torch.Generator().manual_seed(0), (3, *input_shape)
    if vocabulary_size is None:
        rows = torch.randn(shape, generator=generator)
    else:
        rows = torch.randint(vocabulary_size, shape, generator=generator)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # lazy layers initialise in their first call
        _check_outputs(module, rows, outputs)
    for layer in module.modules():
        for name, tensor in list(layer.named_parameters(recurse=False)):
            if not tensor.requires_grad:
                delattr(layer, name)
                layer.register_buffer(name, tensor.detach())
    if next(module.parameters(), None) is None:
        raise UsageError(
            "The model has no parameter to infer. Let at least one require a gradient."
        )
    return module


def behaviour_digest(module: nn.Module, rows: np.ndarray) -> str:
    """For a module with no source file: its layers, and what it computes with fixed weights."""
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(tensor.shape, generator=generator) / tensor.numel() ** 0.25
        for name, tensor in module.named_parameters()
    }
    outputs = torch.func.functional_call(module, weights, (torch.from_numpy(rows),)).detach()
    # Rounded, so that the last bits of another machine seldom make it another model.
    return hashlib.sha256(repr(module).encode() + outputs.half().numpy().tobytes()).hexdigest()


def _refuse_unsuitable(name: str, layer: nn.Module) -> None:
    kind = type(layer).__name__
    if isinstance(layer, _BatchNorm) or getattr(layer, "track_running_stats", False):
        raise UsageError(
            f"The layer {name} ({kind}) makes a row's output depend on other rows, so the model "
            "has no likelihood. Use nn.GroupNorm, nn.LayerNorm or "
            "bdlrun.models.resnet.FilterResponseNorm instead."
        )
    rate = layer.p if isinstance(layer, _DropoutNd) else getattr(layer, "dropout", 0)
    if isinstance(rate, float | int) and rate > 0:
        raise UsageError(
            f"The layer {name} ({kind}) uses dropout, which makes the likelihood random. Set its "
            "rate to 0 or use nn.Identity, and regularise with a lower prior.variance instead."
        )


def _check_outputs(module: nn.Module, rows: Tensor, outputs: int) -> None:
    def forward(inputs: Tensor) -> Any:
        with user_code.blamed_on(f"Running the model on inputs of shape {list(inputs.shape)}"):
            return module(inputs)

    given = rows.clone()
    found = forward(given)
    if not isinstance(found, Tensor) or found.shape != (len(rows), outputs):
        shape = list(found.shape) if isinstance(found, Tensor) else f"a {type(found).__name__}"
        raise UsageError(
            f"For {len(rows)} rows the model must return shape {[len(rows), outputs]}, not "
            f"{shape}: a logit for each class, or a mean and a deviation, or only a mean if "
            "likelihood.noise_std is set."
        )
    if not torch.equal(given, rows):
        raise UsageError("The model changes its input in place. Work on a copy, as in x = x + 1.")
    alone = forward(rows[:1])
    if alone.shape != (1, outputs) or not torch.allclose(alone, found[:1], 1e-3, 1e-4, True):
        raise UsageError(
            "The model gives a row another output alone than in a batch. Remove what is random "
            "(functional dropout), what mixes rows (batch statistics, an RNN without "
            "batch_first=True), or a bare squeeze()."
        )
