import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from bdlrun.data import load_dataset
from bdlrun.data.builtin import uci
from bdlrun.data.imdb import encode_reviews
from bdlrun.errors import UsageError
from bdlrun.settings import DatasetSettings, UciSettings
from bdlrun.settings.dataset import UCI_SETS


def load(kind, folder, **options):
    return load_dataset(DatasetSettings(kind=kind, **options), folder)


def test_the_data_layer_imports_nothing_heavy():
    heavy = "{'torch', 'sklearn', 'scipy', 'pooch'}"
    code = f"import sys, bdlrun.data.references.predictions; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_digits_holds_out_a_stratified_quarter_in_file_order(tmp_path):
    from sklearn.datasets import load_digits

    source, digits = load_digits(), load("digits", tmp_path)
    file_row = {image.astype(np.uint8).tobytes(): row for row, image in enumerate(source.images)}
    rows = [file_row[image.tobytes()] for image in digits.test.inputs]
    assert (len(digits.train), len(rows)) == (1347, 450)
    assert rows == sorted(rows)
    assert not set(rows) & {file_row[image.tobytes()] for image in digits.train.inputs}
    np.testing.assert_array_equal(digits.test.targets, source.target[rows])
    assert np.abs(np.bincount(digits.test.targets) - np.bincount(source.target) / 4).max() < 1.1
    assert digits.preprocessor.scale_inputs(digits.train.inputs).max() == 1
    assert digits.fingerprint == load("digits", tmp_path).fingerprint
    assert digits.fingerprint != load("digits", tmp_path, seed=1).fingerprint


def test_noisy_xor_fills_four_squares(tmp_path):
    xor = load("noisy_xor", tmp_path)
    for split, rows in ((xor.train, 5000), (xor.test, 1200)):
        bits = split.inputs > 0.5
        np.testing.assert_array_equal(split.targets, bits[:, 0] != bits[:, 1])
        assert np.bincount(bits @ [2, 1]).tolist() == [rows // 4] * 4
        noise = split.inputs - np.where(bits, 0.55, -0.55)
        np.testing.assert_allclose([noise.min(), noise.max()], [0, 1], atol=0.01)


@pytest.mark.parametrize(
    ("kind", "folder", "mean", "std", "first_labels"),
    [
        ("mnist", "MNIST", 0.1307, 0.3081, [7, 2, 1, 0, 4]),
        ("fmnist", "FashionMNIST", 0.2860, 0.3530, [9, 2, 1, 1, 6]),
    ],
)
def test_idx_datasets(real_data, kind, folder, mean, std, first_labels):
    dataset = load(kind, real_data(folder))
    assert dataset.train.inputs.shape == (60_000, 1, 28, 28)
    assert dataset.train.inputs.dtype == np.uint8
    assert dataset.test.targets[:5].tolist() == first_labels
    assert dataset.preprocessor.input_scaling.mean.item() / 255 == pytest.approx(mean, abs=1e-4)
    assert dataset.preprocessor.input_scaling.std.item() / 255 == pytest.approx(std, abs=1e-4)
    assert [file.upstream for file in dataset.files] == [True] * 4
    assert dataset.notes == ()


def test_cifar_is_normalised_with_the_constants_of_the_reference(real_data):
    cifar = load("cifar10", real_data("cifar-10-batches-bin"))
    assert cifar.train.inputs.shape == (50_000, 3, 32, 32)
    assert cifar.train.inputs[0, :, 0, 0].tolist() == [59, 62, 63]
    assert cifar.train.targets[:3].tolist() == [6, 9, 9]
    expected = (np.array([59, 62, 63]) / 255 - [0.49, 0.48, 0.44]) / 0.2
    scaled = cifar.preprocessor.scale_inputs(cifar.train.inputs[:1])
    np.testing.assert_allclose(scaled[0, :, 0, 0], expected, rtol=1e-5)


def write_pickled_cifar(folder, make_batch, protocol=2):
    (folder / "cifar-10-batches-py").mkdir()
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        (folder / "cifar-10-batches-py" / name).write_bytes(pickle.dumps(make_batch(), protocol))


@pytest.mark.parametrize("protocol", [2, 4])
def test_cifar_reads_torchvisions_folder_and_notes_other_bytes(tmp_path, protocol):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 3072), np.uint8)
    write_pickled_cifar(tmp_path, lambda: {b"data": pixels, b"labels": [4, 0, 9]}, protocol)
    cifar = load("cifar10", tmp_path)
    np.testing.assert_array_equal(cifar.test.inputs.reshape(3, -1), pixels)
    assert cifar.train.targets.tolist() == [4, 0, 9] * 5
    assert {file.upstream for file in cifar.files} == {False}
    assert "cifar-10-batches-py/test_batch" in cifar.notes[0]


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("cifar10", None),
        ("imdb", "imdb/imdb.npz"),
        ("dermamnist", "dermamnist/dermamnist.npz"),
        ("uci_gap", "competition/energy_anon.npz"),
    ],
)
def test_reading_a_file_runs_no_code(tmp_path, kind, name):
    trace = tmp_path / "trace"
    payload = np.array([MakesFolder(trace)], object)
    if name is None:
        write_pickled_cifar(tmp_path, lambda: {b"data": payload, b"labels": [0]})
    else:
        (tmp_path / name).parent.mkdir()
        inputs = dict.fromkeys(["x_train", "x_test", "train_images", "test_images"], payload)
        labels = dict.fromkeys(["y_train", "y_test", "train_labels", "test_labels"], np.zeros(1))
        np.savez(tmp_path / name, **inputs, **labels)
    with pytest.raises(UsageError, match=r"refused|allow_pickle"):
        load(kind, tmp_path)
    assert not trace.exists()
    pickle.loads(pickle.dumps(payload))
    assert trace.exists()


