"""Recognising a plain MLP, and describing it as a kernel needs it."""

import math
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bdlrun.core import kernel_layout as layout
from bdlrun.core.kernel_layout import Mlp
from bdlrun.core.network.adoption import is_altered
from bdlrun.core.network.flat import FlatNetwork
from bdlrun.core.network.shared_noise import SharedNoise
from bdlrun.likelihoods import Likelihood

# A note calls the route this when it says why the route was not taken.
KERNEL = "The compiled kernel"
# For each activation that the kernels have: its layer, and the same as a function.
ACTIVATIONS: dict[int, tuple[nn.Module, Any]] = {
    layout.RELU: (nn.ReLU(), functional.relu),
    layout.TANH: (nn.Tanh(), functional.tanh),
    layout.SIGMOID: (nn.Sigmoid(), functional.sigmoid),
    layout.SWISH: (nn.SiLU(), functional.silu),
    layout.LEAKY_RELU: (nn.LeakyReLU(), functional.leaky_relu),
    layout.ELU: (nn.ELU(), functional.elu),
    layout.SOFTPLUS: (nn.Softplus(), functional.softplus),
    layout.GELU: (nn.GELU(approximate="tanh"), partial(functional.gelu, approximate="tanh")),
}


def _is_like(module: nn.Module, known: nn.Module) -> bool:
    # The repr shows every option that changes the function.
    return type(module) is type(known) and repr(module) == repr(known)


def _activation_code(module: nn.Module) -> int | None:
    codes = (code for code, (known, _) in ACTIVATIONS.items() if _is_like(module, known))
    return next(codes, None)


def recognise(network: FlatNetwork, likelihood: Likelihood) -> Mlp | None:
    """Describes the network if it is linear layers with one known activation between them."""
    mlp = _mlp_of_layers(network, likelihood)
    if mlp and network.agrees(KERNEL, lambda theta: _as_described(mlp, theta, network.example)):
        return mlp
    return None


def _as_described(mlp: Mlp, theta: Tensor, rows: Tensor) -> Tensor:
    """The outputs that the description stands for, to be compared with the module's own."""
    values = rows.flatten(1)
    for layer, (inputs, units) in enumerate(pairwise(mlp.widths.tolist())):
        parameters = theta[:, mlp.first_parameter[layer] : mlp.first_parameter[layer + 1]]
        weights, biases = parameters[:, :-units].view(-1, units, inputs), parameters[:, -units:]
        values = ACTIVATIONS[mlp.activation][1](values) if layer else values
        values = values @ weights.mT + biases[:, None]
    if mlp.shared_noises:
        noises = theta[:, None, -mlp.targets :].expand_as(values)
        return torch.cat([values, noises], -1)
    return values


def _mlp_of_layers(network: FlatNetwork, likelihood: Likelihood) -> Mlp | None:
    """Describes the network's stages, if they are an MLP."""
    shape = network.input_shape
    stages = [stage for stage in network.stages if not isinstance(stage.module, SharedNoise)]
    modules = [stage.module for stage in stages]
    slots = [name for stage in stages for name in stage.slots]
    # These do nothing in eval mode, which the check against the module confirms.
    idle = (nn.Dropout, nn.Identity)
    modules = [module for module in modules if type(module) not in idle] or modules
    if _is_like(modules[0], nn.Flatten()):
        modules = modules[1:]
    elif len(shape) != 1:
        return None
    linears = [
        module for module in modules[::2] if type(module) is nn.Linear and module.bias is not None
    ]
    codes = {_activation_code(module) for module in modules[1::2]}
    if len(modules) != 2 * len(linears) - 1 or len(codes) > 1 or None in codes:
        return None
    if slots != ["weight", "bias"] * len(linears):  # some are frozen, or were reparametrised
        return None
    # The widths come from the tensors, since torch itself never reads `out_features`.
    widths = np.array([math.prod(shape)] + [len(linear.weight) for linear in linears])
    sizes = (widths[:-1] + 1) * widths[1:]
    if sizes.tolist() != [linear.weight.numel() + linear.bias.numel() for linear in linears]:
        return None
    return mlp_of(widths, next(iter(codes), None), network, likelihood)


def mlp_of(
    widths: np.ndarray, activation: int | None, network: FlatNetwork, likelihood: Likelihood
) -> Mlp | None:
    """Describes the linear layers in which a network ends, unless the kernels cannot take it."""
    if any(map(is_altered, network.whole.module.modules())):
        network.declined[KERNEL] = "a layer has hooks or a patched method"
        return None
    if network.held.count:
        network.declined[KERNEL] = "some weights are held fixed"
        return None
    if (form := likelihood.kernel_form) is None or form.name not in layout.LIKELIHOODS:
        network.declined[KERNEL] = "it does not compute this likelihood"
        return None
    return Mlp(
        widths=widths,
        first_parameter=np.r_[0, ((widths[:-1] + 1) * widths[1:]).cumsum()],
        first_unit=np.r_[0, widths[1:].cumsum()],
        activation=activation or layout.RELU,
        likelihood=layout.LIKELIHOODS[form.name],
        noise_std=float(form.value),
        df=float(form.df),
        log_constant=layout.student_t_constant(form.df) if form.df else -layout.LOG_ROOT_TWO_PI,
        targets=form.targets,
        components=form.components,
        confines=form.confines,
        has_fact=form.has_fact,
    )
