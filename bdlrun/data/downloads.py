"""Getting a file into the data folder: whole and verified, or not at all."""

import logging
import os
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bdlrun.data.provenance import digest, upstream_checksum
from bdlrun.errors import UsageError

# A mirror that does not answer in this time is passed over, so that a missing network shows soon.
CONNECT_SECONDS = 5.0
# A transfer has stalled if no byte arrives for so long.
STALL_SECONDS = 30.0
# A mirror is tried so many times in all, if its failure may be temporary.
ATTEMPTS = 3

_log = logging.getLogger(__name__)


class MissingDataError(UsageError):
    """A file is not in the data folder and could not be downloaded."""


class _PermanentError(Exception):
    """A failure of a mirror that another attempt would not mend."""


class _TransientError(ValueError):
    """A failure that another attempt may mend. Pooch makes one after a `ValueError`."""


@dataclass(frozen=True)
class RemoteFile:
    """A file of the data folder, and the addresses that it can be downloaded from."""

    # Its path relative to the data folder, which is also its key in checksums.txt.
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
        import pooch

        pooch.get_logger().setLevel(logging.WARNING)
        # We check the bytes ourselves, since pooch does not know git's hash.
        download = partial(_transfer, name=self.name)
        failures = []
        for url in self.mirrors:
            _log.info("Downloading %s", url)
            source = pooch.Pooch(path.parent, "", {path.name: None}, {path.name: url}, ATTEMPTS - 1)
            try:
                source.fetch(path.name, downloader=download)
                return
            except (_PermanentError, _TransientError) as failure:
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


def _transfer(url: str, destination: str, source: Any, name: str) -> None:
    """Makes one attempt, as a downloader of pooch. `destination` is pooch's temporary file."""
    import pooch
    import requests
    from tqdm import tqdm
    from urllib3.exceptions import MaxRetryError

    path = Path(destination)
    # Only its owner can read pooch's temporary file. A new one gets the user's usual permissions.
    path.unlink()
    hidden = not sys.stderr.isatty()
    with tqdm(
        total=1, desc=Path(name).name, unit="B", unit_scale=True, leave=False, disable=hidden
    ) as bar:
        download = pooch.HTTPDownloader(
            progressbar=False if hidden else bar,
            chunk_size=1 << 16,
            timeout=(CONNECT_SECONDS, STALL_SECONDS),
        )
        try:
            download(url, destination, None)
        except requests.HTTPError as error:
            status = error.response.status_code
            is_transient = status >= 500 or status in (408, 429)
            raise (_TransientError if is_transient else _PermanentError)(
                f"HTTP status {status}"
            ) from error
        except requests.RequestException as error:
            # This cause means that no connection was made.
            if error.args and isinstance(error.args[0], MaxRetryError):
                raise _PermanentError("no connection") from error
            raise _TransientError("the transfer stalled or broke off") from error
    _check(path, name)


def _check(path: Path, name: str) -> None:
    if checksum := upstream_checksum(name):
        algorithm, expected = checksum.split(":")
        if digest(path, algorithm) != expected:
            raise _TransientError("what arrived has the wrong checksum")
    else:  # at least keep a proxy's error page from taking the file's name
        with path.open("rb") as stream:
            is_page_or_empty = stream.read(512).lstrip()[:1] in (b"<", b"")
        if is_page_or_empty or (name.endswith(".npz") and not zipfile.is_zipfile(path)):
            raise _TransientError(f"what arrived is not a {Path(name).suffix} file")
