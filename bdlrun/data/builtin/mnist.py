"""MNIST and Fashion-MNIST, from idx files laid out as torchvision does."""

import gzip
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bdlrun.data.dataset import Dataset, RawDataset, SourceFile, Split
from bdlrun.data.downloads import RemoteFile
from bdlrun.data.provenance import identify
from bdlrun.data.reading import class_indices, decoding, expect
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.settings import DatasetSettings

_PARTS = ("train", "t10k")
_IMAGES = "{}-images-idx3-ubyte"
_LABELS = "{}-labels-idx1-ubyte"


@dataclass(frozen=True)
class IdxDataset:
    """A dataset of 28 x 28 pictures in four idx files, each of which may be compressed."""

    name: str
    folder: str
    mirrors: tuple[str, ...]
    class_names: tuple[str, ...]

    def fetch(self, data_dir: Path) -> list[Path]:
        names = [pattern.format(part) for part in _PARTS for pattern in (_IMAGES, _LABELS)]
        return [self._path(name, data_dir) for name in names]

    def read(self, settings: DatasetSettings, data_dir: Path) -> RawDataset:
        train_images, train_labels, test_images, test_labels = self.fetch(data_dir)
        train, train_files = self._read_split(train_images, train_labels)
        test, test_files = self._read_split(test_images, test_labels)
        dataset = Dataset(
            name=self.name,
            task="classification",
            train=train,
            test=test,
            preprocessor=Preprocessor(class_names=self.class_names),
            files=train_files + test_files,
        )
        return RawDataset(dataset, standardize=True)

    def _path(self, name: str, data_dir: Path) -> Path:
        plain = data_dir / self.folder / name
        if plain.is_file():
            return plain
        mirrors = tuple(f"{mirror}{name}.gz" for mirror in self.mirrors)
        return RemoteFile(f"{self.folder}/{name}.gz", mirrors).path(data_dir)

    def _read_split(
        self, images_path: Path, labels_path: Path
    ) -> tuple[Split, tuple[SourceFile, ...]]:
        with decoding(images_path):
            images, images_file = self._read_idx(images_path, dimensions=3)
            expect(images.shape[1:] == (28, 28), "its images are not 28 x 28")
        with decoding(labels_path):
            labels, labels_file = self._read_idx(labels_path, dimensions=1)
            targets = class_indices(labels, len(images), len(self.class_names))
        return Split(images[:, None], targets), (images_file, labels_file)

    def _read_idx(self, path: Path, dimensions: int) -> tuple[np.ndarray, SourceFile]:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        # The header is two zeros, the code 8 for bytes, the number of dimensions, and their sizes.
        has_header = content[:4] == bytes([0, 0, 8, dimensions])
        expect(has_header and len(content) >= 4 + 4 * dimensions, "it has no idx header")
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
        promised = math.prod(shape)
        expect(len(values) == promised, f"it has {len(values)} values, not {promised}")
        # The unpacked file is hashed, because equal data can be compressed to different bytes.
        return values.reshape(shape).copy(), identify(f"{self.folder}/{path.stem}", content)


MNIST = IdxDataset(
    name="mnist",
    folder="MNIST/raw",
    mirrors=("https://ossci-datasets.s3.amazonaws.com/mnist/", "http://yann.lecun.com/exdb/mnist/"),
    class_names=tuple("0123456789"),
)
FASHION_MNIST = IdxDataset(
    name="fmnist",
    folder="FashionMNIST/raw",
    mirrors=(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ),
    class_names=(
        "t-shirt",
        "trouser",
        "pullover",
        "dress",
        "coat",
        "sandal",
        "shirt",
        "sneaker",
        "bag",
        "ankle_boot",
    ),
)
