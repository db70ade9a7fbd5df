"""One chain's forward pass in Triton. Tiles are `[units, rows]`.

A program's threads exchange `pre`, `node` and `log_probs` through global memory, and Triton does
not order such accesses. So every pass that writes one of them ends in a barrier.
"""

import triton
import triton.language as tl

from bdlrun.backends.kernels.gpu.functions import activate, log_likelihood
from bdlrun.backends.kernels.gpu.layout import Chain, Tables


@triton.jit
def _training_rows(chain: Chain, rows: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """The training rows at these places of the batch. The padding repeats its last row."""
    return tl.load(chain.rows + tl.minimum(rows, shape.rows - 1))


@triton.jit
def unit_start(
    tables: Tables, chain: Chain, layer: tl.tensor, unit: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    return chain.pre + (tl.load(tables.first_unit + layer) + unit) * shape.padded_rows


@triton.jit
def load_units(
    tables: Tables,
    chain: Chain,
    layer: tl.tensor,
    units: tl.tensor,
    rows: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    exists = units < tl.load(tables.widths + layer + 1)
    starts = unit_start(tables, chain, layer, units, shape)
    return tl.load(starts[:, None] + rows[None, :], exists[:, None], 0.0)


@triton.jit
def store_units(
    tables: Tables,
    chain: Chain,
    layer: tl.tensor,
    units: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    shape: tl.constexpr,
) -> None:
    exists = units < tl.load(tables.widths + layer + 1)
    starts = unit_start(tables, chain, layer, units, shape)
    tl.store(starts[:, None] + rows[None, :], values, exists[:, None])


@triton.jit
def load_inputs(
    tables: Tables,
    chain: Chain,
    layer: tl.tensor,
    columns: tl.tensor,
    wanted: tl.tensor,
    rows: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """A layer's inputs. Columns that are not `wanted` are not read, and get a finite value."""
    if layer == 0:
        starts = tables.inputs + _training_rows(chain, rows, shape) * shape.features
        values = tl.load(starts[None, :] + columns[:, None], wanted[:, None], 0.0)
    else:
        below = unit_start(tables, chain, layer - 1, columns, shape)
        pre = tl.load(below[:, None] + rows[None, :], wanted[:, None], 0.0)
        values = activate(pre, shape.activation)
    return values


@triton.jit
def load_weights(
    tables: Tables, theta: tl.tensor, layer: tl.tensor, units: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """The weights, or 0 outside the layer. `units` and `columns` broadcast against each other."""
    fan_in, width = tl.load(tables.widths + layer), tl.load(tables.widths + layer + 1)
    weights = theta + tl.load(tables.first_parameter + layer)
    return tl.load(weights + units * fan_in + columns, (units < width) & (columns < fan_in), 0.0)


@triton.jit
def load_biases(tables: Tables, theta: tl.tensor, layer: tl.tensor, units: tl.tensor) -> tl.tensor:
    width = tl.load(tables.widths + layer + 1)
    biases = theta + tl.load(tables.first_parameter + layer + 1) - width
    return tl.load(biases + units, units < width, 0.0)


@triton.jit
def run_layers(
    tables: Tables,
    chain: Chain,
    theta: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """Fills in `pre` for these layers, which may be of any width."""
    for layer in range(first, stop):
        fan_in = tl.load(tables.widths + layer)
        for first_row in range(0, shape.padded_rows, shape.row_tile):
            rows = first_row + tl.arange(0, shape.row_tile)
            for first_unit in range(0, tl.load(tables.widths + layer + 1), shape.column_tile):
                units = first_unit + tl.arange(0, shape.column_tile)
                pre = tl.zeros((shape.column_tile, shape.row_tile), tl.float32)
                for first_column in range(0, fan_in, shape.column_tile):
                    columns = first_column + tl.arange(0, shape.column_tile)
                    weights = load_weights(tables, theta, layer, units[:, None], columns[None, :])
                    wanted = columns < fan_in
                    inputs = load_inputs(tables, chain, layer, columns, wanted, rows, shape)
                    pre = tl.dot(weights, inputs, pre, input_precision="ieee")
                pre += load_biases(tables, theta, layer, units)[:, None]
                store_units(tables, chain, layer, units, rows, pre, shape)
        tl.debug_barrier()


@triton.jit
def record_log_probs(
    tables: Tables,
    chain: Chain,
    outputs: tl.tensor,
    rows: tl.tensor,
    side: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """Writes the rows' log-likelihoods, zero in the padding, to one side of `log_probs`."""
    targets = tl.load(tables.targets + _training_rows(chain, rows, shape))
    weights = tl.load(tables.row_weights + _training_rows(chain, rows, shape))
    log_probs = tl.where(rows < shape.rows, weights * log_likelihood(outputs, targets, shape), 0.0)
    tl.store(chain.log_probs + side * shape.padded_rows + rows, log_probs)
    return log_probs.to(tl.float64)


@triton.jit
def score(tables: Tables, chain: Chain, side: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """Fills in one side of `log_probs` from the outputs in `pre`, and returns its sum."""
    total = tl.zeros((shape.row_tile,), tl.float64)
    for first_row in range(0, shape.padded_rows, shape.row_tile):
        rows, units = first_row + tl.arange(0, shape.row_tile), tl.arange(0, shape.output_tile)
        outputs = load_units(tables, chain, shape.layers - 1, units, rows, shape)
        total += record_log_probs(tables, chain, outputs, rows, side, shape)
    tl.debug_barrier()
    return tl.sum(total)
