"""The gradient of an MLP's log-likelihood, by backpropagation over chunks of rows."""

from typing import NamedTuple

import numpy as np

from bdlrun.backends.kernels.cpu import derivatives, mixture
from bdlrun.backends.kernels.cpu.activations import slope
from bdlrun.backends.kernels.cpu.forward import (
    biases_of,
    forward,
    gather_transposed,
    multiply_tile,
    units_of,
)
from bdlrun.backends.kernels.simd.blocks import PRODUCT_COLUMNS, PRODUCT_ROWS, add_dot_products
from bdlrun.backends.kernels.simd.buffers import aligned_zeros
from bdlrun.backends.kernels.simd.jit import kernel
from bdlrun.backends.kernels.simd.lanes import (
    LANES,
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
    NEGATIVE_BINOMIAL,
    POISSON,
    SHARED_NOISE,
    Mlp,
)

# Rows are computed this many at a time, so that their activations stay in the CPU's cache.
CHUNK = 256
# A row length that is no power of two spreads a tile's features over the cache's sets.
CHUNK_STRIDE = CHUNK + 16


class Workspace(NamedTuple):
    """One thread's memory for a chunk of rows."""

    inputs: np.ndarray
    targets: np.ndarray  # [columns + 1, rows]: the last are the rows' weights
    # Each unit's values before and after its activation. The backward pass puts errors in `pre`.
    pre: np.ndarray
    post: np.ndarray

    @classmethod
    def for_rows(cls, mlp: Mlp, rows: int) -> "Workspace":
        units = mlp.first_unit[-1] + mlp.shared_noises
        # A mixture keeps two values in `post` for each component, which may have a single output.
        counts = mlp.widths[0], mlp.columns + 1, units, units + mlp.targets * bool(mlp.components)
        return cls(*(aligned_zeros(count, rows) for count in counts))


@kernel
def _add_layer_gradient(
    mlp: Mlp, layer: int, inputs: np.ndarray, errors: np.ndarray, rows: int, gradient: np.ndarray
) -> None:
    """Weight (j, i) gains the sum over rows of error j times input i."""
    weights = gradient[mlp.first_parameter[layer] :]
    for i in range(0, len(inputs), PRODUCT_COLUMNS):
        for unit in range(0, len(errors), PRODUCT_ROWS):
            add_dot_products(errors, inputs, rows, (unit, i), weights)
    for unit in range(len(errors)):
        bias = repeat(0)
        for row in range(0, rows, LANES):
            bias += load(errors[unit], row)
        biases_of(mlp, gradient, layer)[unit] += total(bias)


@kernel
def replace_inputs_by_errors(
    mlp: Mlp, theta: np.ndarray, inputs: np.ndarray, work: Workspace
) -> None:
    """Passes one tile's errors on to the layers below the MLP. Call it after `add_chunk`."""
    errors = units_of(mlp, work.pre, 0)
    for i in range(len(inputs)):
        store(inputs[i], 0, repeat(1))
    multiply_tile(theta, (len(errors), len(inputs)), True, errors, inputs, 0)


@kernel
def _pass_errors_back(mlp: Mlp, theta: np.ndarray, layer: int, work: Workspace, rows: int) -> None:
    """Replaces the pre-activations of the layer before by their errors."""
    errors = units_of(mlp, work.pre, layer)
    pre, post = units_of(mlp, work.pre, layer - 1), units_of(mlp, work.post, layer - 1)
    weights = theta[mlp.first_parameter[layer] :]
    for row in range(0, rows, LANES):
        for i in range(len(pre)):
            store(pre[i], row, slope(mlp.activation, load(pre[i], row), load(post[i], row)))
        multiply_tile(weights, (len(errors), len(pre)), True, errors, pre, row)


