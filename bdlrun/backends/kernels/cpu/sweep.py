"""Visiting the blocks of an MLP's nodes without running the whole network for each.

A block changes one unit. So its proposal costs a product with the block's own input columns,
and then the layers above are run only for the rows in which the unit's activation moved. Under
a wide prior most sigmoids are saturated, and most rows need nothing. Under a narrow one they
all move, and `curves.py` stands in for the layers above.

While its blocks are visited, a hidden unit is detached: its contribution is taken out of the next
layer's pre-activations, so that each proposal has only to add its own.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from bdlrun.backends.kernels.cpu import curves
from bdlrun.backends.kernels.cpu.activations import activate, responsive_range
from bdlrun.backends.kernels.cpu.forward import (
    Features,
    activate_tile,
    biases_of,
    linear_tile,
    load_feature,
    units_of,
    weights_of,
)
from bdlrun.backends.kernels.cpu.likelihoods import log_likelihood
from bdlrun.backends.kernels.simd.functions import clamp
from bdlrun.backends.kernels.simd.jit import inline, kernel
from bdlrun.backends.kernels.simd.lanes import (
    LANES,
    Lanes,
    as_bits,
    first_lanes,
    gather,
    load,
    repeat,
    store,
    total,
    where,
)
from bdlrun.core.kernel_layout import Mlp

# `_propose` works on four tiles at once.
ROWS_AT_ONCE = 4 * LANES
# The flags of this many rows fit in one integer.
_WORD = 64


class Cache(NamedTuple):
    """One chain's values on its batch. The last axis is the rows, padded to `ROWS_AT_ONCE`."""

    rows: int
    targets: np.ndarray
    row_weights: np.ndarray
    pre: np.ndarray  # every unit before its activation
    post: np.ndarray  # every unit after its activation
    log_probs: np.ndarray  # each row's weighted log-likelihood
    proposed_pre: np.ndarray  # the visited unit under a proposal
    moved: np.ndarray  # the rows in which that changes its activation
    proposed_log_probs: np.ndarray  # for those rows, in their order
    tile: np.ndarray  # [2, widest layer, LANES], before and after activation
    curves: np.ndarray  # [2, curves.NODES, rows]: values at the nodes, and coefficients


class Decisions(NamedTuple):
    """The Metropolis decisions on one chain's blocks. The kernel fills in the last three fields."""

    likelihood_scale: float
    keep_rejected: bool
    log_uniform: np.ndarray
    prior_log_ratio: np.ndarray
    log_ratio: np.ndarray
    accepted: np.ndarray
    left_in: np.ndarray  # one value: what rejected blocks add to the next ratio


@kernel
def decide(decisions: Decisions, block: int, likelihood_gain: float) -> bool:
    """Records the Metropolis decision, and returns whether the proposal stays in the cache."""
    prior_gain = decisions.prior_log_ratio[block]
    log_ratio = decisions.likelihood_scale * likelihood_gain + prior_gain + decisions.left_in[0]
    accepted = np.isfinite(log_ratio) and decisions.log_uniform[block] < log_ratio
    decisions.log_ratio[block], decisions.accepted[block] = log_ratio, accepted
    if decisions.keep_rejected:
        decisions.left_in[0] = 0.0 if accepted else log_ratio
    return accepted or decisions.keep_rejected


@kernel
def score_rows(mlp: Mlp, cache: Cache) -> None:
    """Fills in `log_probs` from the outputs in the cache."""
    outputs = units_of(mlp, cache.pre, len(mlp.widths) - 2)
    for row in range(0, cache.rows, LANES):
        log_probs = log_likelihood(mlp, outputs, row, load(cache.targets, row))
        store(cache.log_probs, row, load(cache.row_weights, row) * log_probs)


