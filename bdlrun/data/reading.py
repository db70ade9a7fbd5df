"""Opening data files, so that a bad one gives a message and never a traceback."""

import errno
import logging
import traceback
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bdlrun.core.user_code import is_users
from bdlrun.core.wording import counted, listed
from bdlrun.errors import BdlrunError, UsageError

log = logging.getLogger(__name__)

DOWNLOAD_AGAIN = "Delete it to have it downloaded again, or replace it with a good copy."

# These errors are the fault of the system, and not of a file's content.
_SYSTEM_FAULTS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EIO)


class ContentError(ValueError):
    """Says what is wrong with a file. `decoding` adds the file's name and a remedy."""


@contextmanager
def decoding(path: Path, remedy: str = DOWNLOAD_AGAIN) -> Iterator[None]:
    """Reports a `ContentError`, or a library's failure inside the block, as damage to `path`.

    Decoders raise errors of every class on bytes that they do not expect. So it is the place of
    an error that tells theirs from a bug of ours, which keeps its traceback.
    """
    try:
        yield
    except (BdlrunError, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _SYSTEM_FAULTS:
            raise UsageError(
                f"Working on {path} failed: {error}. Check permissions and free space."
            ) from error
        if not (isinstance(error, ContentError | OSError) or _is_from_a_library(error)):
            raise
        # A library's further paragraphs are advice for programmers.
        said = " ".join(str(error).strip().partition("\n\n")[0].split()).rstrip(".")
        cause = f"it lacks {said}" if isinstance(error, KeyError) else said
        raise UsageError(f"{path} is damaged or of the wrong kind: {cause}. {remedy}") from error


def _is_from_a_library(error: BaseException) -> bool:
    """Whether a library raised the error, or one that we then put in other words."""
    if error.__cause__ and error.__cause__.__traceback__ and _is_from_a_library(error.__cause__):
        return True
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    package, file = (str(frame.f_globals.get(name)) for name in ("__name__", "__file__"))
    return package.partition(".")[0] != "bdlrun" and not is_users(file)


def expect(holds: object, complaint: str) -> None:
    """Checks a file's content. It is for use inside `decoding`."""
    if not holds:
        raise ContentError(complaint)


def class_indices(labels: np.ndarray, rows: int, classes: int) -> np.ndarray:
    """Checks a built-in dataset's labels as `expect` does, and returns them as int64."""
    labels = np.ravel(labels)
    expect(rows > 0 and len(labels) == rows, f"it has {len(labels)} labels for {rows} rows")
    expect(np.isin(labels, range(classes)).all(), f"it has labels outside 0 to {classes - 1}")
    return labels.astype(np.int64)


def channels_first(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2))


def existing_file(given: str | Path) -> Path:
    path = Path(given).expanduser()
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise UsageError(f"{path.absolute()} {problem}. Give the path of a file.")
    return path


def files_below(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """Lists the files with these suffixes by name, but no hidden ones. Others get a warning."""
    visible = sorted(
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(p.startswith(".") for p in path.relative_to(folder).parts)
    )
    if others := [path.name for path in visible if path.suffix.lower() not in suffixes]:
        log.warning("Skipped %s of other kinds: %s.", counted(len(others), "file"), listed(others))
    return [path for path in visible if path.suffix.lower() in suffixes]


def read_arrays(path: Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Reads the arrays that an .npz file must have. It is for use inside `decoding`."""
    with _open_npz(path) as archive:
        names = list(names)
        missing = [name for name in names if name not in archive]
        expect(not missing, f"it lacks {', '.join(missing)}")
        return {name: np.asarray(archive[name]) for name in names}


def read_user_arrays(path: Path, wanted: Iterable[str]) -> dict[str, np.ndarray]:
    """Reads those of the wanted arrays that a user's file has. `X_train` counts as `x_train`."""
    with decoding(path, "Write it with numpy.savez."), _open_npz(path) as archive:
        stored = {name.lower(): name for name in archive} | {name: name for name in archive}
        return {name: _member(archive, stored[name], path) for name in wanted if name in stored}


def array_names(path: Path) -> str:
    with _open_npz(path) as archive:
        return ", ".join(archive) or "no arrays"


@contextmanager
def _open_npz(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    with path.open("rb") as stream:
        expect(zipfile.is_zipfile(stream), "it is not a whole .npz archive")
        with np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            yield archive


def _member(archive: np.lib.npyio.NpzFile, name: str, path: Path) -> np.ndarray:
    try:
        return np.asarray(archive[name])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise UsageError(
            f"{name} in {path} is an array of Python objects, and loading those can run code. "
            f"Save {name}.astype(float), or {name}.astype(str) for labels."
        ) from error
