"""Writing a file so that it is either whole or untouched."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bdlrun.errors import StorageError

_REMEDIES: dict[int | None, str] = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space",
    errno.EFBIG: "Raise the limit on a file's size, or choose another disk,",
}
# The error numbers that mean that a place cannot be written to.
UNWRITABLE = (*_REMEDIES, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Reports a failure to write inside the block as one message, with a remedy."""
    try:
        yield
    except OSError as error:
        raise cannot_write(path, error) from error


def cannot_write(path: Path, error: OSError) -> StorageError:
    remedy = _REMEDIES.get(error.errno, "Make the folder writable, or choose another,")
    return StorageError(
        f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
        f"{remedy} and give the same command again."
    )
