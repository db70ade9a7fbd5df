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

from bdlrun.backends.kernels.cpu import curves, mixture
from bdlrun.backends.kernels.cpu.activations import activate, responsive_range
from bdlrun.backends.kernels.cpu.forward import (
    activate_tile,
    linear_tile,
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
    prefetch,
    repeat,
    repeat_at,
    store,
    total,
    where,
)
from bdlrun.core.kernel_layout import Mlp

# `_propose` works on four tiles at once.
ROWS_AT_ONCE = 4 * LANES
# The flags of this many rows fit in one integer.
_WORD = 64
# If a larger fraction of the rows has moved, scoring them all costs less than picking those out.
_MOST_PICKED = 0.4


class Cache(NamedTuple):
    """One chain's values on its batch. The last axis is the rows, padded to `ROWS_AT_ONCE`."""

    rows: int
    targets: np.ndarray  # [columns + 1, rows]: the last are the rows' weights
    pre: np.ndarray  # every unit before its activation
    post: np.ndarray  # every unit after its activation
    log_probs: np.ndarray  # each row's weighted log-likelihood
    proposed_pre: np.ndarray  # the visited unit under a proposal
    flags: np.ndarray  # a bit for each row, set if that changes its activation
    moved: np.ndarray  # the numbers of those rows
    proposed_log_probs: np.ndarray  # for those rows, in their order
    tile: np.ndarray  # [3, widest layer, LANES]: units before and after activation, and targets
    curves: np.ndarray  # [2, most terms, rows]: values at the nodes, and coefficients


class Steps(NamedTuple):
    """What one chain's proposals add to its weights, for the inputs as they are stored."""

    of_parameters: np.ndarray
    of_bias: np.ndarray  # for each block, what it adds to its unit's pre-activation in all rows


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


@inline
def _score_tile(
    mlp: Mlp, outputs: np.ndarray, targets: np.ndarray, row: int, room: np.ndarray, out: np.ndarray
) -> None:
    """Writes the weighted log-likelihoods of the tile at `row` to the start of `out`."""
    if mlp.components:
        mixture.write_log_likelihood(mlp, outputs, room, targets, row, out)
    else:
        store(out, 0, log_likelihood(mlp, outputs, room, row, load(targets[0], row)))
    store(out, 0, load(targets[-1], row) * load(out, 0))


@kernel
def score_rows(mlp: Mlp, cache: Cache) -> None:
    """Fills in `log_probs` from the outputs in the cache."""
    outputs = units_of(mlp, cache.pre, len(mlp.widths) - 2)
    for row in range(0, cache.rows, LANES):
        _score_tile(mlp, outputs, cache.targets, row, cache.tile[1], cache.log_probs[row:])


@kernel
def _propose(
    inputs: np.ndarray, weight_steps: np.ndarray, bias_step: float, pre: np.ndarray, cache: Cache
) -> None:
    """Fills in `proposed_pre`. Four tiles share the work of finding an input and its weight."""
    for row in range(0, cache.rows, ROWS_AT_ONCE):
        a = b = c = d = repeat(bias_step)
        for i in range(len(inputs)):
            step, values = repeat_at(weight_steps, i), inputs[i]
            # The next block's inputs follow these. Images are too many for the nearer caches.
            for tile in range(row, row + ROWS_AT_ONCE, LANES):
                prefetch(values, inputs.size + tile)
            a += step * load(values, row)
            b += step * load(values, row + LANES)
            c += step * load(values, row + 2 * LANES)
            d += step * load(values, row + 3 * LANES)
        store(cache.proposed_pre, row, load(pre, row) + a)
        store(cache.proposed_pre, row + LANES, load(pre, row + LANES) + b)
        store(cache.proposed_pre, row + 2 * LANES, load(pre, row + 2 * LANES) + c)
        store(cache.proposed_pre, row + 3 * LANES, load(pre, row + 3 * LANES) + d)


