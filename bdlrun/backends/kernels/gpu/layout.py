"""The arguments of the Triton kernel, and the shapes that it can take."""

from typing import Any, NamedTuple

from bdlrun.core.kernel_layout import Mlp

# An array is a torch tensor on the host, and a pointer to its first value in the kernel.
Array = Any

# The layers above a visited unit are held in registers, so all but the first must be this narrow.
WIDEST_TILE = 128
# `tl.dot` takes no narrower tile.
_NARROWEST_TILE = 16
# A tile gets as many rows as give it about this many values.
_VALUES_IN_A_TILE = 4096


class Shape(NamedTuple):
    """What is known when the kernel is compiled."""

    layers: int
    features: int
    outputs: int
    units: int
    parameters: int
    blocks: int
    rows: int
    padded_rows: int
    row_tile: int
    column_tile: int
    hidden_tile: int
    output_tile: int
    activation: int
    likelihood: int
    noise_std: float
    keep_rejected: bool
    # This is 0 if the blocks are nodes or pieces of nodes.
    layers_per_block: int

    @classmethod
    def of(cls, mlp: Mlp, blocks: int, rows: int, keep_rejected: bool) -> "Shape":
        widths = mlp.widths.tolist()
        layers = len(widths) - 1
        hidden_tile, output_tile = _tile(max(widths[2:-1], default=1)), _tile(widths[-1])
        row_tile = _tile(min(rows, _VALUES_IN_A_TILE // max(hidden_tile, output_tile)))
        return cls(
            layers=layers,
            features=widths[0],
            outputs=widths[-1],
            units=sum(widths[1:]),
            parameters=int(mlp.first_parameter[-1]),
            blocks=blocks,
            rows=rows,
            padded_rows=-(-rows // row_tile) * row_tile,
            row_tile=row_tile,
            column_tile=_NARROWEST_TILE,
            hidden_tile=hidden_tile,
            output_tile=output_tile,
            activation=mlp.activation,
            likelihood=mlp.likelihood,
            noise_std=mlp.noise_std,
            keep_rejected=keep_rejected,
            layers_per_block=layers // blocks,
        )

    @property
    def fits(self) -> bool:
        return max(self.hidden_tile, self.output_tile) <= WIDEST_TILE


def _tile(size: int) -> int:
    return max(_NARROWEST_TILE, 1 << (size - 1).bit_length())


class Tables(NamedTuple):
    """What all chains read and none writes. Indices are int64, so that offsets cannot overflow."""

    inputs: Array  # [training rows, features]
    targets: Array
    row_weights: Array
    widths: Array  # this and the next two as in `Mlp`
    first_parameter: Array
    first_unit: Array
    first_block: Array  # the number of each layer's first block
    order: Array  # this and the next as in `Blocks`
    bounds: Array
    # This number is in a float64 array, since Triton rounds a Python float to float32.
    likelihood_scale: Array


class Chain(NamedTuple):
    """One chain's arrays. On the host, each tensor has the chains as a further first dimension."""

    theta: Array
    proposal: Array
    prior_log_ratios: Array  # one for each parameter, in float64
    log_uniforms: Array
    rows: Array
    pre: Array  # [units, padded rows]: every unit before its activation
    # These two are [2, padded rows]. One side holds the current state and the other the
    # proposal's, so accepting swaps the sides and copies nothing.
    node: Array  # the visited unit before its activation
    log_probs: Array  # each row's log-likelihood
    accepted: Array
    log_ratios: Array
    log_likelihood: Array
