"""Building the network that a run's settings name. No model knows of priors or posteriors."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bdlrun import checks
from bdlrun.core import user_code
from bdlrun.core.network.adoption import as_shape_error, own_copy
from bdlrun.core.network.mlp import USUAL_HIDDEN, mlp
from bdlrun.core.network.named_inputs import Parts, described, shapes_of
from bdlrun.errors import UsageError
from bdlrun.models.cnn_lstm import cnn_lstm
from bdlrun.models.images import alexnet, cnn, lenet
from bdlrun.models.resnet import resnet20
from bdlrun.models.torchvision import torchvision_model
from bdlrun.models.transformers import transformers_model
from bdlrun.settings import (
    CustomModelSettings,
    MlpSettings,
    ModelSettings,
    TorchvisionSettings,
    TransformersSettings,
)

__all__ = ["MODEL_KINDS", "build_model"]

_IMAGE_MODELS: dict[str, Callable[[tuple[int, ...], int], nn.Sequential]] = {
    "cnn": cnn,
    "lenet": lenet,
    "alexnet": alexnet,
    "resnet20": resnet20,
}
MODEL_KINDS = ("mlp", *_IMAGE_MODELS, "cnn_lstm", "custom", "torchvision", "transformers")


def build_model(
    settings: ModelSettings,
    input_shape: tuple[int, ...],
    outputs: int,
    vocabulary_size: int | None = None,
    parts: Parts = (),
) -> nn.Module:
    """The network for rows of `input_shape`, which are token ids if there is a vocabulary."""
    kind = settings.kind
    checks.one_of("model", kind, MODEL_KINDS)
    # Stock layers draw their starting values from the global generator.
    with torch.random.fork_rng(devices=[]):
        # Whatever is drawn and then kept, such as fixed features, must be the same in every run.
        torch.default_generator.manual_seed(0)
        if isinstance(settings, CustomModelSettings):
            shape = shapes_of(parts) if parts else input_shape
            return own_copy(_from_factory(settings, shape, outputs, vocabulary_size))
        if isinstance(settings, TransformersSettings):
            return transformers_model(settings, outputs)
        if len(parts) > 1 or any(len(part.shape) > 1 for part in parts):
            raise UsageError(
                f"model={kind} does not take the inputs {described(parts)}. Use model=custom, or "
                "give each row one input of floats."
            )
        if isinstance(settings, TorchvisionSettings):
            return torchvision_model(settings, input_shape, outputs).eval()
        _check_fit(kind, input_shape, vocabulary_size)
        if vocabulary_size is not None:
            return cnn_lstm(input_shape[0], vocabulary_size, outputs)
        if kind in _IMAGE_MODELS:
            return _IMAGE_MODELS[kind](input_shape, outputs)
        options = settings if isinstance(settings, MlpSettings) else MlpSettings()
        hidden = USUAL_HIDDEN if options.hidden == "auto" else options.hidden
        return mlp(input_shape, hidden, options.activation, outputs)


def _from_factory(
    settings: CustomModelSettings, input_shape: Any, outputs: int, vocabulary_size: int | None
) -> Any:
    """Calls the user's factory with its options, and with the facts of the data that it takes."""
    if settings.factory is None:
        raise UsageError(
            "model=custom needs model.factory, the function that returns your nn.Module, "
            "as file.py:function or module.function."
        )
    factory = user_code.load_function(settings.factory)
    if isinstance(factory, nn.Module):
        return factory
    facts = {"input_shape": input_shape, "outputs": outputs, "vocabulary_size": vocabulary_size}
    arguments = {key: facts[key] for key in inspect.signature(factory).parameters if key in facts}
    module_name, _ = user_code.split_function(settings.factory)
    with user_code.importing_beside(module_name), as_shape_error(f"Calling {settings.factory}"):
        return factory(**arguments | settings.options)


def _check_fit(kind: str, input_shape: tuple[int, ...], vocabulary_size: int | None) -> None:
    fitting: tuple[str, ...]
    if vocabulary_size is not None:
        rows, fitting = "sequences of token ids", ("cnn_lstm",)
    elif len(input_shape) == 3:
        rows, fitting = "images", ("mlp", *_IMAGE_MODELS)
    else:
        rows, fitting = "vectors", ("mlp",)
    if kind not in fitting:
        remedy = " or ".join(f"model={name}" for name in fitting)
        raise UsageError(
            f"model={kind} does not fit this dataset, whose inputs are {rows} of shape "
            f"{list(input_shape)}. Use {remedy}."
        )
