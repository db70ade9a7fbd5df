"""Leaving out of a run's seconds the time that numba spends on compiling or loading kernels."""

from contextlib import AbstractContextManager, ExitStack

from numba.core.event import Event, Listener, install_listener

from bdlrun.core.devices import uncounted


class _Uncounting(Listener):
    """Holds an `uncounted` block open for as long as numba holds its compiler lock."""

    def __init__(self) -> None:
        self._open: list[ExitStack] = []

    def on_start(self, event: Event) -> None:
        self._open.append(block := ExitStack())
        block.enter_context(uncounted())

    def on_end(self, event: Event) -> None:
        self._open.pop().close()


def compiling_uncounted() -> AbstractContextManager[object]:
    return install_listener("numba:compiler_lock", _Uncounting())
