"""The log-likelihood of a tile of rows.

Each function handles one target. `outputs` is `[outputs, rows]` and starts at that target's first
output. Its further outputs follow at steps of `mlp.targets`.
"""

import numpy as np

from bdlrun.backends.kernels.simd.functions import exp, log, log1p, sigmoid, softplus
from bdlrun.backends.kernels.simd.jit import inline
from bdlrun.backends.kernels.simd.lanes import Lanes, load, repeat, store, where
from bdlrun.core.kernel_layout import (
    BERNOULLI,
    CATEGORICAL,
    FIXED_NOISE,
    LOG_ROOT_TWO_PI,
    POISSON,
    SHARED_NOISE,
    Mlp,
)


@inline
def noise_std(mlp: Mlp, outputs: np.ndarray, row: int) -> Lanes:
    if mlp.likelihood == FIXED_NOISE:
        return repeat(mlp.noise_std)
    if mlp.likelihood == SHARED_NOISE:
        return exp(load(outputs[mlp.targets], row)) + mlp.noise_std
    return softplus(load(outputs[mlp.targets], row)) + mlp.noise_std


@inline
def noise_slope(mlp: Mlp, output: Lanes) -> Lanes:
    """The derivative of an inferred deviation in its output."""
    return exp(output) if mlp.likelihood == SHARED_NOISE else sigmoid(output)


@inline
def categorical(
    mlp: Mlp, logits: np.ndarray, row: int, targets: Lanes, room: np.ndarray, column: int
) -> tuple[Lanes, Lanes]:
    """The log-likelihood, and the sum of the softmax's terms, which it leaves in `room`."""
    top, target_logit = load(logits[0], row), repeat(0)
    for k in range(0, mlp.widths[-1], mlp.targets):
        logit = load(logits[k], row)
        top = where(logit > top, logit, top)
        target_logit = where(targets * mlp.targets == k, logit, target_logit)
    mass = repeat(0)
    for k in range(0, mlp.widths[-1], mlp.targets):
        term = exp(load(logits[k], row) - top)
        store(room[k], column, term)
        mass += term
    return target_logit - top - log(mass), mass


@inline
def bernoulli(logit: Lanes, targets: Lanes) -> Lanes:
    return 0 - softplus(where(targets > 0.5, 0 - logit, logit))


@inline
def poisson(log_rate: Lanes, counts: Lanes) -> Lanes:
    """The factorial comes from Stirling's series, shifted by 4 where the count is small."""
    is_small = counts < 4
    top = where(is_small, counts + 5, counts + 1)
    skipped = where(is_small, (counts + 1) * (counts + 2) * (counts + 3) * (counts + 4), 1)
    series = (1 / 12 - (1 / 360 - 1 / (1260 * top * top)) / (top * top)) / top
    log_top = log(top)
    # Terms of similar size are subtracted first, since each of them may be large.
    large = counts * (log_rate - log_top) + (top - exp(log_rate))
    return large - (top - 0.5 - counts) * log_top - LOG_ROOT_TWO_PI - series + log(skipped)


@inline
def log_density_of_noise(mlp: Mlp, residual: Lanes, std: Lanes) -> Lanes:
    """The residual is in units of the deviation."""
    if mlp.df:
        spread = log1p(residual * residual * (1 / (mlp.df - 2)))
        return mlp.log_constant - log(std) - (mlp.df + 1) / 2 * spread
    return -0.5 * residual * residual - log(std) - LOG_ROOT_TWO_PI


@inline
def log_likelihood(
    mlp: Mlp, outputs: np.ndarray, room: np.ndarray, row: int, targets: Lanes
) -> Lanes:
    """The log-likelihood of a tile's rows. `room` takes a value of each class."""
    if mlp.likelihood == CATEGORICAL:
        return categorical(mlp, outputs, row, targets, room, 0)[0]
    first = load(outputs[0], row)
    if mlp.likelihood == BERNOULLI:
        return bernoulli(first, targets)
    if mlp.likelihood == POISSON:
        return poisson(first, targets)
    std = noise_std(mlp, outputs, row)
    return log_density_of_noise(mlp, (targets - first) / std, std)
