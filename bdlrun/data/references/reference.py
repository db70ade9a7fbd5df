"""The predictions that a run is judged against."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

UNKNOWN_ERROR = "The reference's own error is unknown, since its chains are not at hand."


class ChainValues(NamedTuple):
    """What independent chains predict, `[chains, rows, ...]`, in the unit that the network sees."""

    values: np.ndarray
    # From one of these test rows to the next.
    stride: int


@dataclass(frozen=True, kw_only=True)
class Reference:
    """Predictions for the first `len(values)` test rows, in the dataset's own order.

    `values` holds class probabilities `[rows, classes]`, or predictive samples `[rows, samples]`
    in the target's units.
    """

    label: str
    # Changes whenever the predictions would, and goes into the identity of a run.
    identity: str
    values: np.ndarray
    # What is known of the reference's own error, by metric name.
    quality: dict[str, float] = field(default_factory=dict)
    chains: ChainValues | None = None
    # Sentences that belong under any score against this reference.
    notes: tuple[str, ...] = ()
