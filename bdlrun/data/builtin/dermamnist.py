"""DermaMNIST: skin lesions in seven classes (Yang et al. 2023)."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from bdlrun.data.dataset import Dataset, RawDataset, Split
from bdlrun.data.downloads import RemoteFile
from bdlrun.data.provenance import identify
from bdlrun.data.reading import channels_first, class_indices, decoding, expect, read_arrays
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.settings import DatasetSettings

FILE = RemoteFile(
    "dermamnist/dermamnist.npz",
    ("https://zenodo.org/records/10519652/files/dermamnist.npz?download=1",),
)
CLASS_NAMES = (
    "actinic_keratosis",
    "basal_cell_carcinoma",
    "benign_keratosis",
    "dermatofibroma",
    "melanoma",
    "melanocytic_nevus",
    "vascular_lesion",
)


def read(settings: DatasetSettings, data_dir: Path) -> RawDataset:
    path = FILE.path(data_dir)
    with decoding(path):
        arrays = read_arrays(path, ("train_images", "train_labels", "test_images", "test_labels"))
        train, test = _split(arrays, "train"), _split(arrays, "test")
    # The pixels are not scaled, because the published reference is for pixels from 0 to 255.
    return RawDataset(
        Dataset(
            name="dermamnist",
            task="classification",
            train=train,
            test=test,
            preprocessor=Preprocessor(class_names=CLASS_NAMES),
            # The reference covers 2,000 rows. One half serves to choose settings, and the other to
            # check them.
            test_groups={"first_half": slice(0, 1000), "second_half": slice(1000, 2000)},
            files=(identify(FILE.name, path),),
        )
    )


def _split(arrays: Mapping[str, np.ndarray], part: str) -> Split:
    images = arrays[f"{part}_images"]
    fits = images.shape[1:] == (28, 28, 3) and images.dtype == np.uint8
    expect(fits, "its images are not 28 x 28 x 3 bytes")
    targets = class_indices(arrays[f"{part}_labels"], len(images), len(CLASS_NAMES))
    return Split(channels_first(images), targets)
