"""Inputs from another distribution, for testing whether a posterior notices."""

from pathlib import Path

import numpy as np

from bdlrun.core.streams import Stream
from bdlrun.data.catalogue import load_dataset
from bdlrun.data.dataset import Dataset
from bdlrun.data.own.inputs import arrange_inputs
from bdlrun.data.reading import array_names, existing_file, read_user_arrays
from bdlrun.errors import UsageError
from bdlrun.settings import DatasetSettings

# Only images mean the same from one built-in dataset to the next. Their shapes and pixel scales
# are listed so that a mismatch is reported before anything is downloaded.
_IMAGE_DATASETS = {
    "digits": ((1, 8, 8), "from 0 to 16"),
    "mnist": ((1, 28, 28), "from 0 to 255"),
    "fmnist": ((1, 28, 28), "from 0 to 255"),
    "dermamnist": ((3, 28, 28), "from 0 to 255"),
    "cifar10": ((3, 32, 32), "from 0 to 255"),
    "cifar10_c": ((3, 32, 32), "normalised"),
}


def load_ood_inputs(name: str, like: Dataset, data_dir: Path) -> np.ndarray:
    """Gives the raw test inputs of a built-in dataset or an .npz file, checked against `like`."""
    if name == like.name:
        raise _same_data(name)
    if like.preprocessor.input_parts or not like.has_test_rows:
        raise UsageError("ood needs test rows with a single input to compare with. Leave it out.")
    if name in _IMAGE_DATASETS:
        shape, scale = _IMAGE_DATASETS[name]
        _check_shape(name, shape, like)
        _check_pixel_scale(name, scale, like)
        inputs = load_dataset(DatasetSettings(kind=name), data_dir).test.inputs[:]
    elif name.lower().endswith(".npz"):
        inputs = _read_file(existing_file(name), like)
        _check_file_inputs(name, inputs, like)
    else:
        raise UsageError(
            f"ood={name} is not valid: it must be the path of an .npz file, or an image dataset "
            f"of the same shape ({', '.join(_IMAGE_DATASETS)})."
        )
    if len(inputs) == len(like.test) and np.array_equal(inputs, like.test.inputs[:]):
        raise _same_data(name)
    return inputs


def _same_data(name: str) -> UsageError:
    return UsageError(f"ood={name} is the data of the run itself. Name another dataset or file.")


def _read_file(path: Path, like: Dataset) -> np.ndarray:
    if any(file.name == str(path.absolute()) for file in like.files):
        raise _same_data(str(path))
    for key, array in read_user_arrays(path, ("x_test", "x")).items():
        return arrange_inputs(array, f"{key} in {path}", like.preprocessor.as_given)
    raise UsageError(f"{path} must hold x_test or x, but it has {array_names(path)}. Rename one.")


def _check_shape(name: str, shape: tuple[int, ...], like: Dataset) -> None:
    if shape != like.input_shape:
        raise UsageError(
            f"ood={name} has rows of shape {list(shape)}, and {like.name} has "
            f"{list(like.input_shape)}. Choose data of the same shape."
        )


def _check_file_inputs(name: str, inputs: np.ndarray, like: Dataset) -> None:
    _check_shape(name, inputs.shape[1:], like)
    words = like.preprocessor.vocabulary_size
    if words and not np.isin(inputs, np.arange(words)).all():
        raise UsageError(
            f"ood={name} must hold token ids from 0 to {words - 1}. Encode text "
            "with bdlrun.data.imdb.encode_reviews."
        )
    # Two sets of floats can have any range, so there the range is no sign of a mistake.
    if like.preprocessor.are_images and np.uint8 in (inputs.dtype, like.train.inputs.dtype):
        _check_pixel_scale(name, _pixel_scale(inputs), like)


def _check_pixel_scale(name: str, found: str, like: Dataset) -> None:
    expected = _pixel_scale(like.train.inputs)
    if found != expected:
        raise UsageError(
            f"ood={name} has pixels that are {found}, and those of {like.name} are {expected}, "
            "so the scale alone would tell them apart. Give an .npz file on the same scale."
        )


def _pixel_scale(images: np.ndarray | Stream) -> str:
    lowest, highest = images.min(), images.max()
    for white in (1, 16, 255):
        if lowest >= 0 and highest <= white:
            return f"from 0 to {white}"
    return "normalised"