@pytest.mark.parametrize("kept_share", [0, 0.5])
@pytest.mark.parametrize(
    ("kind", "folder", "name"),
    [
        ("fmnist", "FashionMNIST", "raw/train-labels-idx1-ubyte"),
        ("cifar10", "cifar-10-batches-bin", "data_batch_1.bin"),
        ("imdb", "imdb", "imdb.npz"),
        ("dermamnist", "dermamnist", "dermamnist.npz"),
        ("uci", "uci", "standard/energy/data/data.txt"),
    ],
)
def test_a_truncated_file_is_named(real_data, tmp_path, kind, folder, name, kept_share):
    shutil.copytree(real_data(folder) / folder, tmp_path / folder, copy_function=os.symlink)
    path = tmp_path / folder / name
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[: int(kept_share * (len(content) - 1))])
    with pytest.raises(UsageError, match=rf"{path.name}.* damaged.* downloaded again"):
        load(kind, tmp_path)


def test_dermamnist_keeps_its_pixels_and_all_test_rows(real_data):
    folder = real_data("dermamnist")
    derma = load("dermamnist", folder)
    with np.load(folder / "dermamnist/dermamnist.npz") as arrays:
        expected = np.moveaxis(arrays["test_images"], 3, 1)
    assert (len(derma.train), len(derma.test)) == (7007, 2005)
    np.testing.assert_array_equal(derma.preprocessor.scale_inputs(derma.test.inputs), expected)


def test_imdb_matches_the_keras_encoding(real_data):
    folder = real_data("imdb")
    imdb = load("imdb", folder)
    assert (imdb.train.inputs.shape, imdb.test.inputs.shape) == ((20_000, 100), (25_000, 100))
    assert imdb.train.inputs.max() < imdb.preprocessor.vocabulary_size == 20_000
    # Keras's first training review has 218 tokens, and is positive.
    assert imdb.train.inputs[0, -6:].tolist() == [15, 16, 5345, 19, 178, 32]
    assert imdb.train.targets[:5].tolist() == [1, 0, 0, 1, 0]
    every_row = load("imdb", folder, train_size=25_000).train
    np.testing.assert_array_equal(every_row.inputs[:20_000], imdb.train.inputs)
    assert np.bincount(every_row.targets).tolist() == [12_500, 12_500]
    starts_with_padding = imdb.test.inputs[imdb.test.inputs[:, 0] == 0]
    first_tokens = (starts_with_padding > 0).argmax(axis=1)
    assert set(starts_with_padding[np.arange(len(first_tokens)), first_tokens]) == {1}


def test_raw_reviews_are_encoded_like_the_dataset(tmp_path):
    (tmp_path / "imdb").mkdir()
    ranks = {"the": 1, "isn't": 7, "film": 19_996, "rare": 19_997}
    (tmp_path / "imdb/imdb_word_index.json").write_text(json.dumps(ranks))
    short, long, empty = encode_reviews(
        ["The FILM,isn't\nrare zzz!", "film " + "the " * 100, ""], tmp_path
    )
    assert short.tolist() == [0] * 94 + [1, 4, 19_999, 10, 2, 2]
    assert long.tolist() == [4] * 100
    assert empty.tolist() == [0] * 99 + [1]


@pytest.mark.parametrize("name", UCI_SETS)
def test_uci_gap_splits_hold_out_the_middle_of_a_feature(real_data, name):
    last = uci.fold_count(name, "gap") - 1
    dataset = load_dataset(UciSettings(name=name, fold=last), real_data("uci"))
    assert dataset.input_shape == (last + 1,)
    train, test = dataset.train.inputs[:, last], dataset.test.inputs[:, last]
    assert not ((train > test.min()) & (train < test.max())).any()
    scaled = dataset.preprocessor.scale_inputs(dataset.train.inputs).astype(float)
    varies = np.ptp(dataset.train.inputs, axis=0) > 0
    np.testing.assert_allclose(scaled.mean(axis=0), 0, atol=1e-5)
    np.testing.assert_allclose(scaled.std(axis=0), varies, atol=1e-5)
    assert dataset.preprocessor.target_scaling.apply(dataset.train.targets).std() == pytest.approx(
        1, abs=1e-5
    )
    assert {file.upstream for file in dataset.files} == {True}


def test_uci_naval_predicts_the_compressor_not_the_last_column(real_data):
    naval = load_dataset(UciSettings(name="naval", split="standard", fold=19), real_data("uci"))
    assert (naval.train.targets.min(), len(naval.test)) == (0.95, 1193)


def test_uci_fold_out_of_range(tmp_path):
    with pytest.raises(UsageError, match=r"dataset.fold=8 .* below 8"):
        load_dataset(UciSettings(fold=8), tmp_path)
