"""Reading the draws that a run stored. No model is built for that."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch

from bdlrun.errors import UsageError
from bdlrun.methods.base import Draws
from bdlrun.runs.files import read_versioned
from bdlrun.runs.formats import upgraded_description


class StoredDraws:
    def __init__(self, run_folder: str | Path) -> None:
        self._folder = Path(run_folder, "posterior").expanduser()
        if not (self._folder / "posterior.json").exists():
            raise UsageError(
                f"{run_folder} holds no stored posterior. Name a finished run's folder."
            )
        self.description = upgraded_description(read_versioned(self._folder / "posterior.json"))

    def __len__(self) -> int:
        return sum(shard["draws"] for shard in self.description["shards"])

    def draws(self) -> Iterator[Draws]:
        """A file's worth at a time, on the CPU."""
        return read_shards(self._folder, self.description["shards"])


def read_shards(folder: Path, shards: list[dict[str, Any]]) -> Iterator[Draws]:
    for shard in shards:
        path = folder / Path(shard["file"]).name
        content = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(content).hexdigest() != shard["sha256"]:
            raise UsageError(f"{path} is missing or damaged. Restore it from a backup.")
        tensors = safetensors.torch.load(content)
        yield Draws(
            tensors["theta"],
            tensors["chain"].tolist(),
            tensors["index"].tolist(),
            tensors.get("centre"),
            {k.partition(" ")[2]: v for k, v in tensors.items() if k.startswith("statistic ")},
        )
