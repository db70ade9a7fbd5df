"""The derivatives of each likelihood in the network's outputs, for a chunk of rows.

Each kernel overwrites one target's `outputs` with their derivatives, and returns the weighted sum
of the rows' log-likelihoods. `columns` starts at that target's column, and ends with the rows'
weights. With `mlp.has_fact`, the second column holds each row's known noise or the offset of its
log-rate. What a kernel leaves in the padding beyond `rows` has no meaning.
"""

import math

import numpy as np

from bdlrun.backends.kernels.cpu import likelihoods
from bdlrun.backends.kernels.simd.functions import exp, log, sigmoid
from bdlrun.backends.kernels.simd.jit import inline, kernel
from bdlrun.backends.kernels.simd.lanes import LANES, Lanes, first_lanes, load, store, total, where
from bdlrun.core.kernel_layout import COUNTS_LOG_STD_LIMIT, FIXED_NOISE, Mlp

# From this argument on, the digamma function's asymptotic series is exact to 1e-10.
_START_OF_SERIES = 10


@inline
def weighted_total(log_probs: Lanes, columns: np.ndarray, row: int, rows: int) -> float:
    return total(where(first_lanes(rows - row), load(columns[-1], row) * log_probs, 0))


@kernel
def of_categorical(mlp: Mlp, outputs: np.ndarray, columns: np.ndarray, rows: int) -> float:
    summed = 0.0
    for row in range(0, rows, LANES):
        labels = load(columns[0], row)
        log_probs, mass = likelihoods.categorical(mlp, outputs, row, labels, outputs, row)
        normaliser = 1 / mass
        for k in range(0, mlp.widths[-1], mlp.targets):
            is_label = where(labels * mlp.targets == k, 1, 0)
            store(outputs[k], row, is_label - load(outputs[k], row) * normaliser)
        summed += weighted_total(log_probs, columns, row, rows)
    return summed


@kernel
def of_bernoulli(outputs: np.ndarray, columns: np.ndarray, rows: int) -> float:
    summed = 0.0
    for row in range(0, rows, LANES):
        logit, labels = load(outputs[0], row), load(columns[0], row)
        store(outputs[0], row, labels - sigmoid(logit))
        summed += weighted_total(likelihoods.bernoulli(logit, labels), columns, row, rows)
    return summed


@kernel
def of_poisson(mlp: Mlp, outputs: np.ndarray, columns: np.ndarray, rows: int) -> float:
    """An exposure enters as an offset of the log-rate."""
    summed = 0.0
    for row in range(0, rows, LANES):
        log_rate, counts = load(outputs[0], row), load(columns[0], row)
        if mlp.has_fact:
            log_rate += load(columns[1], row)
        store(outputs[0], row, counts - exp(log_rate))
        summed += weighted_total(likelihoods.poisson(log_rate, counts), columns, row, rows)
    return summed


@kernel
def of_noise(mlp: Mlp, outputs: np.ndarray, columns: np.ndarray, rows: int) -> float:
    """The noise is Gaussian or Student's t. A row's known noise adds to its variance."""
    summed = 0.0
    for row in range(0, rows, LANES):
        std = further_std = likelihoods.noise_std(mlp, outputs, row)
        if mlp.has_fact:
            known_std = load(columns[1], row)
            std = exp(0.5 * log(further_std * further_std + known_std * known_std))
        weighted = residual = (load(columns[0], row) - load(outputs[0], row)) / std
        if mlp.df:
            weighted = (mlp.df + 1) * residual / (mlp.df - 2 + residual * residual)
        store(outputs[0], row, weighted / std)
        if mlp.likelihood != FIXED_NOISE:
            raw = outputs[mlp.targets]
            by_raw = (weighted * residual - 1) / std * likelihoods.noise_slope(mlp, load(raw, row))
            store(raw, row, by_raw * further_std / std if mlp.has_fact else by_raw)
        log_probs = likelihoods.log_density_of_noise(mlp, residual, std)
        summed += weighted_total(log_probs, columns, row, rows)
    return summed


@inline
def _digamma(x: float) -> float:
    """The recurrence raises x to where the asymptotic series holds."""
    skipped = 0.0
    while x < _START_OF_SERIES:
        skipped += 1 / x
        x += 1
    q = 1 / (x * x)
    return math.log(x) - 0.5 / x - q * (1 / 12 - q * (1 / 120 - q / 252)) - skipped


@kernel
def of_negative_binomial(mlp: Mlp, outputs: np.ndarray, columns: np.ndarray, rows: int) -> float:
    """An exposure enters as an offset of the log-rate.

    With little noise, the result is a small difference of large terms. So it is taken in float64,
    one row at a time.
    """
    log_rates, log_stds, limit = outputs[0], outputs[mlp.targets], COUNTS_LOG_STD_LIMIT
    log_std = np.float64(log_stds[0])
    is_free = abs(log_std) <= limit
    log_shape = -2 * (log_std if is_free else limit * np.sign(log_std))
    shape = math.exp(log_shape)
    log_gamma, digamma, summed = math.lgamma(shape), _digamma(shape), 0.0
    for row in range(rows):
        count, offset = np.float64(columns[0, row]), columns[1, row] if mlp.has_fact else 0.0
        log_odds = np.float64(log_rates[row]) + offset - log_shape
        odds = math.exp(log_odds)
        softplus = math.log1p(odds)
        log_choices = math.lgamma(count + shape) - log_gamma - math.lgamma(count + 1)
        summed += columns[-1, row] * (log_choices + count * log_odds - (count + shape) * softplus)
        by_log_rate = (count - shape * odds) / (1 + odds)
        by_log_shape = shape * (_digamma(count + shape) - digamma - softplus) - by_log_rate
        log_rates[row], log_stds[row] = by_log_rate, -2 * by_log_shape * is_free
    return summed
