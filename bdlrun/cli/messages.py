"""The library's notices and warnings, on standard error."""

import logging
import sys


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)  # above the bar, if there is one


def show_messages() -> None:
    """Prints what the library logs. It may be called again, as each job of a sweep does."""
    logger = logging.getLogger("bdlrun")
    if not any(isinstance(handler, _Messages) for handler in logger.handlers):
        logger.addHandler(_Messages(logging.INFO))
    logger.setLevel(logging.INFO)
    logger.propagate = False
