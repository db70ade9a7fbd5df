"""Random numbers that depend only on the seed and on what they are for.

Nothing is drawn from a running generator, so results do not depend on how members are grouped
or on where a run was interrupted.
"""

import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # the readers of tables use this file, and do without torch
    import torch


def derive(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """The generator for one purpose at one position, such as (chain, sweep)."""
    key = (zlib.crc32(purpose.encode()), *position)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def random_subset(rows: int, most: int) -> np.ndarray:
    """The sorted numbers of at most so many of the rows, which are the same in every run.

    A stride would see only one kind of row where kinds take turns, as pairs or weekdays do.
    """
    if rows <= most:
        return np.arange(rows)
    return np.sort(derive(0, "subset").choice(rows, most, replace=False))


def derive_on(device: "torch.device", seed: int, purpose: str, *position: int) -> "torch.Generator":
    """As `derive`, but a torch generator on the device. Its numbers differ between devices."""
    import torch

    device_seed = int(derive(seed, purpose, *position).integers(2**63))
    return torch.Generator(device).manual_seed(device_seed)


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Seeds the global generators, which a user's code draws from, and then restores them."""
    import torch

    torch_state, numpy_state, python_state = _global_states()
    # All three use the same algorithm, so each gets a different seed.
    torch.default_generator.manual_seed(seed)
    np.random.seed([seed, 1])  # noqa: NPY002
    random.seed(f"{seed}")
    try:
        yield
    finally:
        torch.set_rng_state(torch.from_numpy(torch_state))
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


def global_generators() -> bytes:
    """The states of the global generators, which change if anything is drawn from them."""
    return pickle.dumps(_global_states())


def _global_states() -> tuple[np.ndarray, Any, Any]:
    import torch

    return torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()  # noqa: NPY002
