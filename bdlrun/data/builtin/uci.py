"""Nine UCI regression sets, with the standard splits and the gap splits of Foong et al. (2019)."""

from pathlib import Path

import numpy as np

from bdlrun import checks
from bdlrun.data.dataset import Dataset, RawDataset, Split
from bdlrun.data.downloads import RemoteFile
from bdlrun.data.provenance import identify
from bdlrun.data.reading import decoding, expect
from bdlrun.data.splitting import gap_of
from bdlrun.errors import UsageError
from bdlrun.preprocessing.scaling import fit_scaling
from bdlrun.settings import UciSettings
from bdlrun.settings.dataset import UCI_SETS, fold_count

_REPOSITORY = (
    "https://raw.githubusercontent.com/cambridge-mlg/DUN/"
    "4fc85182f911d48c0de8b71f901866f42f7955e4/experiments/data/UCI_for_sharing/"
)


def fetch(data_dir: Path) -> list[Path]:
    """Every file of every split of the nine sets."""
    files = dict.fromkeys(
        file
        for name in UCI_SETS
        for split in ("standard", "gap")
        for fold in range(fold_count(name, split))
        for file in _files(name, split, fold)
    )
    return [file.path(data_dir) for file in files]


def read(settings: UciSettings, data_dir: Path) -> RawDataset:
    name, split, fold = settings.name, settings.split, settings.fold
    folds = fold_count(name, split)
    checks.require(fold < folds, "dataset.fold", fold, f"below {folds} for {name}'s {split} splits")
    files = _files(name, split, fold)
    paths = [file.path(data_dir) for file in files]
    table_path, features_path, target_path, train_path, test_path = paths

    table = _read_numbers(table_path)
    features = _read_indices(features_path, table.shape[1], table_path)
    target = _read_indices(target_path, table.shape[1], table_path)[0]
    train_rows = _read_indices(train_path, len(table), table_path)
    test_rows = _read_indices(test_path, len(table), table_path)
    if np.intersect1d(train_rows, test_rows).size:
        raise UsageError(
            f"{train_path} and {test_path} share rows. Delete both to have them downloaded again."
        )
    rows = Split(table[:, features], table[:, target])
    dataset = Dataset(
        name="uci",
        task="regression",
        train=rows.take(train_rows),
        test=rows.take(test_rows),
        gap=gap_of(rows.take(test_rows), fold) if split == "gap" else None,
        files=tuple(identify(file.name, path) for file, path in zip(files, paths, strict=True)),
    )
    if settings.standardize_on == "train":
        return RawDataset(dataset, standardize=True)
    scalings = {
        "input_scaling": fit_scaling(rows.inputs[:]),
        "target_scaling": fit_scaling(table[:, target]),
    }
    note = "Inputs and target are standardised over all rows, the test rows included."
    return RawDataset(dataset.with_preprocessor(**scalings).with_notes(note))


def _files(name: str, split: str, fold: int) -> list[RemoteFile]:
    """The table, its feature and target columns, and the fold's training and test rows."""
    shared = ("data", "index_features", "index_target")
    paths = [f"standard/{name}/data/{stem}.txt" for stem in shared]
    paths += [f"{split}/{name}/data/index_{part}_{fold}.txt" for part in ("train", "test")]
    return [RemoteFile(f"uci/{path}", (_REPOSITORY + path,)) for path in paths]


def _read_numbers(path: Path) -> np.ndarray:
    with decoding(path):
        text = path.read_text(encoding="utf-8")
        expect(text.strip(), "it is empty")
        numbers = np.loadtxt(text.splitlines(), ndmin=2)
        expect(np.isfinite(numbers).all(), "it has values that are not finite")
    return numbers


def _read_indices(path: Path, limit: int, table_path: Path) -> np.ndarray:
    indices = _read_numbers(path).ravel()
    if not np.isin(indices, np.arange(limit)).all():
        raise UsageError(
            f"{path} points outside {table_path}, so one of them is damaged. Delete both to have "
            "them downloaded again."
        )
    return indices.astype(np.int64)
