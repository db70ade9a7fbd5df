"""The training rows, as a problem takes them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bdlrun.core.related_rows import leaving_rows
from bdlrun.core.streams import Stream
from bdlrun.errors import UsageError

if TYPE_CHECKING:  # tables of results read this file, and do without torch
    from bdlrun.core.network.named_inputs import Parts


def as_numbers(values: Any, name: str) -> np.ndarray:
    """From an array, a list or a data frame."""
    array = np.asarray(values)
    if array.dtype == object:  # as of a frame with columns of several types
        with suppress(TypeError, ValueError):
            array = array.astype(float)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise UsageError(
            f"The {name} must be a tensor or an array of numbers, with a row for each."
        )
    return array


def as_row_weights(values: Any, rows: int, name: str = "row_weights") -> np.ndarray:
    weights = as_numbers(values.detach().cpu() if hasattr(values, "cpu") else values, name)
    if weights.shape not in ((rows,), (rows, 1)):
        raise UsageError(
            f"{name} has the shape {list(weights.shape)}, and there are {rows:,} rows. Give one "
            "weight for each row."
        )
    weights = weights.reshape(rows).astype(float)
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise UsageError(
            f"{name} has {weights[bad[0]]:g} for row {bad[0]} (counting from 0). A weight cannot "
            "be negative or missing. Correct it, or give 0 to leave the row out."
        )
    return weights


@dataclass(frozen=True)
class Rows:
    inputs: np.ndarray | Stream
    # Class indices or values, as the network is to predict them.
    targets: np.ndarray
    # From some of the `inputs` to what the network sees. A large set of pictures stays in bytes.
    scaled: Callable[[np.ndarray], np.ndarray] = np.array
    # The mean and the deviation that `scaled` takes out of bytes, for kernels that read those.
    byte_scaling: tuple[np.ndarray, np.ndarray] | None = None
    # Rows of one group are never parted, and the latest times are the first to be held out.
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    # Each row's factor in the log-likelihood. None is 1 for all.
    weights: np.ndarray | None = None
    # What the inputs are packed from, if they are several.
    parts: "Parts" = ()

    @property
    def target_count(self) -> int:
        return self.targets[0].size

    @property
    def are_augmented(self) -> bool:
        return isinstance(self.inputs, Stream) and self.inputs.reader.is_random

    def held_out(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of about `count` rows to hold out, and of the others, both sorted.

        They are chosen as the test rows were, unless all rows belong together.
        """
        leaves = np.zeros(len(self.inputs), bool)
        if count and (self.groups is not None or self.times is not None):
            leaves = leaving_rows(self.groups, self.times, count, random)
        if not leaves.any():
            leaves[random.permutation(len(leaves))[:count]] = True
        return np.flatnonzero(leaves), np.flatnonzero(~leaves)
