"""A user's own network, from their factory."""

import inspect
from typing import Any

import torch

from bdlrun.core import user_code
from bdlrun.core.network.adoption import as_shape_error
from bdlrun.errors import UsageError
from bdlrun.settings import CustomModelSettings


def custom(
    settings: CustomModelSettings,
    input_shape: Any,
    outputs: int,
    vocabulary_size: int | None,
) -> Any:
    """Call the factory with its options, and with whichever facts of the data it asks for."""
    if settings.factory is None:
        raise UsageError(
            "model=custom needs model.factory, the function that returns your nn.Module, "
            "as file.py:function or module.function."
        )
    module_name, name = user_code.split_function(settings.factory)
    facts = {"input_shape": input_shape, "outputs": outputs, "vocabulary_size": vocabulary_size}
    factory = user_code.function_in(user_code.load_module(module_name), name)
    if isinstance(factory, torch.nn.Module):
        return factory
    asked = {key: facts[key] for key in inspect.signature(factory).parameters if key in facts}
    with user_code.importing_beside(module_name), as_shape_error(f"Calling {settings.factory}"):
        return factory(**asked | settings.options)
