"""The log-likelihood of a tile of rows, and its derivative.

Each function handles one target. `outputs` is `[outputs, rows]` and starts at that target's first
output. Its further outputs follow at steps of `mlp.targets`.
"""

import numpy as np

from bdlrun.backends.kernels.simd.functions import exp, log, log1p, sigmoid, softplus
from bdlrun.backends.kernels.simd.jit import inline, kernel
from bdlrun.backends.kernels.simd.lanes import (
    Lanes,
    Mask,
    first_lanes,
    load,
    repeat,
    store,
    total,
    where,
)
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
def _categorical(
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
def _bernoulli(logit: Lanes, targets: Lanes) -> Lanes:
    return 0 - softplus(where(targets > 0.5, 0 - logit, logit))


@inline
def _poisson(log_rate: Lanes, counts: Lanes) -> Lanes:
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
def _log_density_of_noise(mlp: Mlp, residual: Lanes, std: Lanes) -> Lanes:
    """The residual is in units of the deviation."""
    if mlp.df:
        spread = log1p(residual * residual * (1 / (mlp.df - 2)))
        return mlp.log_constant - log(std) - (mlp.df + 1) / 2 * spread
    return -0.5 * residual * residual - log(std) - LOG_ROOT_TWO_PI


@inline
def _store_derivative_of_noise(
    mlp: Mlp, outputs: np.ndarray, row: int, residual: Lanes, std: Lanes, present: Mask
) -> None:
    weighted = residual
    if mlp.df:
        weighted = (mlp.df + 1) * residual / (mlp.df - 2 + residual * residual)
    store(outputs[0], row, where(present, weighted / std, 0))
    if mlp.likelihood != FIXED_NOISE:
        by_std = (weighted * residual - 1) / std
        slope = noise_slope(mlp, load(outputs[mlp.targets], row))
        store(outputs[mlp.targets], row, where(present, by_std * slope, 0))


@inline
def log_likelihood(
    mlp: Mlp, outputs: np.ndarray, room: np.ndarray, row: int, targets: Lanes
) -> Lanes:
    """The log-likelihood of a tile's rows. `room` takes a value of each class."""
    if mlp.likelihood == CATEGORICAL:
        return _categorical(mlp, outputs, row, targets, room, 0)[0]
    first = load(outputs[0], row)
    if mlp.likelihood == BERNOULLI:
        return _bernoulli(first, targets)
    if mlp.likelihood == POISSON:
        return _poisson(first, targets)
    std = noise_std(mlp, outputs, row)
    return _log_density_of_noise(mlp, (targets - first) / std, std)


@inline
def replace_by_derivative(
    mlp: Mlp, outputs: np.ndarray, row: int, targets: Lanes, present: Mask
) -> Lanes:
    """Returns the log-likelihood, and overwrites the outputs with its derivative.

    The derivative is 0 in rows that are not `present`.
    """
    if mlp.likelihood == CATEGORICAL:
        log_probs, mass = _categorical(mlp, outputs, row, targets, outputs, row)
        normaliser = 1 / mass
        for k in range(0, mlp.widths[-1], mlp.targets):
            probability = load(outputs[k], row) * normaliser
            is_target = where(targets * mlp.targets == k, 1, 0)
            store(outputs[k], row, where(present, is_target - probability, 0))
        return log_probs
    first = load(outputs[0], row)
    if mlp.likelihood == BERNOULLI:
        store(outputs[0], row, where(present, targets - sigmoid(first), 0))
        return _bernoulli(first, targets)
    if mlp.likelihood == POISSON:
        store(outputs[0], row, where(present, targets - exp(first), 0))
        return _poisson(first, targets)
    std = noise_std(mlp, outputs, row)
    residual = (targets - first) / std
    _store_derivative_of_noise(mlp, outputs, row, residual, std, present)
    return _log_density_of_noise(mlp, residual, std)


@kernel
def replace_given_known_noise(
    mlp: Mlp, outputs: np.ndarray, columns: np.ndarray, row: int, rows: int
) -> float:
    """Overwrites a tile's outputs with their derivatives, and returns its weighted log-likelihood.

    `columns` holds the targets, their known deviations and the rows' weights.
    """
    present, known_std = first_lanes(rows - row), load(columns[1], row)
    further_std = noise_std(mlp, outputs, row)
    std = exp(0.5 * log(further_std * further_std + known_std * known_std))
    residual = (load(columns[0], row) - load(outputs[0], row)) / std
    _store_derivative_of_noise(mlp, outputs, row, residual, std, present)
    if mlp.likelihood != FIXED_NOISE:
        store(outputs[1], row, where(present, load(outputs[1], row) * further_std / std, 0))
    weighted = load(columns[2], row) * _log_density_of_noise(mlp, residual, std)
    return total(where(present, weighted, 0))