@kernel
def add_chunk(
    mlp: Mlp,
    theta: np.ndarray,
    inputs: np.ndarray,
    targets: np.ndarray,
    rows: int,
    work: Workspace,
    gradient: np.ndarray,
) -> float:
    """Add one chunk's gradient, and return its log-likelihood."""
    last_layer = len(mlp.widths) - 2
    forward(mlp, theta, inputs, 0, work.pre, work.post, rows)
    summed, count = 0.0, mlp.targets
    for target in range(count):
        first = mlp.first_unit[last_layer] + target
        outputs = work.pre[first:]
        # A shared noise is one more output, which is the same in all rows.
        is_shared = mlp.likelihood in (SHARED_NOISE, NEGATIVE_BINOMIAL)
        noise = len(theta) - count + target
        if is_shared:
            for row in range(0, rows, LANES):
                store(outputs[count], row, repeat(theta[noise]))
        # Each likelihood has a kernel of its own, so that a run compiles only the one that it uses.
        columns = targets[target:]
        if mlp.components:
            # The outputs have no activation, so their rows of `post` are free.
            summed += mixture.replace_by_derivative(mlp, outputs, work.post[first:], columns, rows)
        elif mlp.likelihood == CATEGORICAL:
            summed += derivatives.of_categorical(mlp, outputs, columns, rows)
        elif mlp.likelihood == BERNOULLI:
            summed += derivatives.of_bernoulli(outputs, columns, rows)
        elif mlp.likelihood == POISSON:
            summed += derivatives.of_poisson(mlp, outputs, columns, rows)
        elif mlp.likelihood == NEGATIVE_BINOMIAL:
            summed += derivatives.of_negative_binomial(mlp, outputs, columns, rows)
        else:
            summed += derivatives.of_noise(mlp, outputs, columns, rows)
        for row in range(0, rows, LANES):
            present, weight = first_lanes(rows - row), load(targets[-1], row)
            for k in range(0, len(outputs), count):
                store(outputs[k], row, where(present, weight * load(outputs[k], row), 0))
            if is_shared:
                gradient[noise] += total(load(outputs[count], row))
    for layer in range(last_layer, -1, -1):
        below = inputs if layer == 0 else units_of(mlp, work.post, layer - 1)
        _add_layer_gradient(mlp, layer, below, units_of(mlp, work.pre, layer), rows, gradient)
        if layer > 0:
            _pass_errors_back(mlp, theta, layer, work, rows)
    return summed


@kernel
def add_full_gradients(
    mlp: Mlp,
    thetas: np.ndarray,
    chunked_inputs: np.ndarray,
    chunked_targets: np.ndarray,
    rows: int,
    work: Workspace,
    log_likelihoods: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """Adds each member's gradient on all rows, which have been laid out in chunks beforehand."""
    for chunk in range(len(chunked_inputs)):
        inputs, targets = chunked_inputs[chunk], chunked_targets[chunk]
        count = min(CHUNK, rows - chunk * CHUNK)
        for m in range(len(thetas)):
            log_likelihoods[m] += add_chunk(
                mlp, thetas[m], inputs, targets, count, work, gradients[m]
            )


@kernel
def add_batch_gradients(
    mlp: Mlp,
    thetas: np.ndarray,
    table: np.ndarray,
    row_weights: np.ndarray,
    rows: np.ndarray,
    targets: np.ndarray,
    work: Workspace,
    log_likelihoods: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """Adds each member's gradient on its own rows. `targets` is `[members, rows, columns]`."""
    for m in range(len(thetas)):
        for first in range(0, rows.shape[1], CHUNK):
            chosen = rows[m][first : first + CHUNK]
            gather_transposed(table, chosen, work.inputs)
            for i in range(len(chosen)):
                for column in range(targets.shape[2]):
                    work.targets[column, i] = targets[m, first + i, column]
                work.targets[-1, i] = row_weights[chosen[i]]
            log_likelihoods[m] += add_chunk(
                mlp, thetas[m], work.inputs, work.targets, len(chosen), work, gradients[m]
            )
