"""Reading the draws that a run stored. No model is built for that."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from bdlrun.errors import UsageError
from bdlrun.methods.base import Draws
from bdlrun.runs.files import read_versioned
from bdlrun.runs.formats.posteriors import upgraded_description

_BYTES_IN_MEMORY = 128_000_000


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
        """A file's worth at a time, on the CPU.

        Draws that have `centres`, as Laplace's do, are weights of the network linearised at those.
        """
        return read_shards(self._folder, self.description["shards"])

    def in_one_tensor(self) -> Draws:
        """Chain after chain. A large one is kept in a temporary file, and read as it is used."""
        labels = [
            pair for each in self.draws() for pair in zip(each.chains, each.indices, strict=True)
        ]
        places, first = np.argsort(sorted(range(len(labels)), key=labels.__getitem__)), 0
        tensors: dict[str, Tensor] = {}
        for shard in self.draws():
            own = places[first : (first := first + len(shard.theta))]
            for name, values in (("theta", shard.theta), ("centres", shard.centres)):
                if values is not None:
                    if name not in tensors:
                        tensors[name] = _room_for(len(labels), values.shape[1])
                    tensors[name][own] = values
        chains, indices = map(list, zip(*sorted(labels), strict=True))
        return Draws(tensors["theta"], chains, indices, tensors.get("centres"))


def _room_for(*shape: int) -> Tensor:
    if 4 * math.prod(shape) <= _BYTES_IN_MEMORY:
        return torch.empty(shape)
    with TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))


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
