"""The training rows, as a problem takes them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bdlrun.core.related_rows import leaving_rows
from bdlrun.errors import UsageError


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


@dataclass(frozen=True)
class Rows:
    inputs: np.ndarray
    # Class indices or values, as the network is to predict them.
    targets: np.ndarray
    # From some of the `inputs` to what the network sees. A large set of pictures stays in bytes.
    scaled: Callable[[np.ndarray], np.ndarray] = np.array
    # The mean and the deviation that `scaled` takes out of bytes, for kernels that read those.
    byte_scaling: tuple[np.ndarray, np.ndarray] | None = None
    # Rows of one group are never parted, and the latest times are the first to be held out.
    groups: np.ndarray | None = None
    times: np.ndarray | None = None

    @property
    def target_count(self) -> int:
        return self.targets[0].size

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
