"""The predictions that a run is judged against."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
    # For quantities whose mixture is known: tables of `metrics.mixtures`, in the network's unit.
    cdfs: np.ndarray | None = None
    # In that form too, if there is one.
    chains: ChainValues | None = None
    # Sentences that belong under any score against this reference.
    notes: tuple[str, ...] = ()

    def arrays(self) -> dict[str, np.ndarray]:
        """As `reference.npz` holds them."""
        arrays = {"values": self.values} | ({} if self.cdfs is None else {"cdfs": self.cdfs})
        if self.chains:
            arrays |= {"chains": self.chains.values, "stride": np.array([self.chains.stride])}
        return arrays

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, Any], **about: Any) -> "Reference":
        chains = None
        if "chains" in arrays:
            chains = ChainValues(np.asarray(arrays["chains"]), int(arrays["stride"][0]))
        return cls(values=arrays["values"], cdfs=arrays.get("cdfs"), chains=chains, **about)
