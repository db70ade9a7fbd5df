"""A user's values as arrays, and the training rows as a problem takes them."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bdlrun.core.randomness import random_subset
from bdlrun.core.related_rows import leaving_rows
from bdlrun.core.streams import Stream
from bdlrun.errors import UsageError

if TYPE_CHECKING:  # tables of results read this file, and do without torch
    from torch import Tensor

    from bdlrun.core.network.named_inputs import Parts

_VALUES_FOR_A_PROBE = 2_000_000


def is_frame(values: Any) -> bool:
    """Whether it is a data frame. Asking pandas would mean importing it."""
    return hasattr(values, "columns") and hasattr(values, "iloc")


def column_names(values: Any) -> tuple[str, ...]:
    """Gives the names of a data frame's columns. Anything else has none."""
    return tuple(map(str, getattr(values, "columns", ())))


def are_one_hot(targets: np.ndarray) -> bool:
    is_matrix = targets.ndim == 2 and targets.dtype.kind in "biuf"
    return bool(is_matrix and np.isin(targets, (0, 1)).all() and (targets.sum(1) == 1).all())


def as_array(values: Any, name: str) -> np.ndarray:
    """Converts an array, a tensor on any device, a pandas object or nested lists."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        # NumPy lacks bfloat16.
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
        return np.asarray(values.numpy())
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UsageError(f"The rows of {name} differ in length. Give them one shape.") from error
    # pandas hands out text, and columns of mixed types, as Python objects.
    if array.dtype == object and all(
        isinstance(item, str | Real | np.bool_) for item in array.flat
    ):
        return np.array(array.tolist())
    return array


def require_finite(
    array: np.ndarray, name: str, first_row: int = 0, may_have_gaps: bool = False
) -> None:
    """With `may_have_gaps`, NaN passes, as a target that is left out."""
    if array.dtype.kind != "f":
        return
    # Networks compute in float32, where a larger number would be infinite.
    fits = np.abs(array) <= np.finfo(np.float32).max
    if may_have_gaps:
        fits |= np.isnan(array)
    bad_rows = np.flatnonzero(~fits.all(axis=tuple(range(1, fits.ndim))))
    if bad_rows.size:
        value = array[~fits].flat[0]
        raise UsageError(
            f"{name} has {value} in row {first_row + bad_rows[0]} (counting from 0; rows affected: "
            f"{bad_rows.size}). Remove those rows, or fill in finite values."
        )


def as_numbers(values: Any, name: str) -> np.ndarray:
    """Converts as `as_array` does, and refuses all but numbers."""
    array = as_array(values, f"the {name}")
    if array.dtype == object:  # as of a frame with columns of several types
        with suppress(TypeError, ValueError):
            array = array.astype(float)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise UsageError(
            f"The {name} must be a tensor or an array of numbers, with its rows first."
        )
    return array


def as_row_weights(values: Any, rows: int, name: str = "row_weights") -> np.ndarray:
    weights = as_numbers(values, name)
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


class PaddedRow(NamedTuple):
    """One row's inputs as a batch of one: as it is collated alone, and as bdlrun holds it."""

    alone: "dict[str | int, Tensor]"
    padded: "dict[str | int, Tensor]"


@dataclass(frozen=True)
class Rows:
    inputs: np.ndarray | Stream
    # Class indices or values, as the network is to predict them.
    targets: np.ndarray
    # Turns some of the `inputs` into what the network sees, so that pictures can stay bytes.
    scaled: Callable[[np.ndarray], np.ndarray] = np.array
    # The mean and the deviation that `scaled` takes out of bytes, for kernels that read those.
    byte_scaling: tuple[np.ndarray, np.ndarray] | None = None
    # Rows of one group are never parted, and the latest times are the first to be held out.
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    # Each row's factor in the log-likelihood. None is 1 for all.
    weights: np.ndarray | None = None
    # What else is known of each row, such as its `event`. See `likelihoods/facts.py`.
    facts: dict[str, np.ndarray] = field(default_factory=dict)
    # If a row has several inputs, they are packed into one vector, and this says how.
    parts: "Parts" = ()
    # A few training and test rows that a loader has padded, on which the module is to be checked.
    padded: tuple[PaddedRow, ...] = ()
    # If the target has a value for each pixel, token or step, this is their shape in one row. The
    # `targets` are then `[rows, elements]`, with -100 or NaN for those that are left out.
    element_shape: tuple[int, ...] = ()

    @property
    def target_count(self) -> int:
        """The number of targets in a row, or in each of its elements."""
        return self.targets[0].size // math.prod(self.element_shape)

    def facts_of(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: values[rows] for name, values in self.facts.items()}

    def with_elements(self, shape: tuple[int, ...]) -> "Rows":
        return replace(
            self, targets=self.targets.reshape(len(self.targets), -1), element_shape=shape
        )

    @property
    def are_augmented(self) -> bool:
        return isinstance(self.inputs, Stream) and self.inputs.reader.is_random

    def example(self, count: int) -> np.ndarray:
        """Gives so many inputs as the network sees them, from all over rows that may be sorted."""
        return self.scaled(self.inputs[random_subset(len(self.inputs), count)])

    def example_for_a_probe(self) -> np.ndarray:
        """Gives enough of the inputs to describe their range. Stored digests depend on which."""
        return self.scaled(self.inputs[:: max(1, self.inputs.size // _VALUES_FOR_A_PROBE)])

    def held_out(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Gives the sorted numbers of about `count` rows to hold out, and those of the others.

        They are chosen as the test rows were, unless all rows belong together.
        """
        leaves = np.zeros(len(self.inputs), bool)
        if count and (self.groups is not None or self.times is not None):
            leaves = leaving_rows(self.groups, self.times, count, random)
        if not leaves.any():
            leaves[random.permutation(len(leaves))[:count]] = True
        return np.flatnonzero(leaves), np.flatnonzero(~leaves)
