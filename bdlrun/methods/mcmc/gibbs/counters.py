"""Random numbers from counters, for all chains at once and on any CUDA device.

Value i of a stream is SplitMix64's mix (Steele, Lea and Flood 2014) of its key plus i steps. A key
follows from the seed, a purpose and a position, so nothing is carried from one call to the next.
"""

import torch
from torch import Tensor

from bdlrun.core.randomness import derive

# The unsigned constants, as the int64 with the same bits.
_STEP, _FIRST, _SECOND = (
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def mix(values: Tensor) -> Tensor:
    values = (values ^ _shifted(values, 30)) * _FIRST
    values = (values ^ _shifted(values, 27)) * _SECOND
    return values ^ _shifted(values, 31)


def _shifted(values: Tensor, bits: int) -> Tensor:
    return (values >> bits) & ((1 << (64 - bits)) - 1)


class Streams:
    """One for each chain."""

    def __init__(self, seed: int, purpose: str, chains: int, device: torch.device) -> None:
        keys = [int(derive(seed, purpose, chain).integers(2**63)) for chain in range(chains)]
        self._keys = torch.tensor(keys, device=device)[:, None]

    def uniform(self, position: int, count: int) -> Tensor:
        """`[chains, count]` in float64, strictly between 0 and 1."""
        steps = torch.arange(count, device=self._keys.device) * _STEP
        bits = mix(mix(mix(self._keys + position)) + steps)
        return (_shifted(bits, 12).double() + 0.5) * 2.0**-52