@kernel
def _find_moved(pre: np.ndarray, responsive: tuple[float, float], cache: Cache) -> int:
    """Returns how many rows are to be scored. Unless that is all of them, they are in `moved`."""
    words, counts = -(-cache.rows // _WORD), repeat(0)
    # The flags are gathered into whole words, since each loop over bits ends in a misprediction.
    for word in range(words):
        bits = 0
        for lane in range(0, _WORD, LANES):
            row = word * _WORD + lane
            proposed, current = load(cache.proposed_pre, row), load(pre, row)
            moves = clamp(proposed, *responsive) != clamp(current, *responsive)
            bits |= (as_bits(moves) & as_bits(first_lanes(cache.rows - row))) << lane
            counts += where(moves, 1, 0)
        cache.flags[word] = bits
    if total(counts) > _MOST_PICKED * cache.rows:
        return cache.rows
    count = 0
    for word in range(words):
        bits = cache.flags[word]
        while bits:
            cache.moved[np.uint64(count)] = word * _WORD + trailing_zeros(bits)
            bits &= bits - 1
            count += 1
    return count


@inline
def _of_scored(values: np.ndarray, first: int, count: int, cache: Cache) -> Lanes:
    """The values of a tile of the `count` rows that are scored, from number `first` on.

    Beyond `count`, `moved` holds the rows of earlier proposals, which do no harm.
    """
    return load(values, first) if count == cache.rows else gather(values, cache.moved[first:])


@kernel
def _score_moved(
    mlp: Mlp, theta: np.ndarray, layer: int, unit: int, cache: Cache, count: int
) -> float:
    """Fills in `proposed_log_probs` for a detached unit, and returns the gain in their sum."""
    last = len(mlp.widths) - 2
    above = units_of(mlp, cache.pre, min(layer + 1, last))
    outgoing = mlp.first_parameter[layer + 1] + unit
    pre, post, targets = cache.tile[0], cache.tile[1], cache.tile[2, : len(cache.targets)]
    gains = repeat(0)
    for first in range(0, count, LANES):
        proposed = _of_scored(cache.proposed_pre, first, count, cache)
        activated = proposed if layer == last else activate(mlp.activation, proposed)
        for k in range(len(above)):
            value = _of_scored(above[k], first, count, cache)
            if layer < last:
                value += repeat_at(theta, outgoing + k * mlp.widths[layer + 1]) * activated
            store(pre[k], 0, value)
        if layer == last:
            store(pre[unit], 0, proposed)
        for later in range(layer + 2, last + 1):
            activate_tile(mlp, pre, post, mlp.widths[later], 0)
            linear_tile(mlp, theta, later, post, pre, 0)
        for column in range(len(targets)):
            store(targets[column], 0, _of_scored(cache.targets[column], first, count, cache))
        _score_tile(mlp, pre, targets, 0, post, cache.proposed_log_probs[first:])
        before = _of_scored(cache.log_probs, first, count, cache)
        change = load(cache.proposed_log_probs, first) - before
        gains += where(first_lanes(count - first), change, 0)
    return total(gains)


@inline
def _commit(pre: np.ndarray, cache: Cache, count: int) -> None:
    for row in range(0, cache.rows, LANES):
        store(pre, row, load(cache.proposed_pre, row))
        if count == cache.rows:
            store(cache.log_probs, row, load(cache.proposed_log_probs, row))
    if count < cache.rows:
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
def _fit_curves(
    mlp: Mlp, theta: np.ndarray, layer: int, unit: int, cache: Cache, level: int
) -> bool:
    """Fits a detached unit's curves with `curves.TERMS[level]` terms. Returns whether exactly."""
    values, terms = cache.curves[0], curves.TERMS[level]
    for node in range(terms):
        at_node = repeat(curves.input_at(mlp.activation, node, terms))
        for row in range(0, cache.rows, LANES):
            store(cache.proposed_pre, row, at_node)
        _score_moved(mlp, theta, layer, unit, cache, cache.rows)
        for row in range(0, cache.rows, LANES):
            store(values[node], row, load(cache.proposed_log_probs, row))
    return curves.fit(values, level, cache.rows, cache.curves[1])


@kernel
def _score_on_curves(mlp: Mlp, terms: int, pre: np.ndarray, out: np.ndarray, cache: Cache) -> float:
    """Fills in `out` for every row, and returns its gain over `log_probs`."""
    gains = repeat(0)
    for row in range(0, cache.rows, LANES):
        log_probs = curves.evaluate(mlp.activation, cache.curves[1], terms, load(pre, row), row)
        gains += where(first_lanes(cache.rows - row), log_probs - load(cache.log_probs, row), 0)
        store(out, row, log_probs)
    return total(gains)


@kernel
def visit_nodes(
    mlp: Mlp,
    theta: np.ndarray,
    steps: Steps,
    layer: int,
    inputs: np.ndarray,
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
    # A layer's units are much alike. So each starts with as many terms as the one before it needed,
    # and none tries once the most have failed.
    level, levels = 0, len(curves.TERMS)
    if not (is_hidden and curves.may_pay(mlp.activation, len(cuts) - 1)):
        level = levels
    for unit in range(mlp.widths[layer + 1]):
        pre = units_of(mlp, cache.pre, layer)[unit]
        weight_steps = weights_of(mlp, steps.of_parameters, layer, unit)
        if is_hidden:
            _add_to_layer_above(mlp, theta, layer, unit, cache, -1.0)
        terms = 0
        if level < levels and curves.mostly_responsive(pre, responsive, cache.rows):
            while level < levels and not _fit_curves(mlp, theta, layer, unit, cache, level):
                level += 1
            terms = curves.TERMS[level] if level < levels else 0
        if terms:
            _score_on_curves(mlp, terms, pre, cache.log_probs, cache)
        for piece in range(len(cuts) - 1):
            first, stop = cuts[piece], cuts[piece + 1]
            _propose(inputs[first:stop], weight_steps[first:], steps.of_bias[block], pre, cache)
            if terms:
                count, out = cache.rows, cache.proposed_log_probs
                gain = _score_on_curves(mlp, terms, cache.proposed_pre, out, cache)
            else:
                count = _find_moved(pre, responsive, cache)
                gain = _score_moved(mlp, theta, layer, unit, cache, count)
            if decide(decisions, block, gain):
                _commit(pre, cache, count)
            block += 1
        if is_hidden:
            _add_to_layer_above(mlp, theta, layer, unit, cache, 1.0)
