"""The `model` config group."""

from dataclasses import dataclass, field
from typing import Any

from bdlrun import checks
from bdlrun.errors import UsageError

ACTIVATIONS = ("relu", "tanh", "sigmoid", "swish", "leaky_relu", "elu", "softplus", "gelu")
_PADDINGS = ("auto", "right", "left", "fixed_right", "fixed_left", "given")


@dataclass(kw_only=True)
class ModelSettings:
    """An architecture that has no options."""

    kind: str


@dataclass(kw_only=True)
class MlpSettings(ModelSettings):
    """A multilayer perceptron."""

    kind: str = "mlp"
    # The widths of the hidden layers. With none, the model is linear. `auto` is two layers of 32,
    # unless held-out rows prefer a smaller network.
    hidden: Any = field(default_factory=lambda: [50])
    activation: str = "relu"

    def __post_init__(self) -> None:
        widths_fit = self.hidden == "auto" or (
            isinstance(self.hidden, list | tuple)
            and all(type(width) is int and width > 0 for width in self.hidden)
        )
        checks.require(widths_fit, "model.hidden", self.hidden, "a list of widths above 0, or auto")
        checks.one_of("model.activation", self.activation, ACTIVATIONS)


@dataclass(kw_only=True)
class GivenModelSettings(ModelSettings):
    """A network that comes with weights of its own."""

    # `fresh` initialises what is inferred anew, and `weights` starts from the given values.
    # `auto` starts from them if they have been trained.
    start: str = "auto"
    # The parameters that are inferred: `all` that require a gradient, `last_layer`, or a list of
    # parameters' names, which may also hold `last_layer`.
    infer: Any = "all"
    # Positions of the input columns that are never standardised. `auto` is those that the module
    # uses as indices, compares, or rescales itself.
    unscaled_columns: Any = "auto"

    def __post_init__(self) -> None:
        checks.one_of("model.start", self.start, ("auto", "fresh", "weights"))
        if self.infer not in ("all", "last_layer"):
            patterns = self.infer if isinstance(self.infer, list | tuple) else [self.infer]
            are_names = bool(patterns) and all(isinstance(name, str | int) for name in patterns)
            expected = "all, last_layer or a list of names such as [fc,layer4.*]"
            checks.require(are_names, "model.infer", self.infer, expected)
            self.infer = [str(name) for name in patterns]
        if (columns := self.unscaled_columns) != "auto":
            columns = list(columns) if isinstance(columns, list | tuple) else [columns]
            are_positions = all(type(column) is int and column >= 0 for column in columns)
            expected = "auto, or a list of positions from 0 such as [0,3]"
            checks.require(are_positions, "model.unscaled_columns", self.unscaled_columns, expected)
            self.unscaled_columns = sorted(set(columns))


@dataclass(kw_only=True)
class CustomModelSettings(GivenModelSettings):
    """The user's own module, from a factory or from Python."""

    kind: str = "custom"
    # `package.module.function` or `file.py:function`. None for a module given in Python.
    factory: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class TorchvisionSettings(GivenModelSettings):
    """A classification network of torchvision."""

    kind: str = "torchvision"
    name: str = "resnet18"
    # The name of torchvision's weights, such as DEFAULT; a .safetensors or .pt file; or None.
    weights: str | None = None
    # The side of the pictures that the network sees. None is what its weights expect.
    size: int | None = None

    def __post_init__(self) -> None:
        checks.at_least("model.size", self.size, 16)
        if self.start == "auto" and not self.weights and self.infer != "all":
            raise UsageError(
                "model.infer leaves some layers as they are, and without model.weights they are "
                "random. Add model.weights=DEFAULT, or model.start=fresh for random features."
            )
        if self.start == "auto":
            self.start = "weights" if self.weights else "fresh"
        super().__post_init__()


@dataclass(kw_only=True)
class TransformersSettings(GivenModelSettings):
    """A Hugging Face model for sequence classification."""

    kind: str = "transformers"
    # A name on the Hugging Face Hub, or a folder.
    name: str | None = None
    infer: Any = "last_layer"
    # Texts are cut after so many tokens. None is the model's limit, and 512 at most.
    max_length: int | None = None
    # The last layer. `auto` keeps a trained one whose labels match the classes. `new` replaces it,
    # `given` keeps it as it is, and a list gives its output for each class, in their sorted order.
    head: Any = "auto"
    # How each batch is padded. `auto` finds a side on which padding changes no output, and else
    # pads every text to `max_length`. `given` leaves the rows as they come, and checks nothing.
    padding: str = "auto"

    def __post_init__(self) -> None:
        checks.given("model.name", self.name, "the name or the folder of a Hugging Face model")
        checks.at_least("model.max_length", self.max_length, 4)
        checks.one_of("model.padding", self.padding, _PADDINGS)
        if self.head not in ("auto", "new", "given"):
            order = list(self.head) if isinstance(self.head, list | tuple) else []
            is_order = all(type(output) is int for output in order)
            is_order = is_order and bool(order) and sorted(order) == list(range(len(order)))
            expected = "auto, new, given, or a list that has each output once, such as [1,0]"
            checks.require(is_order, "model.head", self.head, expected)
            self.head = order
        if self.start == "auto":
            self.start = "weights"
        super().__post_init__()
