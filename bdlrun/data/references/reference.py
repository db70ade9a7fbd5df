"""The predictions that a run is judged against."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

UNKNOWN_ERROR = "The reference's own error is unknown, since its chains are not at hand."


class ChainValues(NamedTuple):
    """What independent chains predict for some test rows, in the unit that the network sees."""

    # The shape is `[chains, rows, ...]`.
    values: np.ndarray
    # The rows are every `stride`-th test row.
    stride: int


@dataclass(frozen=True, kw_only=True)
class Reference:
    """Predictions for the first `len(values)` test rows, in the dataset's own order.

    `values` holds class probabilities `[rows, classes]`, or predictive samples `[rows, samples]`
    in the target's units.
    """

    label: str
    # This changes whenever the predictions would, and goes into the identity of a run.
    identity: str
    values: np.ndarray
    # What is known of the reference's own error, by metric name.
    quality: dict[str, float] = field(default_factory=dict)
    # A regression whose mixtures are known has their tables here, as in `metrics.mixtures`.
    cdfs: np.ndarray | None = None
    # The separate chains' predictions. They are tables too, if there are `cdfs`.
    chains: ChainValues | None = None
    # These sentences belong under any score against this reference.
    notes: tuple[str, ...] = ()

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the content of `reference.npz`."""
        arrays = {"values": self.values} | ({} if self.cdfs is None else {"cdfs": self.cdfs})
        if self.chains:
            arrays |= {"chains": self.chains.values, "stride": np.array([self.chains.stride])}
        return arrays

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, Any], **about: Any) -> "Reference":
        """Reverses `arrays`. The keywords give the fields that are no arrays."""
        chains = None
        if "chains" in arrays:
            chains = ChainValues(np.asarray(arrays["chains"]), int(arrays["stride"][0]))
        return cls(values=arrays["values"], cdfs=arrays.get("cdfs"), chains=chains, **about)
