"""Getting a file into the data folder: whole and verified, or not at all."""

import logging
import os
import sys
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bdlrun.data.provenance import digest, upstream_checksum
from bdlrun.errors import UsageError

CONNECT_SECONDS = 5.0
STALL_SECONDS = 30.0
ATTEMPTS = 3
RETRY_PAUSE_SECONDS = 1.0

_log = logging.getLogger(__name__)


class MissingDataError(UsageError):
    """A file is not in the data folder and could not be downloaded."""


class _AttemptError(Exception):
    def __init__(self, reason: str, *, worth_retrying: bool = True) -> None:
        super().__init__(reason)
        self.worth_retrying = worth_retrying


@dataclass(frozen=True)
class RemoteFile:
    # Relative to the data folder, and the key in checksums.txt.
    name: str
    mirrors: tuple[str, ...]

    def path(self, data_dir: Path) -> Path:
        """Where the file is, after downloading it if it was not there."""
        path = data_dir / self.name
        if path.is_file():
            return path
        if os.environ.get("BDLRUN_OFFLINE", "0") not in ("", "0"):
            raise self._missing(path, "BDLRUN_OFFLINE forbids downloading it")
        try:
            with locked(path):
                # Another job may have finished it while this one waited.
                if not path.is_file():
                    self._download(path)
        except OSError as error:
            raise self._missing(path, f"it cannot be written there ({error})") from error
        return path

    def fetch(self, data_dir: Path) -> list[Path]:
        return [self.path(data_dir)]

    def _download(self, path: Path) -> None:
        failures = []
        for url in self.mirrors:
            try:
                return _download_with_retries(url, path, upstream_checksum(self.name))
            except _AttemptError as failure:
                failures.append(str(failure))
        raise self._missing(path, f"the download failed ({'; '.join(dict.fromkeys(failures))})")

    def _missing(self, path: Path, cause: str) -> MissingDataError:
        return MissingDataError(
            f"{path.name} is not in {path.parent}, and {cause}. Get it from "
            f"{' or '.join(self.mirrors)} and put it in that folder under that name, or set "
            "data_dir to a folder that has it."
        )


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other threads and processes from making `path` at the same time."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        yield


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A name to write to, which becomes `path` only on success. The caller holds a lock."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _download_with_retries(url: str, path: Path, checksum: str | None) -> None:
    _log.info("Downloading %s", url)
    for attempt in range(1, ATTEMPTS + 1):
        try:
            with staged(path) as partial:
                _transfer(url, partial, path.name)
                _verify(partial, path.suffix, checksum)
            return
        except _AttemptError as failure:
            if attempt == ATTEMPTS or not failure.worth_retrying:
                raise
            _log.info("Trying %s again: %s", url, failure)
            time.sleep(RETRY_PAUSE_SECONDS * attempt)


def _transfer(url: str, destination: Path, label: str) -> None:
    import pooch
    import requests
    from tqdm import tqdm
    from urllib3.exceptions import MaxRetryError

    hidden = not sys.stderr.isatty()
    with tqdm(total=1, desc=label, unit="B", unit_scale=True, leave=False, disable=hidden) as bar:
        download = pooch.HTTPDownloader(
            progressbar=False if hidden else bar,
            chunk_size=1 << 16,
            timeout=(CONNECT_SECONDS, STALL_SECONDS),
        )
        try:
            download(url, str(destination), None)
        except requests.HTTPError as error:
            status = error.response.status_code
            passing = status >= 500 or status in (408, 429)
            raise _AttemptError(f"HTTP status {status}", worth_retrying=passing) from error
        except requests.RequestException as error:
            # This cause means that no connection was made. Retrying would only slow the message.
            if error.args and isinstance(error.args[0], MaxRetryError):
                raise _AttemptError("no connection", worth_retrying=False) from error
            raise _AttemptError("the transfer stalled or broke off") from error


def _verify(path: Path, suffix: str, checksum: str | None) -> None:
    if checksum is not None:
        algorithm, expected = checksum.split(":")
        if digest(path, algorithm) != expected:
            raise _AttemptError("what arrived has the wrong checksum")
        return
    # With no checksum, at least keep a proxy's error page from taking the file's name.
    with path.open("rb") as stream:
        is_page_or_empty = stream.read(512).lstrip()[:1] in (b"<", b"")
    if is_page_or_empty or (suffix == ".npz" and not zipfile.is_zipfile(path)):
        raise _AttemptError(f"what arrived is not a {suffix} file")
