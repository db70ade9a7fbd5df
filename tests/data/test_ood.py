import numpy as np
import pytest

from bdlrun.data import Dataset, Split, load_dataset, load_ood_inputs
from bdlrun.errors import UsageError
from bdlrun.settings import DatasetSettings

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 3, 32, 32), np.uint8)


def like(inputs, name="cifar10", **fields):
    rows = Split(inputs, None)
    return Dataset(name=name, task="classification", train=rows, test=rows).with_preprocessor(
        input_shape=inputs.shape[1:], **fields
    )


def test_a_built_in_dataset_comes_unscaled(real_data):
    folder = real_data("FashionMNIST")
    inputs = load_ood_inputs("fmnist", like(IMAGES[:, :1, :28, :28], "mnist"), folder)
    expected = load_dataset(DatasetSettings(kind="fmnist"), folder).test.inputs
    np.testing.assert_array_equal(inputs, expected, strict=True)


def test_a_file_is_laid_out_like_the_dataset(tmp_path):
    np.savez(tmp_path / "ood.npz", x=np.moveaxis(255 - IMAGES, 1, 3))
    inputs = load_ood_inputs(str(tmp_path / "ood.npz"), like(IMAGES), tmp_path)
    np.testing.assert_array_equal(inputs, 255 - IMAGES)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cifar10", "the run itself"),
        ("mnist", "same shape"),
        ("cifar10_c", "normalised"),
        ("fmnst", "not valid"),
    ],
)
def test_unfit_datasets_are_refused_before_any_download(tmp_path, name, message):
    with pytest.raises(UsageError, match=message):
        load_ood_inputs(name, like(IMAGES), tmp_path)


@pytest.mark.parametrize(
    ("arrays", "dataset", "message"),
    [
        ({"x": IMAGES}, like(IMAGES), "the run itself"),
        ({"x_test": IMAGES / 255}, like(IMAGES), "from 0 to 1,"),
        ({"x": IMAGES[:, :1]}, like(IMAGES), "same shape"),
        ({"images": IMAGES}, like(IMAGES), "must hold x_test or x"),
        ({"x": np.full((2, 9), 50)}, like(np.ones((2, 9)), vocabulary_size=50), "token ids"),
    ],
)
def test_unfit_files_are_refused(tmp_path, arrays, dataset, message):
    np.savez(tmp_path / "ood.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        load_ood_inputs(str(tmp_path / "ood.npz"), dataset, tmp_path)
