"""Scoring a change to one node in Triton, without running the whole network.

The node moves by a product with the block's own input columns, and the next layer by a rank-one
update. The layers above that stay in registers. `pre` keeps its values until the node's last
block is decided.
"""

import triton
import triton.language as tl

from bdlrun.backends.kernels.gpu.forward import (
    load_biases,
    load_inputs,
    load_units,
    load_weights,
    record_log_probs,
    store_units,
    unit_start,
)
from bdlrun.backends.kernels.gpu.functions import activate
from bdlrun.backends.kernels.gpu.layout import Chain, Tables


@triton.jit
def _node_change(
    tables: Tables,
    chain: Chain,
    layer: tl.tensor,
    unit: tl.tensor,
    block: tl.tensor,
    rows: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """What the block's proposal adds to the node's pre-activation in these rows."""
    fan_in = tl.load(tables.widths + layer)
    node_start = tl.load(tables.first_parameter + layer) + unit * (fan_in + 1)
    first = tl.load(tables.bounds + block) - node_start
    stop = tl.load(tables.bounds + block + 1) - node_start
    change = tl.zeros((shape.row_tile,), tl.float32)
    for first_column in range(first, stop, shape.column_tile):
        columns = first_column + tl.arange(0, shape.column_tile)
        inside, is_weight = columns < stop, columns < fan_in
        places = tl.load(tables.order + node_start + columns, inside, 0)
        proposed = tl.load(chain.proposal + places, inside, 0.0)
        steps = proposed - tl.load(chain.theta + places, inside, 0.0)
        inputs = load_inputs(tables, chain, layer, columns, inside & is_weight, rows, shape)
        # The bias is the node's last column, with an input of 1.
        change += tl.sum(steps[:, None] * tl.where(is_weight[:, None], inputs, 1.0), 0)
    return change


@triton.jit
def _next_layer(
    tables: Tables,
    chain: Chain,
    layer: tl.tensor,
    unit: tl.tensor,
    node: tl.tensor,
    units: tl.tensor,
    rows: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """These units of the next layer, if the visited unit had the values `node`."""
    cached = tl.load(unit_start(tables, chain, layer, unit, shape) + rows)
    change = activate(node, shape.activation) - activate(cached, shape.activation)
    weights = load_weights(tables, chain.theta, layer + 1, units, unit)
    above = load_units(tables, chain, layer + 1, units, rows, shape)
    return above + weights[:, None] * change[None, :]


@triton.jit
def _apply_layer(
    tables: Tables,
    chain: Chain,
    layer: tl.tensor,
    below: tl.tensor,
    units: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, shape.hidden_tile)
    weights = load_weights(tables, chain.theta, layer, units[:, None], columns[None, :])
    products = tl.dot(weights, activate(below, shape.activation), input_precision="ieee")
    return products + load_biases(tables, chain.theta, layer, units)[:, None]


@triton.jit
def _outputs(
    tables: Tables,
    chain: Chain,
    layer: tl.tensor,
    unit: tl.tensor,
    node: tl.tensor,
    rows: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """The network's outputs, if the unit had the values `node`."""
    units = tl.arange(0, shape.output_tile)
    if layer == shape.layers - 1:
        others = load_units(tables, chain, layer, units, rows, shape)
        outputs = tl.where(units[:, None] == unit, node[None, :], others)
    elif layer == shape.layers - 2:
        outputs = _next_layer(tables, chain, layer, unit, node, units, rows, shape)
    else:
        hidden_units = tl.arange(0, shape.hidden_tile)
        hidden = _next_layer(tables, chain, layer, unit, node, hidden_units, rows, shape)
        for later in range(layer + 2, shape.layers - 1):
            hidden = _apply_layer(tables, chain, later, hidden, hidden_units, shape)
        outputs = _apply_layer(tables, chain, shape.layers - 1, hidden, units, shape)
    return outputs


@triton.jit
def open_node(
    tables: Tables,
    chain: Chain,
    layer: tl.tensor,
    unit: tl.tensor,
    side: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """Copies the unit's pre-activations to the current side of `node`."""
    for first_row in range(0, shape.padded_rows, shape.row_tile):
        rows = first_row + tl.arange(0, shape.row_tile)
        cached = tl.load(unit_start(tables, chain, layer, unit, shape) + rows)
        tl.store(chain.node + side * shape.padded_rows + rows, cached)
    tl.debug_barrier()


@triton.jit
def score_block(
    tables: Tables,
    chain: Chain,
    layer: tl.tensor,
    unit: tl.tensor,
    block: tl.tensor,
    side: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """Puts the proposal on the other side, and returns its gain in log-likelihood."""
    gain = tl.zeros((shape.row_tile,), tl.float64)
    for first_row in range(0, shape.padded_rows, shape.row_tile):
        rows = first_row + tl.arange(0, shape.row_tile)
        node = tl.load(chain.node + side * shape.padded_rows + rows)
        node += _node_change(tables, chain, layer, unit, block, rows, shape)
        tl.store(chain.node + (1 - side) * shape.padded_rows + rows, node)
        outputs = _outputs(tables, chain, layer, unit, node, rows, shape)
        log_probs = tl.load(chain.log_probs + side * shape.padded_rows + rows).to(tl.float64)
        gain += record_log_probs(tables, chain, outputs, rows, 1 - side, shape) - log_probs
    tl.debug_barrier()
    return tl.sum(gain)


@triton.jit
def close_node(
    tables: Tables,
    chain: Chain,
    layer: tl.tensor,
    unit: tl.tensor,
    side: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """Brings `pre` up to date for this layer and the next, but not for those above."""
    for first_row in range(0, shape.padded_rows, shape.row_tile):
        rows = first_row + tl.arange(0, shape.row_tile)
        node = tl.load(chain.node + side * shape.padded_rows + rows)
        if layer < shape.layers - 1:
            for first_unit in range(0, tl.load(tables.widths + layer + 2), shape.column_tile):
                units = first_unit + tl.arange(0, shape.column_tile)
                above = _next_layer(tables, chain, layer, unit, node, units, rows, shape)
                # Several threads may read one value. All must have done so before it, or the
                # unit's own below, is overwritten.
                tl.debug_barrier()
                store_units(tables, chain, layer + 1, units, rows, above, shape)
        tl.store(unit_start(tables, chain, layer, unit, shape) + rows, node)
    tl.debug_barrier()
