"""Random numbers that depend only on the seed and on what they are for.

Nothing is drawn from a running generator, so results do not depend on how members are grouped
or on where a run was interrupted.
"""

import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """For a user's code, which draws from the global generators. They are put back afterwards."""
    before = torch.get_rng_state(), np.random.get_state(), random.getstate()  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
    # Each from another seed, since all three are the same algorithm.
    np.random.seed([seed, 1])  # noqa: NPY002
    random.seed(f"{seed}")
    try:
        yield
    finally:
        torch.set_rng_state(before[0])
        np.random.set_state(before[1])  # noqa: NPY002
        random.setstate(before[2])


def global_generators() -> bytes:
    """Their states, to tell whether anything was drawn."""
    of_numpy = np.random.get_state()  # noqa: NPY002
    return pickle.dumps((torch.get_rng_state().numpy(), of_numpy, random.getstate()))
