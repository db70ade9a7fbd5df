"""A finished run, read from its folder. Nothing heavy is imported, so that many load quickly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from bdlrun.errors import UsageError
from bdlrun.runs.files import read_csv, read_json, read_versioned
from bdlrun.settings import Config
from bdlrun.settings.schemas import config_from


@dataclass(frozen=True)
class Result:
    folder: Path
    record: dict[str, Any]
    metrics: dict[str, float]

    @classmethod
    def load(cls, folder: str | Path) -> "Result":
        folder = Path(folder).expanduser()
        if not (folder / "run.json").exists():
            raise UsageError(f"{folder} is not a run: it has no run.json. Name a run's folder.")
        record = read_versioned(folder / "run.json")
        if record["status"] != "finished":
            raise UsageError(
                f"The run in {folder} has not finished: it is {record['status']}. "
                "Give its command again to resume it."
            )
        return cls(folder, record, read_json(folder / "metrics.json"))

    @property
    def settings(self) -> dict[str, Any]:
        return yaml.safe_load((self.folder / "config.yaml").read_text(encoding="utf-8"))

    @property
    def config(self) -> Config:
        return config_from(self.settings)

    def table(self, name: str) -> list[dict[str, str]]:
        """The rows of `name`.csv, or none if the run has no such table."""
        path = self.folder / f"{name}.csv"
        return read_csv(path) if path.exists() else []

    def predictions(self) -> dict[str, np.ndarray]:
        with np.load(self.folder / "predictions.npz") as arrays:
            return dict(arrays)
