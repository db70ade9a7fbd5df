"""The time that numba spends on compiling or loading kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

from numba.core.event import install_timer


@contextmanager
def compiling_times() -> Iterator[list[float]]:
    """Yields a list, which holds those seconds when the block has ended."""
    seconds: list[float] = []
    with install_timer("numba:compiler_lock", seconds.append):
        yield seconds
