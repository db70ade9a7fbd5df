"""Activations and log-likelihoods on Triton tiles. Like torch's, they pass a NaN on."""

import math

import triton
import triton.language as tl

from bdlrun.core import kernel_layout as layout

# A kernel may read a global only if it is a constexpr.
_RELU = tl.constexpr(layout.RELU)
_TANH = tl.constexpr(layout.TANH)
_SIGMOID = tl.constexpr(layout.SIGMOID)
_SWISH = tl.constexpr(layout.SWISH)
_LEAKY_RELU = tl.constexpr(layout.LEAKY_RELU)
_ELU = tl.constexpr(layout.ELU)
_SOFTPLUS = tl.constexpr(layout.SOFTPLUS)
_CATEGORICAL = tl.constexpr(layout.CATEGORICAL)
_LEARNED_NOISE = tl.constexpr(layout.LEARNED_NOISE)
_LOG_ROOT_TWO_PI = tl.constexpr(layout.LOG_ROOT_TWO_PI)
_GELU_GAIN = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def _softplus(z: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(z))
    rounded = 1 + small
    # This is Kahan's log1p, since a predicted noise far below 1 needs its relative accuracy.
    log1p = tl.where(rounded == 1, small, tl.log(rounded) * small / (rounded - 1))
    return tl.where(z < 0, 0.0, z) + log1p


@triton.jit
def activate(z: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == _RELU:
        value = tl.where(z < 0, 0.0, z)
    elif activation == _TANH:
        value = 2 * tl.sigmoid(2 * z) - 1
    elif activation == _SIGMOID:
        value = tl.sigmoid(z)
    elif activation == _SWISH:
        value = z * tl.sigmoid(z)
    elif activation == _LEAKY_RELU:
        value = tl.where(z < 0, 0.01 * z, z)
    elif activation == _ELU:
        value = tl.where(z < 0, tl.exp(z) - 1, z)
    elif activation == _SOFTPLUS:
        value = _softplus(z)
    else:
        value = z * tl.sigmoid((z + 0.044715 * z * z * z) * _GELU_GAIN)
    return value


@triton.jit
def log_likelihood(outputs: tl.tensor, targets: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """The log-likelihood of each row. `outputs` is `[output tile, rows]`."""
    unit = tl.arange(0, shape.output_tile)[:, None]
    if shape.likelihood == _CATEGORICAL:
        logits = tl.where(unit < shape.outputs, outputs, float("-inf"))
        logits -= tl.max(logits, 0)[None, :]
        chosen = tl.sum(tl.where(unit == targets[None, :], logits, 0.0), 0)
        log_probs = chosen - tl.log(tl.sum(tl.exp(logits), 0))
    else:
        mean = tl.sum(tl.where(unit == 0, outputs, 0.0), 0)
        if shape.likelihood == _LEARNED_NOISE:
            std = _softplus(tl.sum(tl.where(unit == 1, outputs, 0.0), 0)) + shape.noise_std
        else:
            std = tl.zeros_like(mean) + shape.noise_std
        residual = (targets - mean) / std
        log_probs = -0.5 * residual * residual - tl.log(std) - _LOG_ROOT_TWO_PI
    return log_probs
