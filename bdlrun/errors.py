"""Failures that are reported as one message, without a traceback."""


class BdlrunError(Exception):
    """A failure whose message names the cause and the remedy."""

    exit_status = 1


class UsageError(BdlrunError):
    """A mistake in the command, the settings or an input file."""

    exit_status = 2


class BusyError(UsageError):
    """Another process holds a run's folder."""


class DamagedError(UsageError):
    """A file that a run stored is missing or cannot be read."""


class NonFiniteError(BdlrunError):
    """A computation overflowed, so that anything derived from it would be wrong."""


class StorageError(BdlrunError):
    """A file could not be written."""


class InferenceWarning(UserWarning):
    """The draws of `bdlrun.sample` may not represent the posterior."""


class StoppedError(BdlrunError):
    """A signal ended the run, after a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def described(error: Exception) -> str:
    """The error's message, after the name of its type if it is not one of bdlrun's."""
    return str(error) if isinstance(error, BdlrunError) else f"{type(error).__name__}: {error}"
