"""A whole Gibbs sweep in one launch, with a program for each chain.

No block changes before its own visit. So the layers above a block are read from `theta`, those
below it from `pre`, and no working vector is needed. All threads of a program see the same sums
and take the same branches, which the barriers rely on.
"""

import triton
import triton.language as tl

from bdlrun.backends.kernels.gpu.forward import run_layers, score
from bdlrun.backends.kernels.gpu.layout import Chain, Shape, Tables
from bdlrun.backends.kernels.gpu.nodes import close_node, open_node, score_block

# A chain has a multiprocessor to itself, so it takes many warps. One stage means that no load is
# moved ahead of the place where it is written.
LAUNCH_OPTIONS = {"num_warps": 8, "num_stages": 1}


def as_constants(shape: Shape) -> Shape:
    """Triton 3.6 does not see plain numbers inside a constant as constants themselves."""
    return Shape(*map(tl.constexpr, shape))


@triton.jit
def _prior_gain(tables: Tables, chain: Chain, block: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    stop = tl.load(tables.bounds + block + 1)
    gain = tl.zeros((shape.row_tile,), tl.float64)
    for first in range(tl.load(tables.bounds + block), stop, shape.row_tile):
        positions = first + tl.arange(0, shape.row_tile)
        inside = positions < stop
        places = tl.load(tables.order + positions, inside, 0)
        gain += tl.load(chain.prior_log_ratios + places, inside, 0.0)
    return tl.sum(gain)


@triton.jit
def _decide(
    tables: Tables,
    chain: Chain,
    block: tl.tensor,
    likelihood_gain: tl.tensor,
    left_in: tl.tensor,
    shape: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Records the decision. Returns whether the proposal stays, and the next `left_in`."""
    prior_gain = _prior_gain(tables, chain, block, shape)
    log_ratio = tl.load(tables.likelihood_scale) * likelihood_gain + prior_gain + left_in
    # A NaN fails both comparisons, and minus infinity the first.
    accepted = (tl.load(chain.log_uniforms + block) < log_ratio) & (log_ratio < float("inf"))
    tl.store(chain.log_ratios + block, log_ratio)
    tl.store(chain.accepted + block, accepted)
    if shape.keep_rejected:
        left_in = tl.where(accepted, 0.0, log_ratio)
    return accepted | shape.keep_rejected, left_in


@triton.jit
def _sweep_nodes(tables: Tables, chain: Chain, shape: tl.constexpr) -> tl.tensor:
    side, left_in = tl.zeros((), tl.int64), tl.zeros((), tl.float64)
    total = tl.zeros((), tl.float64)
    for layer in range(shape.layers):
        run_layers(tables, chain, chain.theta, layer, shape.layers, shape)
        total = score(tables, chain, side, shape)
        first, width = tl.load(tables.first_block + layer), tl.load(tables.widths + layer + 1)
        pieces = (tl.load(tables.first_block + layer + 1) - first) // width
        for unit in range(width):
            open_node(tables, chain, layer, unit, side, shape)
            for block in range(first + unit * pieces, first + (unit + 1) * pieces):
                gain = score_block(tables, chain, layer, unit, block, side, shape)
                stays, left_in = _decide(tables, chain, block, gain, left_in, shape)
                side = tl.where(stays, 1 - side, side)
                total = tl.where(stays, total + gain, total)
            close_node(tables, chain, layer, unit, side, shape)
    return total


@triton.jit
def _sweep_layers(tables: Tables, chain: Chain, shape: tl.constexpr) -> tl.tensor:
    """Scores blocks of one layer or more by forward passes, on which nothing can be saved."""
    side, left_in = tl.zeros((), tl.int64), tl.zeros((), tl.float64)
    run_layers(tables, chain, chain.theta, 0, shape.layers, shape)
    total = score(tables, chain, side, shape)
    for block in range(shape.blocks):
        first, stop = block * shape.layers_per_block, (block + 1) * shape.layers_per_block
        run_layers(tables, chain, chain.proposal, first, stop, shape)
        run_layers(tables, chain, chain.theta, stop, shape.layers, shape)
        proposed_total = score(tables, chain, side, shape)
        stays, left_in = _decide(tables, chain, block, proposed_total - total, left_in, shape)
        if stays:
            total = proposed_total
        elif stop < shape.layers:
            run_layers(tables, chain, chain.theta, first, stop, shape)
    return total


@triton.jit
def sweep_chains(tables: Tables, chains: Chain, shape: tl.constexpr) -> None:
    number = tl.program_id(0).to(tl.int64)
    chain = Chain(
        chains.theta + number * shape.parameters,
        chains.proposal + number * shape.parameters,
        chains.prior_log_ratios + number * shape.parameters,
        chains.log_uniforms + number * shape.blocks,
        chains.rows + number * shape.rows,
        chains.pre + number * shape.units * shape.padded_rows,
        chains.node + number * 2 * shape.padded_rows,
        chains.log_probs + number * 2 * shape.padded_rows,
        chains.accepted + number * shape.blocks,
        chains.log_ratios + number * shape.blocks,
        chains.log_likelihood + number,
    )
    if shape.layers_per_block == 0:
        total = _sweep_nodes(tables, chain, shape)
    else:
        total = _sweep_layers(tables, chain, shape)
    tl.store(chain.log_likelihood, total)
