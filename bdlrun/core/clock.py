"""Time that a run spends on compiling and checking, which is no part of a method's cost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_totals: list[list[float]] = []


@contextmanager
def collecting_uncounted(seconds: list[float]) -> Iterator[None]:
    """Adds to the list the length of each `uncounted` block inside."""
    _totals.append(seconds)
    try:
        yield
    finally:
        _totals.pop()


@contextmanager
def uncounted() -> Iterator[None]:
    started = time.perf_counter()
    try:
        with collecting_uncounted([]):  # so that a block within a block counts once
            yield
    finally:
        if _totals:
            _totals[-1].append(time.perf_counter() - started)
