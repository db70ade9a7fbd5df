"""Numbered checkpoints. The last two are kept, so that a damaged one can be passed over."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from bdlrun.core.atomic_files import write_atomically
from bdlrun.errors import DamagedError
from bdlrun.runs import serialise
from bdlrun.runs.files import write_json
from bdlrun.runs.formats import FORMAT_VERSION
from bdlrun.runs.formats.checkpoints import upgraded_checkpoint

log = logging.getLogger(__name__)


class Checkpoints:
    """`N.safetensors` holds a state. `N.json` is its seal, a checksum that is written after it."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoint"
        self._last_good: int | None = None

    def save(self, state: Any) -> None:
        number = max(self._numbers(), default=0) + 1
        content = serialise.to_bytes(state)
        write_atomically(self._path(number, "safetensors"), content)
        seal = {"format_version": FORMAT_VERSION, "sha256": hashlib.sha256(content).hexdigest()}
        write_json(self._path(number, "json"), seal)
        for old in set(self._numbers()) - {number, self._last_good}:
            self._path(old, "json").unlink(missing_ok=True)
            self._path(old, "safetensors").unlink(missing_ok=True)
        self._last_good = number

    def exist(self) -> bool:
        return bool(self._sealed())

    def load(self) -> Any | None:
        """Returns the newest intact state, as plain values, or None if nothing was ever saved."""
        sealed = self._sealed()
        for number in reversed(sealed):
            if intact := self._read_if_intact(number):
                content, version = intact
                self._last_good = number
                return upgraded_checkpoint(serialise.from_bytes(content, self.folder), version)
            log.warning("The checkpoint %s is damaged and is passed over.", self._path(number, "*"))
        if sealed:
            raise DamagedError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a backup, or "
                "start the run afresh with restart=true."
            )
        return None

    def _read_if_intact(self, number: int) -> tuple[bytes, int] | None:
        """Returns a checkpoint's content and the version of its format, if the seal matches."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            content = self._path(number, "safetensors").read_bytes()
            seal = json.loads(self._path(number, "json").read_bytes())
            if hashlib.sha256(content).hexdigest() == seal["sha256"]:
                return content, seal["format_version"]
        return None

    def _sealed(self) -> list[int]:
        return [number for number in self._numbers() if self._path(number, "json").exists()]

    def _numbers(self) -> list[int]:
        return sorted({int(path.stem) for path in self.folder.glob("*") if path.stem.isdigit()})

    def _path(self, number: int, suffix: str) -> Path:
        return self.folder / f"{number:06d}.{suffix}"
