"""The `model` config group."""

from dataclasses import dataclass, field
from typing import Any

from bdlrun.settings import checks

ACTIVATIONS = ("relu", "tanh", "sigmoid", "swish", "leaky_relu", "elu", "softplus", "gelu")


@dataclass(kw_only=True)
class ModelSettings:
    """An architecture that has no options."""

    kind: str


@dataclass(kw_only=True)
class MlpSettings(ModelSettings):
    kind: str = "mlp"
    hidden: list[int] = field(default_factory=lambda: [50])
    activation: str = "relu"

    def __post_init__(self) -> None:
        widths_fit = all(isinstance(width, int) and width > 0 for width in self.hidden)
        checks.require(widths_fit, "model.hidden", self.hidden, "a list of widths above 0")
        checks.one_of("model.activation", self.activation, ACTIVATIONS)


@dataclass(kw_only=True)
class CustomModelSettings(ModelSettings):
    kind: str = "custom"
    # `package.module.function` or `file.py:function`. None for a module given in Python.
    factory: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
