"""An MLP's forward pass.

Arrays are `[features or units, rows]`. A tile is `LANES` consecutive rows, which are computed on
together, and the rows are padded to whole tiles.
"""

import numpy as np

from bdlrun.backends.kernels.cpu.activations import activate
from bdlrun.backends.kernels.simd.blocks import SQUARE, transpose_square
from bdlrun.backends.kernels.simd.buffers import CACHE_LINE_BYTES
from bdlrun.backends.kernels.simd.jit import inline, kernel, view
from bdlrun.backends.kernels.simd.lanes import LANES, load, prefetch, repeat, repeat_at, store
from bdlrun.core.kernel_layout import Mlp

# Rows are gathered this many at a time, which fill a cache line of the result even as bytes.
_GATHERED_ROWS = 64


@kernel
def gather_transposed(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """`out[:, :len(rows)] = table[rows].T`. It may write on, up to a multiple of `SQUARE` rows."""
    if table.shape[1] >= SQUARE:
        _gather_in_squares(table, rows, out)
        return
    for i in range(len(rows)):
        for column in range(table.shape[1]):
            out[column, i] = table[np.uint64(rows[i]), column]


@kernel
def _gather_in_squares(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    columns = table.shape[1]
    for start in range(0, len(rows), _GATHERED_ROWS):
        stop = min(start + _GATHERED_ROWS, len(rows))
        for column in range(0, columns, SQUARE):
            for first in range(start, stop, SQUARE):
                transpose_square(table, rows, first, min(column, columns - SQUARE), out)
            # Random rows are far apart in memory, so a share of the next ones is asked for now.
            share = (
                _GATHERED_ROWS * column // columns,
                _GATHERED_ROWS * (column + SQUARE) // columns,
            )
            for upcoming in range(stop + share[0], min(stop + share[1], len(rows))):
                for line in range(0, columns, CACHE_LINE_BYTES // table.itemsize):
                    prefetch(table[rows[upcoming]], line)
                prefetch(table[rows[upcoming]], columns - 1)


@view
def units_of(mlp: Mlp, stacked: np.ndarray, layer: int) -> np.ndarray:
    return stacked[mlp.first_unit[layer] : mlp.first_unit[layer + 1]]


@view
def weights_of(mlp: Mlp, theta: np.ndarray, layer: int, unit: int) -> np.ndarray:
    start = mlp.first_parameter[layer] + unit * mlp.widths[layer]
    return theta[start : start + mlp.widths[layer]]


@view
def biases_of(mlp: Mlp, theta: np.ndarray, layer: int) -> np.ndarray:
    stop = mlp.first_parameter[layer + 1]
    return theta[stop - mlp.widths[layer + 1] : stop]


@kernel
def multiply_tile(
    weights: np.ndarray,
    shape: tuple[int, int],
    is_transposed: bool,
    inputs: np.ndarray,
    out: np.ndarray,
    row: int,
) -> None:
    """`out = W @ inputs + biases` for one tile, or `out *= W.T @ inputs` if `is_transposed`.

    `weights` starts at a layer's matrix W of this `shape`, which its biases follow. Five results
    are computed at a time, so that they share the loads of the inputs.
    """
    units, fan_in = shape
    results, terms = (fan_in, units) if is_transposed else (units, fan_in)
    per_result, per_term = (1, fan_in) if is_transposed else (fan_in, 1)
    last, biases = results - 1, units * fan_in
    for a in range(0, results, 5):
        b, c, d, e = min(a + 1, last), min(a + 2, last), min(a + 3, last), min(a + 4, last)
        za = zb = zc = zd = ze = repeat(0)
        if not is_transposed:
            za, zb = repeat_at(weights, biases + a), repeat_at(weights, biases + b)
            zc, zd = repeat_at(weights, biases + c), repeat_at(weights, biases + d)
            ze = repeat_at(weights, biases + e)
        for i in range(terms):
            x, term = load(inputs[i], row), i * per_term
            za += repeat_at(weights, a * per_result + term) * x
            zb += repeat_at(weights, b * per_result + term) * x
            zc += repeat_at(weights, c * per_result + term) * x
            zd += repeat_at(weights, d * per_result + term) * x
            ze += repeat_at(weights, e * per_result + term) * x
        if is_transposed:
            za, zb, zc = za * load(out[a], row), zb * load(out[b], row), zc * load(out[c], row)
            zd, ze = zd * load(out[d], row), ze * load(out[e], row)
        store(out[a], row, za)
        store(out[b], row, zb)
        store(out[c], row, zc)
        store(out[d], row, zd)
        store(out[e], row, ze)


@inline
def linear_tile(
    mlp: Mlp, theta: np.ndarray, layer: int, inputs: np.ndarray, out: np.ndarray, row: int
) -> None:
    """A layer's pre-activations for one tile."""
    shape = mlp.widths[layer + 1], mlp.widths[layer]
    multiply_tile(theta[mlp.first_parameter[layer] :], shape, False, inputs, out, row)


@inline
def activate_tile(mlp: Mlp, pre: np.ndarray, post: np.ndarray, units: int, row: int) -> None:
    for unit in range(units):
        store(post[unit], row, activate(mlp.activation, load(pre[unit], row)))


@kernel
def forward(
    mlp: Mlp,
    theta: np.ndarray,
    inputs: np.ndarray,
    first_layer: int,
    pre: np.ndarray,
    post: np.ndarray,
    rows: int,
) -> None:
    """Fills in the units from `first_layer` on, before (`pre`) and after (`post`) activation."""
    layers = len(mlp.widths) - 1
    for row in range(0, rows, LANES):
        for layer in range(first_layer, layers):
            out = units_of(mlp, pre, layer)
            if layer == 0:
                linear_tile(mlp, theta, layer, inputs, out, row)
            else:
                linear_tile(mlp, theta, layer, units_of(mlp, post, layer - 1), out, row)
            if layer < layers - 1:
                activate_tile(mlp, out, units_of(mlp, post, layer), len(out), row)