@inline
def _propose(
    inputs: Features,
    first: int,
    weight_steps: np.ndarray,
    bias_step: float,
    pre: np.ndarray,
    cache: Cache,
) -> None:
    """Fills in `proposed_pre`. Four tiles share the work of finding an input and its weight."""
    for row in range(0, cache.rows, ROWS_AT_ONCE):
        a = b = c = d = repeat(bias_step)
        for i in range(len(weight_steps)):
            step, feature = weight_steps[i], np.uint64(first + i)
            a += step * load_feature(inputs, feature, row)
            b += step * load_feature(inputs, feature, row + LANES)
            c += step * load_feature(inputs, feature, row + 2 * LANES)
            d += step * load_feature(inputs, feature, row + 3 * LANES)
        store(cache.proposed_pre, row, load(pre, row) + a)
        store(cache.proposed_pre, row + LANES, load(pre, row + LANES) + b)
        store(cache.proposed_pre, row + 2 * LANES, load(pre, row + 2 * LANES) + c)
        store(cache.proposed_pre, row + 3 * LANES, load(pre, row + 3 * LANES) + d)


@inline
def _find_moved(pre: np.ndarray, responsive: tuple[float, float], cache: Cache) -> int:
    """Fills in `moved`, and returns how many rows moved."""
    count = 0
    # The flags are gathered into whole words, since each loop over bits ends in a misprediction.
    for start in range(0, cache.rows, _WORD):
        bits = 0
        for row in range(start, start + _WORD, LANES):
            proposed, current = load(cache.proposed_pre, row), load(pre, row)
            moves = clamp(proposed, *responsive) != clamp(current, *responsive)
            bits |= as_bits(moves) << (row - start)
        if cache.rows - start < _WORD:
            bits &= (1 << (cache.rows - start)) - 1
        while bits:
            cache.moved[np.uint64(count)] = start + trailing_zeros(bits)
            bits &= bits - 1
            count += 1
    return count


@inline
def _gather(values: np.ndarray, rows: np.ndarray) -> Lanes:
    """`values[rows]` for one tile of rising row numbers."""
    if rows[LANES - 1] - rows[0] == LANES - 1 and rows[LANES - 2] < rows[LANES - 1]:
        return load(values, rows[0])
    return gather(values, rows)


@kernel
def _score_moved(
    mlp: Mlp, theta: np.ndarray, layer: int, unit: int, cache: Cache, count: int
) -> float:
    """Fills in `proposed_log_probs` for a detached unit, and returns the gain in their sum."""
    last = len(mlp.widths) - 2
    above = units_of(mlp, cache.pre, min(layer + 1, last))
    pre, post = cache.tile[0], cache.tile[1]
    for lane in range(count, count + -count % LANES):
        cache.moved[lane] = cache.moved[count - 1]
    gain = 0.0
    for first in range(0, count, LANES):
        rows = cache.moved[first:]
        proposed = _gather(cache.proposed_pre, rows)
        if layer == last:
            for k in range(len(above)):
                store(pre[k], 0, proposed if k == unit else _gather(above[k], rows))
        else:
            activated = activate(mlp.activation, proposed)
            for k in range(len(above)):
                weight = weights_of(mlp, theta, layer + 1, k)[unit]
                store(pre[k], 0, _gather(above[k], rows) + weight * activated)
        for later in range(layer + 2, last + 1):
            activate_tile(mlp, pre, post, mlp.widths[later], np.int64(0))  # type: ignore[arg-type]
            linear_tile(mlp, theta, later, post, pre, 0)
        log_probs = log_likelihood(mlp, pre, 0, _gather(cache.targets, rows))
        log_probs = _gather(cache.row_weights, rows) * log_probs
        store(cache.proposed_log_probs, first, log_probs)
        change = log_probs - _gather(cache.log_probs, rows)
        gain += total(where(first_lanes(count - first), change, 0))
    return gain


@inline
def _commit(pre: np.ndarray, cache: Cache, count: int) -> None:
    for row in range(0, cache.rows, LANES):
        store(pre, row, load(cache.proposed_pre, row))
    for i in range(count):
        cache.log_probs[cache.moved[i]] = cache.proposed_log_probs[i]


@kernel
def _add_to_layer_above(
    mlp: Mlp, theta: np.ndarray, layer: int, unit: int, cache: Cache, sign: float
) -> None:
    """Detaches the unit from the next layer (sign -1), or attaches its new activation (+1)."""
    above = units_of(mlp, cache.pre, layer + 1)
    stacked_unit = mlp.first_unit[layer] + unit
    for row in range(0, cache.rows, LANES):
        activated = activate(mlp.activation, load(cache.pre[stacked_unit], row))
        store(cache.post[stacked_unit], row, activated)
        for k in range(len(above)):
            weight = sign * weights_of(mlp, theta, layer + 1, k)[unit]
            store(above[k], row, load(above[k], row) + weight * activated)


