"""CIFAR-10, from the binary batches or from the pickled ones that torchvision downloads."""

import io
import shutil
import tarfile
from pathlib import Path

import numpy as np

from bdlrun.core.atomic_files import atomic_file
from bdlrun.data.builtin import pickles
from bdlrun.data.dataset import Dataset, RawDataset, SourceFile, Split
from bdlrun.data.downloads import RemoteFile, locked
from bdlrun.data.provenance import identify
from bdlrun.data.reading import ContentError, class_indices, decoding, expect
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.settings import DatasetSettings

ARCHIVE = RemoteFile(
    "cifar-10-binary.tar.gz", ("https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",)
)
CLASS_NAMES = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
# The published reference was made with this scaling. Here it is for pixels from 0 to 255.
SCALING = Scaling(255 * np.array([0.49, 0.48, 0.44]).reshape(3, 1, 1), np.array(255 * 0.2))

_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_BINARY = tuple(f"cifar-10-batches-bin/{batch}.bin" for batch in _BATCHES)
_PICKLED = tuple(f"cifar-10-batches-py/{batch}" for batch in _BATCHES)
# A record of the binary batches is a label and then the pixels.
_RECORD_BYTES = 1 + 3 * 32 * 32


def fetch(data_dir: Path) -> list[Path]:
    """The five training batches and the test batch, downloaded if neither form is there."""
    for names in (_BINARY, _PICKLED):
        paths = [data_dir / name for name in names]
        if all(path.is_file() for path in paths):
            return paths
    _unpack(ARCHIVE.path(data_dir), data_dir)
    return [data_dir / name for name in _BINARY]


def read(settings: DatasetSettings, data_dir: Path) -> RawDataset:
    batches, files = zip(*(_read_batch(path) for path in fetch(data_dir)), strict=True)
    *train, test = batches
    return RawDataset(
        Dataset(
            name="cifar10",
            task="classification",
            train=Split(
                np.concatenate([batch.inputs for batch in train]),
                np.concatenate([batch.targets for batch in train]),
            ),
            test=Split(test.inputs.copy(), test.targets),
            preprocessor=Preprocessor(class_names=CLASS_NAMES, input_scaling=SCALING),
            files=files,
        )
    )


def _read_batch(path: Path) -> tuple[Split, SourceFile]:
    with decoding(path):
        content = path.read_bytes()
        pixels, labels = _parse_binary(content) if path.suffix else _parse_pickled(content)
        expect(pixels.shape[1] == _RECORD_BYTES - 1, "its images are not 32 x 32 x 3")
        images = pixels.reshape(len(pixels), 3, 32, 32)
        batch = Split(images, class_indices(labels, len(images), len(CLASS_NAMES)))
    return batch, identify(f"{path.parent.name}/{path.name}", content)


def _parse_binary(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    expect(
        len(content)  # A record of the binary batches is a label and then the pixels.
        % _RECORD_BYTES
        == 0,
        "it ends in the middle of an image",
    )
    records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD_BYTES)
    return records[:, 1:], records[:, 0]


def _parse_pickled(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    match pickles.load_plain(io.BytesIO(content)):
        case {b"data": data, b"labels": list(labels)} | {"data": data, "labels": list(labels)}:
            return pickles.byte_array(data), np.fromiter(labels, object)
    raise ContentError("it lacks the data or the labels")


def _unpack(archive_path: Path, data_dir: Path) -> None:
    """Copies out the six batches. No path, link or mode in the archive is ever applied."""
    with decoding(archive_path), locked(data_dir / _BINARY[0]):
        missing = {name for name in _BINARY if not (data_dir / name).is_file()}
        if not missing:
            return
        with tarfile.open(archive_path) as archive:
            for member in archive:
                source = archive.extractfile(member) if member.isfile() else None
                if source is not None and member.name in missing:
                    with atomic_file(data_dir / member.name) as copy:
                        shutil.copyfileobj(source, copy)
                    missing.remove(member.name)
        expect(not missing, f"it lacks {', '.join(sorted(missing))}")
