"""Every kind of dataset, and how to read and fetch it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bdlrun import checks
from bdlrun.data import imdb
from bdlrun.data.builtin import cifar, competition, dermamnist, digits, mnist, noisy_xor, suite, uci
from bdlrun.data.dataset import Dataset, RawDataset
from bdlrun.data.own import arrays, images
from bdlrun.data.preparation import prepare
from bdlrun.data.published import PUBLISHED
from bdlrun.settings import (
    ArraysSettings,
    CustomDataSettings,
    DatasetSettings,
    ImagesSettings,
    SuiteSettings,
    TableSettings,
    UciSettings,
)

Read = Callable[[Any], RawDataset]


@dataclass(frozen=True)
class Source:
    read: Callable[..., RawDataset]
    # This puts every file in place and returns the paths. It is None if nothing is downloaded.
    fetch: Callable[[Path], list[Path]] | None = None
    settings: type[DatasetSettings] = DatasetSettings


def _read_table(settings: TableSettings, data_dir: Path) -> RawDataset:
    from bdlrun.data.own.table import source  # other data does without pandas

    return source.read(settings, data_dir)


def _read_custom(settings: CustomDataSettings, data_dir: Path) -> RawDataset:
    return reader_for(settings, data_dir)(settings)


SOURCES = {
    "digits": Source(digits.read),
    "mnist": Source(mnist.MNIST.read, mnist.MNIST.fetch),
    "fmnist": Source(mnist.FASHION_MNIST.read, mnist.FASHION_MNIST.fetch),
    "cifar10": Source(cifar.read, cifar.fetch),
    "cifar10_c": Source(competition.read_cifar, competition.CIFAR_FILE.fetch),
    "imdb": Source(imdb.read, imdb.fetch),
    "dermamnist": Source(dermamnist.read, dermamnist.FILE.fetch),
    "uci": Source(uci.read, uci.fetch, UciSettings),
    "uci_gap": Source(competition.read_energy, competition.ENERGY_FILE.fetch),
    "noisy_xor": Source(noisy_xor.read),
    "suite": Source(suite.read, settings=SuiteSettings),
    "arrays": Source(arrays.read, settings=ArraysSettings),
    "table": Source(_read_table, settings=TableSettings),
    "images": Source(images.read, settings=ImagesSettings),
    "custom": Source(_read_custom, settings=CustomDataSettings),
}
DATASET_KINDS = tuple(SOURCES)


def load_dataset(settings: DatasetSettings, data_dir: Path) -> Dataset:
    """Reads a dataset, downloading it on first use, and prepares it as `settings` ask."""
    return prepare(reader_for(settings, data_dir)(settings), settings)


def reader_for(settings: DatasetSettings, data_dir: Path, eight_bits: bool = False) -> Read:
    """Gives the function that reads this data, under these settings or under adapted ones.

    With `eight_bits`, deeper pictures are cut to that, as for a run from before format 3.
    """
    if isinstance(settings, CustomDataSettings):
        from bdlrun.data.own.loaders import LoadedData  # other data does without torch

        return LoadedData.of_factory(settings, Path(data_dir)).read
    source = _source(settings.kind)
    options = {"eight_bits": True} if eight_bits else {}

    def read(keys: DatasetSettings) -> RawDataset:
        if not isinstance(keys, source.settings):
            keys = source.settings(**vars(keys))
        return source.read(keys, Path(data_dir), **options)

    return read


def fetch_dataset(kind: str, data_dir: Path) -> list[Path]:
    """Puts in place all that a run on this dataset can read, its published reference included."""
    source = _source(kind)
    paths = source.fetch(data_dir) if source.fetch else []
    return paths + (PUBLISHED[kind].file.fetch(data_dir) if kind in PUBLISHED else [])


def _source(kind: str) -> Source:
    checks.one_of("dataset", kind, DATASET_KINDS)
    return SOURCES[kind]