@kernel
def _fit_curves(mlp: Mlp, theta: np.ndarray, layer: int, unit: int, cache: Cache) -> int:
    """Fits a detached unit's curves. Returns their number of terms, or 0 if no fit is exact."""
    for row in range(cache.rows):
        cache.moved[row] = row
    values, coefficients = cache.curves[0], cache.curves[1]
    for stride in (2, 1):
        for node in range(0, curves.NODES, stride):
            if stride == 2 or node % 2:  # the coarse nodes are every second of the fine ones
                at_node = repeat(curves.input_at(mlp.activation, node))
                for row in range(0, cache.rows, LANES):
                    store(cache.proposed_pre, row, at_node)
                _score_moved(mlp, theta, layer, unit, cache, cache.rows)
                for row in range(0, cache.rows, LANES):
                    store(values[node], row, load(cache.proposed_log_probs, row))
        if curves.fit(values, stride, cache.rows, coefficients):
            return (curves.NODES - 1) // stride + 1
    return 0


@kernel
def _score_on_curves(mlp: Mlp, terms: int, pre: np.ndarray, out: np.ndarray, cache: Cache) -> float:
    """Fills in `out` for every row, and returns its gain over `log_probs`."""
    gain = 0.0
    for row in range(0, cache.rows, LANES):
        log_probs = curves.evaluate(mlp.activation, cache.curves[1], terms, load(pre, row), row)
        change = log_probs - load(cache.log_probs, row)
        gain += total(where(first_lanes(cache.rows - row), change, 0))
        store(out, row, log_probs)
    return gain


@inline
def _commit_all(pre: np.ndarray, cache: Cache) -> None:
    for row in range(0, cache.rows, LANES):
        store(pre, row, load(cache.proposed_pre, row))
        store(cache.log_probs, row, load(cache.proposed_log_probs, row))


@kernel
def visit_nodes(
    mlp: Mlp,
    theta: np.ndarray,
    steps: np.ndarray,
    layer: int,
    inputs: Features,
    cuts: np.ndarray,
    first_block: int,
    cache: Cache,
    decisions: Decisions,
) -> None:
    """Decides every block of a layer whose nodes are each cut at `cuts`.

    Afterwards the cache is up to date for this layer, but not for those above it. `theta` gives
    the weights of the layers above, and is never written.
    """
    is_hidden = layer < len(mlp.widths) - 2
    responsive = responsive_range(mlp.activation) if is_hidden else (-np.inf, np.inf)
    block = first_block
    tries_curves = is_hidden and curves.may_pay(mlp.activation, len(cuts) - 1)
    for unit in range(mlp.widths[layer + 1]):
        pre = units_of(mlp, cache.pre, layer)[unit]
        weight_steps = weights_of(mlp, steps, layer, unit)
        if is_hidden:
            _add_to_layer_above(mlp, theta, layer, unit, cache, -1.0)
        terms = 0
        if tries_curves and curves.mostly_responsive(pre, responsive, cache.rows):
            terms = _fit_curves(mlp, theta, layer, unit, cache)
            tries_curves = terms > 0  # the layer's other units would most likely fail too
        if terms:
            _score_on_curves(mlp, terms, pre, cache.log_probs, cache)
        for piece in range(len(cuts) - 1):
            first, stop = cuts[piece], cuts[piece + 1]
            bias_step = biases_of(mlp, steps, layer)[unit] if stop == cuts[-1] else 0.0
            _propose(inputs, first, weight_steps[first:stop], bias_step, pre, cache)
            if terms:
                gain = _score_on_curves(
                    mlp, terms, cache.proposed_pre, cache.proposed_log_probs, cache
                )
                if decide(decisions, block, gain):
                    _commit_all(pre, cache)
            else:
                moved = _find_moved(pre, responsive, cache)
                if decide(decisions, block, _score_moved(mlp, theta, layer, unit, cache, moved)):
                    _commit(pre, cache, moved)
            block += 1
        if is_hidden:
            _add_to_layer_above(mlp, theta, layer, unit, cache, 1.0)
