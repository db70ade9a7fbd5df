"""Holding a signal back until the state has been saved."""

import logging
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from bdlrun.errors import StoppedError

log = logging.getLogger(__name__)

# Slurm warns with the user signals: submitit asks for the second, job scripts often the first.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
STOPPING = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def handling(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]
) -> Iterator[dict[int, Any]]:
    """Installs the handler for a while, and yields the earlier ones. An ignored signal stays so."""
    replaced = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                replaced[number] = signal.signal(number, handler)
    try:
        yield replaced
    finally:
        for number, earlier in replaced.items():
            signal.signal(number, earlier)


class DeferredSignals:
    """Collects the stopping signals while they are `held`, until the caller can `deliver` them."""

    def __init__(self) -> None:
        self.pending: list[int] = []
        self._handlers: dict[int, Any] = {}

    @contextmanager
    def held(self) -> Iterator[None]:
        with handling(STOPPING, self._note) as self._handlers:
            yield
        self.deliver()

    def deliver(self) -> None:
        """Does what the signals would have done. A launcher's handler may requeue, or carry on."""
        while self.pending:
            number = self.pending.pop(0)
            handler = self._handlers[number]
            if not callable(handler):
                raise StoppedError(
                    f"Stopped by {signal.Signals(number).name} after a checkpoint.",
                    number,
                )
            handler(number, None)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            if number in self.pending:
                raise KeyboardInterrupt
            log.warning("Stopping when this step is saved. Press Ctrl-C again to stop at once.")
        self.pending.append(number)
