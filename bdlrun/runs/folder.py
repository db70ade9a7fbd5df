"""Claiming a run's folder: one process at a time, and never for other settings."""

import logging
import shlex
import shutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, FileLock, Timeout

from bdlrun.core.atomic_files import cannot_write, write_atomically
from bdlrun.errors import BusyError, StoppedError, StorageError, UsageError
from bdlrun.runs.files import read_json, read_record, read_settings, read_versioned, write_json
from bdlrun.runs.identity import Identity, differences
from bdlrun.settings.config import code_named_by, objects_needed

log = logging.getLogger(__name__)

_LOCK = ".lock"
# A run writes these. Starting afresh removes them, and nothing that the user put beside them.
_OWN_FILES = (
    *("metrics.json", "predictions.npz", "reference.npz", "config.yaml", "run.log", "report.html"),
    *("curve.csv", "acceptance.csv", "blocks.csv", "chains.csv", "trace.csv", "chain_length.csv"),
    *("split.csv", "preparation.json"),
)
_OWN_FOLDERS = ("checkpoint", "posterior", "figures")
# If these differ between two attempts, sums are taken in another order and round otherwise.
_KEYS_OF_ROUNDING = ("device", "threads", "execution")


def resume_command(folder: Path) -> str:
    """Returns the command that resumes the run, or the call if it was made in Python."""
    try:
        settings = read_settings(folder)
    except UsageError:
        settings = {}
    names_code, objects = bool(code_named_by(settings)), objects_needed(settings)
    if not objects:
        return f"bdlrun resume {shlex.quote(str(folder))}" + (" --trust-code" if names_code else "")
    arguments = [repr(str(folder)), *(f"{name}={name}" for name in objects)]
    return f"bdlrun.resume({', '.join(arguments)}{', trust_code=True' if names_code else ''})"


