"""The multilayer perceptron."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

from bdlrun import checks

# These are the widths of `hidden=auto`, unless held-out rows prefer others. With one hidden layer,
# the learned noise explains away what the mean should fit.
USUAL_HIDDEN = (32, 32)
ACTIVATION_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "swish": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "softplus": nn.Softplus,
    "gelu": partial(nn.GELU, approximate="tanh"),
}


def dense_stages(
    features: int, hidden: Sequence[int], activation: str, outputs: int
) -> OrderedDict[str, nn.Module]:
    """Gives the layers of a whole MLP, or of the head of a convolutional network."""
    stages: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    for number, width in enumerate(hidden, start=1):
        stages[f"hidden{number}"] = nn.Linear(features, width)
        stages[f"hidden{number}_{activation}"] = ACTIVATION_LAYERS[activation]()
        features = width
    stages["output"] = nn.Linear(features, outputs)
    return stages


def mlp(
    input_shape: tuple[int, ...], hidden: Sequence[int], activation: str, outputs: int
) -> nn.Sequential:
    checks.one_of("activation", activation, ACTIVATION_LAYERS)
    return nn.Sequential(dense_stages(math.prod(input_shape), hidden, activation, outputs))
