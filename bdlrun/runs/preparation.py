"""A run's `preparation.json`: how its rows were divided, and its fitted preprocessor.

It is written when the run begins. So the run resumes, is continued and is scored on its own rows
and its own scale, even if a later release would divide or scale them otherwise.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bdlrun.data.catalogue import reader_for
from bdlrun.data.dataset import Dataset, Partition
from bdlrun.data.preparation import Preparation, prepare
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.runs.files import read_deleted_settings, read_json, write_json
from bdlrun.runs.finished import FinishedRun
from bdlrun.settings import Config, data_folder

_FILE = "preparation.json"
# The file has one letter for each row that was read. A row that is not used has a dash.
_LETTERS = {"train": "t", "validation": "v", "test": "s"}


@dataclass(frozen=True, kw_only=True)
class RunPreparation:
    # A run from before format 4 has none, and its data is prepared anew.
    data: Preparation | None = None
    # The data's digest in the run's identity.
    fingerprint: str | None = None
    # The digest of the rows as the network saw them. If it comes out again, the data is the same.
    checksum: str | None = None
    # Before format 3, pictures were cut to 8 bits, and spectral norm kept its given vectors.
    eight_bits: bool = False
    refreshes_state: bool = True

    def read_dataset(self, config: Config) -> Dataset:
        """Reads the data again, with this split and scaling. It may have changed since the run."""
        read = reader_for(config.dataset, data_folder(config.data_dir), self.eight_bits)
        return prepare(read(config.dataset), config.dataset, self.data)


def write_preparation(folder: Path, preparation: RunPreparation) -> None:
    data, content = preparation.data, dict(vars(preparation))
    if data is not None:
        letters = np.full(data.partition.rows, "-")
        for part, rows in data.partition.parts.items():
            letters[rows] = _LETTERS[part]
        content["data"] = {"split": "".join(letters), "preprocessor": data.preprocessor.to_dict()}
    write_json(folder / _FILE, content)


def read_preparation(folder: Path) -> RunPreparation:
    if not (folder / _FILE).exists():
        deleted = read_deleted_settings(folder)
        return RunPreparation(
            eight_bits=deleted.get("dataset.eight_bits", False),
            refreshes_state=deleted.get("model.refresh_state", True),
        )
    content = read_json(folder / _FILE)
    if data := content["data"]:
        letters = np.array(list(data["split"]))
        parts = {
            part: np.flatnonzero(letters == letter)
            for part, letter in _LETTERS.items()
            if letter in data["split"]
        }
        preprocessor = Preprocessor.from_dict(data["preprocessor"])
        content["data"] = Preparation(Partition(len(letters), parts), preprocessor)
    return RunPreparation(**content)


def dataset_of(run: FinishedRun) -> Dataset | None:
    """Reads a run's data again, as the run prepared it. Gives None if the data has changed."""
    stored = read_preparation(run.folder)
    dataset = stored.read_dataset(run.config)
    found = stored.fingerprint if dataset.fingerprint == stored.checksum else dataset.fingerprint
    return dataset if found == run.record["identity"]["data"] else None