class RunFolder:
    """The folder in which the run with this record belongs.

    Args:
        path: The folder, which need not exist yet.
        record: The content of the run's `run.json`.
        option: The key or flag with which the user names the folder, for messages.
        switch: The key or flag with which the user empties it, for messages.
    """

    def __init__(
        self,
        path: Path,
        record: dict[str, Any],
        option: str = "run_dir",
        switch: str = "restart=true",
    ) -> None:
        self.path, self.record, self._option, self._switch = path, record, option, switch
        self._may_differ: set[str] = set()

    @classmethod
    def stored(cls, path: Path, record: dict[str, Any], changes: Identity) -> "RunFolder":
        """Returns the folder of a stopped run, which goes on with `changes` to its identity."""
        folder = cls(path, record | {"identity": record["identity"] | changes})
        folder._may_differ = set(changes)
        return folder

    def holds_a_run(self) -> bool:
        """Whether any run has been begun here, with these settings or with others."""
        return (self.path / "run.json").exists()

    def is_finished(self) -> bool:
        """Whether this run has finished here. A folder that holds anything else is refused."""
        earlier = self._earlier_record()
        return earlier is not None and earlier["status"] == "finished"

    @contextmanager
    def claimed(self, wait: bool = False) -> Iterator[None]:
        """Holds the folder's lock. The system frees it when the process ends, however it ends."""
        if not self.holds_a_run():
            self._require_empty()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._acquire_lock(wait)
        except OSError as error:
            raise UsageError(
                f"Cannot use {self.path} for the run: {error.strerror}. Set {self._option} to a "
                "folder that can be written to."
            ) from error
        try:
            self._remove_partial_files()
            yield
        finally:
            lock.release()

    def _acquire_lock(self, wait: bool) -> BaseFileLock:
        lock = FileLock(self.path / _LOCK)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            if not wait:
                raise BusyError(
                    f"Another process is working on {self.path}. Wait for it, stop it, or "
                    f"choose another {self._option}."
                ) from None
            log.info("Waiting for another process to finish %s.", self.path)
            lock.acquire()
        return lock

    @contextmanager
    def recording(self, attempt: dict[str, Any]) -> Iterator[None]:
        """Records the attempt, and keeps the log and the status, whatever happens inside."""
        attempts = (self._earlier_record() or self.record)["attempts"]
        self.update(status="running", attempts=[*attempts, attempt])
        with _logging_to(self.path / "run.log") as log_file:
            if attempts and any(attempts[-1][key] != attempt[key] for key in _KEYS_OF_ROUNDING):
                log.warning(
                    "The device, threads or execution differ from the last attempt, so the result "
                    "will not have the very bits of an unbroken run."
                )
            try:
                yield
            except BaseException as error:
                stopped = isinstance(error, StoppedError | KeyboardInterrupt | SystemExit)
                with suppress(StorageError, OSError):
                    if not stopped:
                        log_file.stream.write(traceback.format_exc())
                    self.update(status="interrupted" if stopped else "failed", error=str(error))
                raise

    def write_settings(self, settings: dict[str, Any]) -> None:
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", text)

    def update(self, **changes: Any) -> None:
        """Changes the record, and writes it."""
        self.record |= changes
        write_json(self.path / "run.json", self.record)

    def _require_empty(self) -> None:
        names = (path.name for path in self.path.glob("*"))
        has_files = self.path.is_file() or any(not name.startswith(".") for name in names)
        # The files may be those of a run that another process has begun a moment ago.
        if has_files and not self.holds_a_run():
            raise UsageError(
                f"{self.path} is not empty and holds no run. Choose another {self._option}."
            )

    def _earlier_record(self) -> dict[str, Any] | None:
        """Returns the record that an earlier attempt at this same run left, if there is one."""
        if not self.holds_a_run():
            self._require_empty()
            return None
        earlier = read_record(self.path)
        if not earlier["identity"]:
            raise UsageError(f"{self.path} was stopped while being emptied. Add {self._switch}.")
        ours = self.record["identity"]
        theirs = earlier["identity"] | {key: ours[key] for key in self._may_differ}
        if changes := differences(theirs, ours):
            remedy = f"Choose another {self._option}, or add {self._switch} to delete that run."
            if "pooled_from" not in theirs:
                action = "show" if earlier["status"] == "finished" else "go on with"
                remedy += f" To {action} it as it is: {resume_command(self.path)}"
            lines = "\n  ".join(changes)
            raise UsageError(
                f"{self.path} holds a run that differs from this one:\n  {lines}\n{remedy}"
            )
        return earlier

    def _remove_partial_files(self) -> None:
        for folder in (self.path, *(self.path / name for name in _OWN_FOLDERS)):
            for path in folder.glob(".*.partial"):
                path.unlink()

    def clear(self) -> None:
        """Deletes the run that is there. The folder must be claimed."""
        if not self.holds_a_run():
            return
        try:
            read_json(self.path / "run.json")
        except UsageError:
            tables = []  # The record is damaged, and a restart is the remedy for that.
        else:  # This refuses a `run.json` that another program wrote.
            tables = read_versioned(self.path / "run.json").get("tables", [])
        # The folder has no identity while it is emptied, so that a crash leaves nothing to resume.
        write_json(self.path / "run.json", self.record | {"status": "failed", "identity": {}})
        for name in _OWN_FOLDERS:
            if (self.path / name).exists():
                shutil.rmtree(self.path / name)
        for name in (*_OWN_FILES, *(Path(f"{table}.csv").name for table in tables)):
            (self.path / name).unlink(missing_ok=True)
        self.update()


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the next checkpoint, not with a traceback for each line."""


@contextmanager
def _logging_to(path: Path) -> Iterator[Any]:
    """Copies all of bdlrun's log to the file, and yields the handler that does so."""
    try:
        handler = _LogFile(path, encoding="utf-8")
    except OSError as error:
        raise cannot_write(path, error) from error
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("bdlrun")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield handler
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()
