"""Random numbers that depend only on the seed and on what they are for.

Nothing is drawn from a running generator, so results do not depend on how members are grouped
or on where a run was interrupted.
"""

import zlib

import numpy as np
import torch


def derive(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """The generator for one purpose at one position, such as (chain, sweep)."""
    key = (zlib.crc32(purpose.encode()), *position)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def derive_on(device: torch.device, seed: int, purpose: str, *position: int) -> torch.Generator:
    """The same for noise that is too plentiful to make on the host. It differs by device."""
    return torch.Generator(device).manual_seed(
        int(derive(seed, purpose, *position).integers(2**63))
    )
