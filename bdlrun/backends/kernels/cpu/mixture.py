"""The mixture's log-likelihood and its derivative. `likelihoods/mixture.py` has them in torch."""

import math

import numpy as np

from bdlrun.backends.kernels.cpu.derivatives import weighted_total
from bdlrun.backends.kernels.cpu.likelihoods import noise_slope, noise_std
from bdlrun.backends.kernels.simd.functions import exp, log
from bdlrun.backends.kernels.simd.jit import inline, kernel
from bdlrun.backends.kernels.simd.lanes import (
    LANES,
    Lanes,
    as_bits,
    first_lanes,
    load,
    repeat,
    store,
    where,
)
from bdlrun.core.kernel_layout import (
    FIXED_NOISE,
    LOG_ROOT_TWO_PI,
    MILLS_RATIO,
    NARROW_INTERVAL,
    Mlp,
)

_DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)
# Below any logarithm that counts, yet finite.
_VERY_LOW = -1e30


@inline
def _mills_ratio(x: Lanes) -> Lanes:
    """The normal tail beyond x >= 0, over the density at x."""
    t, ratio = 3 / (3 + x), repeat(0)
    for coefficient in MILLS_RATIO:
        ratio = (ratio + coefficient) * t
    return ratio


@inline
def _log_mean_density(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Gives it from a to b, and its slopes in the standard normal's mean and log-deviation."""
    t, half_width = (a + b) * 0.5, (b - a) * 0.5
    third = half_width * half_width * (1 / 3)
    narrow = third * (t * t - 1) * 0.5 - t * t * 0.5 - LOG_ROOT_TWO_PI
    narrow_by_mean, narrow_by_std = t - third * t, t * t - third * (2 * t * t - 1)
    size = where(t < 0, 0 - t, t)
    is_narrow = half_width * where(size < 1, 1, size) < NARROW_INTERVAL
    if as_bits(is_narrow) == as_bits(first_lanes(LANES)):
        return narrow, narrow_by_mean, narrow_by_std

    # The interval is mirrored to the right. If it then lies in the tail, the probability and the
    # densities are divided by exp(-near^2 / 2), so that none underflows.
    near, far = where(t < 0, 0 - b, a), where(t < 0, 0 - a, b)
    beyond = where(near > 0, near, 0)
    at_near = _DENSITY_AT_ZERO * exp(where(near > 0, 0, -0.5 * near * near))
    at_far = _DENSITY_AT_ZERO * exp(-0.5 * (far - beyond) * (far + beyond))
    near_tail = at_near * _mills_ratio(where(near > 0, near, 0 - near))
    mass = where(near > 0, near_tail, 1 - near_tail) - at_far * _mills_ratio(far)
    wide = log(mass / (b - a)) - 0.5 * beyond * beyond
    wide_by_mean = where(t < 0, at_far - at_near, at_near - at_far) / mass
    wide_by_std = (near * at_near - far * at_far) / mass + 1
    return (
        where(is_narrow, narrow, wide),
        where(is_narrow, narrow_by_mean, wide_by_mean),
        where(is_narrow, narrow_by_std, wide_by_std),
    )


@inline
def _log_sum_exp(values: np.ndarray, first: int, mlp: Mlp, row: int) -> Lanes:
    """Sums over the components, whose values stand from the output number `first` on."""
    top = repeat(_VERY_LOW)
    for k in range(first, first + mlp.components):
        value = load(values[k * mlp.targets], row)
        top = where(value > top, value, top)
    mass = repeat(0)
    for k in range(first, first + mlp.components):
        mass += exp(load(values[k * mlp.targets], row) - top)
    return top + log(mass)


@inline
def _log_normaliser(mlp: Mlp, outputs: np.ndarray, row: int) -> Lanes:
    """What turns the components' logits into the logarithms of their weights."""
    return _log_sum_exp(outputs, 2 * mlp.components, mlp, row) if mlp.components > 1 else repeat(0)


@inline
def _component(
    mlp: Mlp, outputs: np.ndarray, first_mean: Lanes, k: int, row: int
) -> tuple[Lanes, ...]:
    """Its mean before and after it is confined, its deviation likewise, and its logit."""
    count, components = mlp.targets, mlp.components
    free_std = noise_std(mlp, outputs[(components + k - 1) * count :], row)
    if components == 1:
        return first_mean, first_mean, free_std, free_std, repeat(0)
    lowest, highest, widest = mlp.confines
    floor = where(first_mean < lowest, first_mean, lowest)
    ceiling = where(first_mean > highest, first_mean, highest)
    free_mean = first_mean + load(outputs[k * count], row) if k else first_mean
    mean = where(free_mean < floor, floor, where(free_mean > ceiling, ceiling, free_mean))
    std = where(free_std > widest, widest, free_std)
    return free_mean, mean, free_std, std, load(outputs[(2 * components + k) * count], row)


@kernel
def write_log_likelihood(
    mlp: Mlp, outputs: np.ndarray, room: np.ndarray, columns: np.ndarray, row: int, out: np.ndarray
) -> None:
    """Scores a tile's rows, which have one target. `room` takes a value of each component."""
    lower, upper, offset = load(columns[0], row), load(columns[1], row), load(columns[2], row)
    for k in range(mlp.components):
        _, mean, _, std, logit = _component(mlp, outputs, load(outputs[0], row), k, row)
        log_density = _log_mean_density((lower - mean) / std, (upper - mean) / std)[0]
        store(room[k], 0, logit + log_density - log(std))
    summed = _log_sum_exp(room, 0, mlp, 0) if mlp.components > 1 else load(room[0], 0)
    store(out, 0, summed - _log_normaliser(mlp, outputs, row) + offset)


@inline
def _replace_in_tile(
    mlp: Mlp, outputs: np.ndarray, room: np.ndarray, columns: np.ndarray, row: int
) -> Lanes:
    count, components = mlp.targets, mlp.components
    lower, upper = load(columns[0], row), load(columns[count], row)
    first_mean = load(outputs[0], row)
    normaliser = _log_normaliser(mlp, outputs, row)
    for k in range(components):
        free_mean, mean, free_std, std, logit = _component(mlp, outputs, first_mean, k, row)
        log_density, by_mean, by_log_std = _log_mean_density(
            (lower - mean) / std, (upper - mean) / std
        )
        store(room[k * count], row, logit - normaliser + log_density - log(std))
        # A confined mean no longer follows its own output, but may still follow the first.
        follows_first = where(mean == first_mean, 1, where(mean == free_mean, 1, 0))
        store(room[(components + k) * count], row, follows_first * by_mean / std)
        store(outputs[k * count], row, where(mean == free_mean, by_mean / std, 0))
        if mlp.likelihood != FIXED_NOISE:
            raw = outputs[(components + k) * count]
            by_raw = (by_log_std - 1) / std * noise_slope(mlp, load(raw, row))
            store(raw, row, where(free_std > std, 0, by_raw))

    log_probs, by_first_mean = _log_sum_exp(room, 0, mlp, row), repeat(0)
    for k in range(components):
        # A component counts by its responsibility, which is its posterior weight in this row.
        responsibility = exp(load(room[k * count], row) - log_probs)
        by_first_mean += responsibility * load(room[(components + k) * count], row)
        by_offset = responsibility * load(outputs[k * count], row)
        store(outputs[k * count], row, by_offset)
        if mlp.likelihood != FIXED_NOISE:
            raw = outputs[(components + k) * count]
            store(raw, row, responsibility * load(raw, row))
        if components > 1:
            logits = outputs[(2 * components + k) * count]
            weight = exp(load(logits, row) - normaliser)
            store(logits, row, responsibility - weight)
    store(outputs[0], row, by_first_mean)
    return log_probs + load(columns[2 * count], row)


@kernel
def replace_by_derivative(
    mlp: Mlp, outputs: np.ndarray, room: np.ndarray, columns: np.ndarray, rows: int
) -> float:
    """Does what the kernels of `derivatives.py` do. `room` takes two values of each component."""
    summed = 0.0
    for row in range(0, rows, LANES):
        log_probs = _replace_in_tile(mlp, outputs, room, columns, row)
        summed += weighted_total(log_probs, columns, row, rows)
    return summed
