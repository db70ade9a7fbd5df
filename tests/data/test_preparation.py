import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bdlrun.data import Dataset, Split
from bdlrun.data.dataset import RawDataset
from bdlrun.data.preparation import prepare
from bdlrun.data.splitting import hold_out
from bdlrun.errors import UsageError
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.preprocessing.scaling import fit_scaling
from bdlrun.settings import DatasetSettings


def prepared(inputs, targets=None, task="classification", **options):
    rows = Split(inputs, np.arange(len(inputs)) % 2 if targets is None else targets)
    raw = RawDataset(
        Dataset(
            name="toy",
            task=task,
            train=rows,
            test=rows,
            preprocessor=Preprocessor(class_names=("a", "b") if task == "classification" else ()),
        ),
        standardize=True,
    )
    return prepare(raw, DatasetSettings(**options))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(lambda s: sum(s) > 1), st.data())
def test_hold_out_is_a_proportional_partition(sizes, data):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    count = data.draw(st.integers(1, len(labels) - 1))
    rows = Split(np.arange(len(labels)), labels)
    stay, leave = hold_out(rows, count, "classification", np.random.default_rng(0))
    assert len(leave) == count
    assert sorted([*stay.inputs, *leave.inputs]) == list(range(len(labels)))
    left = np.bincount(leave.targets, minlength=len(sizes))
    assert np.abs(left - np.array(sizes) * count / len(labels)).max() <= 1


def test_a_class_with_one_row_stays_in_training():
    rows = Split(np.arange(21), np.array([0] * 10 + [1] * 10 + [2]))
    stay, _ = hold_out(rows, 15, "classification", np.random.default_rng(0))
    assert 2 in stay.targets


def test_subset_and_validation_are_stratified_disjoint_and_seeded():
    inputs, labels = np.arange(1000.0)[:, None], (np.arange(1000) < 100).astype(np.int64)
    first, again, other = (
        prepared(inputs, labels, train_size=100, validation=0.2, seed=seed) for seed in (0, 0, 1)
    )
    assert np.bincount(first.train.targets).tolist() == [72, 8]
    assert np.bincount(first.validation.targets).tolist() == [18, 2]
    assert not np.intersect1d(first.train.inputs, first.validation.inputs).size
    assert len(first.test) == 1000
    assert first.fingerprint == again.fingerprint != other.fingerprint


def test_scalings_see_only_the_training_rows_that_remain():
    values = np.random.default_rng(0).exponential(size=50)
    dataset = prepared(values[:, None], 3 * values, "regression", train_size=20, validation=0.5)
    assert dataset.preprocessor.input_scaling.mean == pytest.approx(dataset.train.inputs.mean())
    assert dataset.preprocessor.target_scaling.std == pytest.approx(dataset.train.targets.std())
    assert dataset.preprocessor.input_scaling.mean != pytest.approx(values.mean())


def test_scaling_survives_constant_columns_and_large_offsets():
    values = np.column_stack([np.full(49, 0.998), 1e9 + np.arange(49) / 100])
    scaled = fit_scaling(values).apply(values)
    np.testing.assert_allclose(scaled.std(axis=0), [0, 1], atol=1e-5)
    assert not scaled[:, 0].any()


def test_byte_images_are_scaled_per_channel():
    images = np.random.default_rng(0).integers(0, [[[50]], [[256]]], (9, 2, 4, 4)).astype(np.uint8)
    scaling = fit_scaling(images)
    np.testing.assert_allclose(scaling.mean.ravel(), images.mean(axis=(0, 2, 3)))
    np.testing.assert_allclose(scaling.std.ravel(), images.std(axis=(0, 2, 3)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_size": 11}, "more than the 10 training rows"),
        ({"validation": 0.01}, "sets 0 of 10 rows aside"),
        ({"validation": 0.9}, "sets 9 of 10 rows aside"),
        ({"augment": "blur"}, "not images"),
    ],
)
def test_impossible_requests(options, message):
    with pytest.raises(UsageError, match=message):
        prepared(np.zeros((10, 3)), **options)


@pytest.mark.parametrize("kind", ["rotation", "blur", "inversion"])
def test_augmentation_alters_only_training_images_and_is_seeded(kind):
    images = np.random.default_rng(0).integers(0, 256, (20, 3, 9, 12), np.uint8)
    plain = prepared(images.copy(), validation=0.25)
    first, again = (prepared(images, validation=0.25, augment=kind) for _ in range(2))
    assert first.train.inputs.dtype == np.uint8
    assert first.fingerprint == again.fingerprint != plain.fingerprint
    np.testing.assert_array_equal(first.validation.inputs, plain.validation.inputs)
    np.testing.assert_array_equal(first.test.inputs, plain.test.inputs)


def test_rotation_turns_about_the_centre_by_up_to_thirty_degrees():
    images = np.zeros((300, 1, 61, 81), np.uint8)
    images[:, 0, 29:32, 64:67] = 255
    planes = prepared(images, augment="rotation").train.inputs[:, 0]
    down, across = np.transpose([np.argwhere(plane).mean(axis=0) - (30, 40) for plane in planes])
    degrees = np.degrees(np.arctan2(down, across))
    np.testing.assert_allclose(np.hypot(down, across), 25, atol=0.6)
    np.testing.assert_allclose(np.quantile(degrees, [0, 1]), [-30, 30], atol=2)


def test_blur_has_the_stated_width_and_probability():
    images = np.zeros((500, 2, 15, 15))
    images[:, 0, 7, 7] = 1
    blurred = prepared(images, augment="blur").train.inputs
    stds = np.sqrt(blurred[:, 0].sum(axis=1) @ (np.arange(15) - 7) ** 2)
    assert (stds > 0).mean() == pytest.approx(0.9, abs=0.04)
    np.testing.assert_allclose(np.quantile(stds[stds > 0], [0, 1]), [1, 1.5], atol=0.03)
    assert np.count_nonzero(blurred, axis=(1, 2, 3)).max() == 81


@pytest.mark.parametrize(
    "pixels", [np.uint8([0, 4, 16]), np.uint8([0, 9, 255]), np.float32([-2, 0, 3])]
)
def test_inversion_mirrors_half_of_the_images_within_their_range(pixels):
    images = prepared(np.tile(pixels, (400, 1, 1, 1)), augment="inversion").train.inputs
    inverted = (images[:, 0, 0] == pixels[0] + pixels[-1] - pixels).all(axis=1)
    assert inverted.mean() == pytest.approx(0.5, abs=0.08)
    assert (images[~inverted] == pixels).all()
