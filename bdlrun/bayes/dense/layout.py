"""Recognise a plain MLP, and describe it in values that a kernel can take."""

from typing import NamedTuple

import numpy as np
from torch import nn

from bdlrun.bayes.likelihoods import Categorical, Gaussian, Likelihood
from bdlrun.bayes.network import FlatNetwork

RELU, TANH, SIGMOID, SWISH, LEAKY_RELU, ELU, SOFTPLUS, GELU = range(8)
CATEGORICAL, FIXED_NOISE, LEARNED_NOISE = range(3)

_ACTIVATIONS = (
    (nn.ReLU(), RELU),
    (nn.Tanh(), TANH),
    (nn.Sigmoid(), SIGMOID),
    (nn.SiLU(), SWISH),
    (nn.LeakyReLU(), LEAKY_RELU),
    (nn.ELU(), ELU),
    (nn.Softplus(), SOFTPLUS),
    (nn.GELU(approximate="tanh"), GELU),
)


class Mlp(NamedTuple):
    """Layer `l` maps `widths[l]` values to `widths[l + 1]`.

    Its weights, a unit after another, and then its biases start at `theta[first_parameter[l]]`.
    Where all units are stacked in one array, its own start at `first_unit[l]`.
    """

    widths: np.ndarray
    first_parameter: np.ndarray
    first_unit: np.ndarray
    activation: int
    likelihood: int
    noise_std: float


def _is_like(module: nn.Module, model: nn.Module) -> bool:
    # The repr shows every option that changes the function.
    return type(module) is type(model) and repr(module) == repr(model)


def _activation_code(module: nn.Module) -> int | None:
    return next((code for model, code in _ACTIVATIONS if _is_like(module, model)), None)


def recognise(network: FlatNetwork, likelihood: Likelihood) -> Mlp | None:
    """Describe the network if it is linear layers with one known activation between them."""
    modules = [stage.module for stage in network.stages]
    if _is_like(modules[0], nn.Flatten()):
        modules = modules[1:]
    elif len(network.input_shape) != 1:
        return None
    linears = [m for m in modules[::2] if type(m) is nn.Linear and m.bias is not None]
    codes = {_activation_code(module) for module in modules[1::2]}
    if len(modules) != 2 * len(linears) - 1 or len(codes) > 1 or None in codes:
        return None
    if any(m._forward_hooks or m._forward_pre_hooks for m in network.module.modules()):
        return None
    widths = np.array([linears[0].in_features] + [linear.out_features for linear in linears])
    sizes = (widths[:-1] + 1) * widths[1:]
    if sizes.sum() != network.size:
        return None
    if isinstance(likelihood, Categorical):
        kind, noise_std = CATEGORICAL, 1.0
    elif isinstance(likelihood, Gaussian):
        kind = LEARNED_NOISE if likelihood.noise_std is None else FIXED_NOISE
        noise_std = float(likelihood.noise_std or 1.0)
    return Mlp(
        widths=widths,
        first_parameter=np.r_[0, sizes.cumsum()],
        first_unit=np.r_[0, widths[1:].cumsum()],
        activation=next(iter(codes), None) or RELU,
        likelihood=kind,
        noise_std=noise_std,
    )
