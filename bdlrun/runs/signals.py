"""Holding a signal back until the state has been saved."""

import logging
import signal
import threading
from types import FrameType
from typing import Any, Self

from bdlrun.errors import StoppedError

log = logging.getLogger(__name__)

# Slurm warns with the user signals: submitit asks for the second, job scripts often the first.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")


class DeferredSignals:
    def __init__(self) -> None:
        self.pending: list[int] = []
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def deliver(self) -> None:
        """Do what the signals would have done. A launcher's handler may requeue, or carry on."""
        while self.pending:
            number = self.pending.pop(0)
            handler = self._handlers[number]
            if not callable(handler):
                raise StoppedError(
                    f"Stopped by {signal.Signals(number).name} after a checkpoint. "
                    "The same command resumes the run.",
                    number,
                )
            handler(number, None)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            if number in self.pending:
                raise KeyboardInterrupt
            log.warning("Stopping when this step is saved. Press Ctrl-C again to stop at once.")
        self.pending.append(number)
