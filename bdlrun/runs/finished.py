"""A finished run, read from its folder. Nothing heavy is imported, so that many load quickly."""

import math
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from zipfile import BadZipFile

import numpy as np

from bdlrun.core.large_arrays import read_npz
from bdlrun.core.remarks import Remark
from bdlrun.errors import UsageError
from bdlrun.runs.files import damaged, read_csv, read_json, read_record, read_settings
from bdlrun.runs.folder import resume_command
from bdlrun.runs.identity import is_own_reference
from bdlrun.settings import Config
from bdlrun.settings.schemas import config_from

if TYPE_CHECKING:
    from bdlrun.data.references.reference import Reference


@dataclass(frozen=True)
class FinishedRun:
    """What a finished run's files say."""

    folder: Path
    record: dict[str, Any]
    metrics: dict[str, float]

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Reads the run in `folder`."""
        folder = Path(folder).expanduser()
        record = read_record(folder)
        if record["status"] != "finished":
            raise UsageError(
                f"The run in {folder} has not finished: it is {record['status']}. "
                f"To go on with it: {resume_command(folder)}"
            )
        metrics = read_json(folder / "metrics.json")
        if not (isinstance(metrics, dict) and metrics and all(map(_is_finite, metrics.values()))):
            raise damaged(folder / "metrics.json", "it does not map names to numbers")
        return cls(folder, record, metrics)

    @property
    def is_pool(self) -> bool:
        return "pooled_from" in self.record["identity"]

    @property
    def has_own_reference(self) -> bool:
        """Whether the run was judged against our own HMC."""
        return is_own_reference(self.record["identity"]["reference"])

    @property
    def is_scored_by_samples(self) -> bool:
        """Whether `w1` and `w2` are between samples, whose noise makes them larger."""
        return is_by_samples(self.metrics)

    def remarks(self, level: str, source: str | None = None) -> list[Remark]:
        """Returns the remarks of the level `note` or `warning`, from one source or from all."""
        return [
            Remark(remark["code"], remark["text"])
            for remark in self.record["remarks"]
            if remark["level"] == level and source in (None, remark["source"])
        ]

    @property
    def reference_notes(self) -> list[str]:
        """The sentences that belong under any score against the run's reference."""
        return [text for code, text in self.remarks("note", "reference") if code == "caveat"]

    @property
    def target_notes(self) -> list[str]:
        """The method's notes on the distribution that it targets, whatever the reference."""
        return [text for _, text in self.remarks("note", "method")]

    @property
    def seeds(self) -> list[int]:
        seed = self.record["identity"]["seed"]
        return seed if self.is_pool else [seed]

    @property
    def shifts(self) -> list[str]:
        """The names of the run's further test sets."""
        keys = self.record["identity"]
        return [key.removeprefix("shifts.") for key in keys if key.startswith("shifts.")]

    @property
    def settings(self) -> dict[str, Any]:
        return read_settings(self.folder)

    @property
    def config(self) -> Config:
        return config_from(self.settings)

    def table(self, name: str) -> list[dict[str, str]]:
        """Returns the rows of `name`.csv, or none if the run has no such table."""
        path = self.folder / f"{name}.csv"
        return read_csv(path) if path.exists() else []

    def predictions(self) -> dict[str, np.ndarray]:
        """Returns the arrays of `predictions.npz`, for the test rows."""
        return {name: np.asarray(array) for name, array in self.stored_predictions().items()}

    def stored_predictions(self) -> dict[str, Any]:
        """Returns `predictions()`, but a large array stays in the file until rows are read."""
        return self._arrays("predictions.npz")

    def reference(self) -> "Reference | None":
        """Returns the run's copy of what it was scored against."""
        from bdlrun.data.references.reference import Reference

        if self.record["reference"] is None:
            return None
        return Reference.of_arrays(
            self._arrays("reference.npz"),
            label=self.record["reference"],
            identity=self.record["identity"]["reference"],
            quality=self.record["reference_quality"],
            notes=tuple(self.reference_notes),
        )

    def _arrays(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            return read_npz(path)
        except (OSError, ValueError, EOFError, BadZipFile) as error:
            raise damaged(path, "it is missing or damaged") from error


def has_finished(folder: Path) -> bool:
    """Whether the run has finished, or can be resumed. Any other folder is refused."""
    if (folder / "multirun.yaml").exists():
        raise UsageError(
            f"{folder} is a sweep. Give its command again, or resume each of the runs that "
            "bdlrun table lists as unfinished."
        )
    record = read_record(folder)
    if record["status"] == "finished":
        return True
    if not record["identity"]:
        raise UsageError(f"{folder} was stopped while being emptied. Give its command again.")
    if "pooled_from" in record["identity"]:
        raise UsageError(f"{folder} is an unfinished pool. Give its bdlrun pool command again.")
    return False


def is_by_samples(metrics: Container[str]) -> bool:
    """Distances between the distributions themselves always come with a total variation."""
    return "w1" in metrics and "total_variation" not in metrics


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
