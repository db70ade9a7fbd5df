"""Each row's log-likelihood as a polynomial in one unit's activation.

While a unit's blocks are visited, nothing else changes. If its activation is bounded and smooth,
a Chebyshev interpolant gives the layers above to float32 rounding, from a few passes through them
in place of one for each block. Its last coefficients show whether it is that exact.
"""

import math

import numpy as np

from bdlrun.backends.kernels.cpu.activations import activate
from bdlrun.backends.kernels.simd.jit import inline, kernel
from bdlrun.backends.kernels.simd.lanes import (
    LANES,
    Lanes,
    first_lanes,
    load,
    repeat,
    store,
    total,
    where,
)
from bdlrun.core.kernel_layout import SIGMOID, TANH

# The Chebyshev nodes. The number is odd, so that every second node makes a coarser grid.
NODES = 25
# A fit costs a pass for each node, so it pays only for a unit with at least this many blocks.
_FEWEST_BLOCKS = 40
# If a smaller fraction of the rows is unsaturated, it is faster to skip the saturated ones.
_LEAST_RESPONSIVE_FRACTION = 0.4
# A fit is used if the root mean square of its last two coefficients, over rows, is below this.
_TOLERANCE = 1e-6
_COSINES = np.cos(np.pi * np.arange(2 * NODES - 2) / (NODES - 1)).astype(np.float32)


@inline
def may_pay(activation: int, blocks: int) -> bool:
    return blocks >= _FEWEST_BLOCKS and activation in (SIGMOID, TANH)


@kernel
def mostly_responsive(pre: np.ndarray, responsive: tuple[float, float], rows: int) -> bool:
    """Whether enough rows are unsaturated for the polynomials to pay."""
    count = 0
    for row in range(rows):
        count += responsive[0] < pre[row] < responsive[1]
    return count >= _LEAST_RESPONSIVE_FRACTION * rows


@inline
def input_at(activation: int, node: int) -> float:
    """The pre-activation whose activation lies at this node. At the two ends it saturates."""
    place = math.cos(math.pi * node / (NODES - 1))
    return math.atanh(place * (1 - 1e-12)) * (2 if activation == SIGMOID else 1)


@kernel
def fit(values: np.ndarray, stride: int, rows: int, coefficients: np.ndarray) -> bool:
    """Fits every `stride`-th node by a cosine transform, and returns whether the fit is exact."""
    degree, squares = (NODES - 1) // stride, 0.0
    for row in range(0, rows, LANES):
        # With the middle value subtracted, rounding errors scale with the curve's variation.
        middle = load(values[NODES // 2], row)
        for k in range(degree + 1):
            ends = load(values[0], row) - middle
            ends += (1 - 2 * (k % 2)) * (load(values[NODES - 1], row) - middle)
            term, angle = 0.5 * ends, 0
            for node in range(stride, NODES - 1, stride):
                angle += k * stride
                angle -= len(_COSINES) if angle >= len(_COSINES) else 0
                term += _COSINES[angle] * (load(values[node], row) - middle)
            term = term * ((1.0 if k == 0 or k == degree else 2.0) / degree)
            store(coefficients[k], row, term + middle if k == 0 else term)
            if k >= degree - 1:
                squares += total(where(first_lanes(rows - row), term * term, 0))
    return squares <= _TOLERANCE**2 * rows


@inline
def evaluate(activation: int, coefficients: np.ndarray, terms: int, pre: Lanes, row: int) -> Lanes:
    """The polynomials of one tile of rows at these pre-activations, by Clenshaw's recurrence."""
    activated = activate(activation, pre)
    place = 2 * activated - 1 if activation == SIGMOID else activated
    twice, current, previous = 2 * place, repeat(0), repeat(0)
    for k in range(terms - 1, 0, -1):
        current, previous = twice * current + (load(coefficients[k], row) - previous), current
    return place * current + (load(coefficients[0], row) - previous)
