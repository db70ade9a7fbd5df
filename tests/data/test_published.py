from dataclasses import replace

import numpy as np
import pytest

from bdlrun import priors
from bdlrun.data import MissingDataError, load_dataset
from bdlrun.data.published import PUBLISHED, cifar_order, imdb_order, published_reference
from bdlrun.data.references.predictions import read_predictions
from bdlrun.errors import UsageError
from bdlrun.likelihoods import Auto
from bdlrun.settings import Config, DatasetSettings, MlpSettings, ModelSettings, UciSettings
from tests.data.competition import CIFAR_GROUP_ROWS, ENERGY_SAMPLES, write_competition_files

FOLDERS = {"cifar10": "cifar-10-batches-bin", "imdb": "imdb", "dermamnist": "dermamnist"}


@pytest.fixture(scope="module", params=FOLDERS)
def labelled(request, real_data):
    folder = real_data(FOLDERS[request.param], "hmc")
    return load_dataset(DatasetSettings(kind=request.param), folder), folder


@pytest.fixture(scope="module")
def competition_dir(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("competition")
    write_competition_files(real_data("cifar-10-batches-bin", "uci"), folder)
    return folder


def config_for(kind, model, variance, noise_std=None, **dataset):
    return Config(
        dataset=DatasetSettings(kind=kind, **dataset),
        model=ModelSettings(kind=model) if isinstance(model, str) else model,
        prior=priors.Gaussian(variance=variance),
        likelihood=Auto(noise_std=noise_std),
    )


def test_row_orders():
    assert cifar_order()[:3].tolist() == [9933, 5669, 163]
    assert imdb_order()[:3].tolist() == [22748, 4083, 8015]


def test_aligned_references_have_their_known_accuracy(labelled):
    dataset, folder = labelled
    known = {"cifar10": (10_000, 0.9144), "imdb": (25_000, 0.8756), "dermamnist": (2000, 0.77)}
    rows, accuracy = known[dataset.name]
    reference = PUBLISHED[dataset.name].load(dataset, folder)
    assert reference.values.shape == (rows, len(dataset.class_names))
    hits = reference.values.argmax(axis=1) == dataset.test.targets[:rows]
    assert (
        hits.mean() == reference.quality["reference_accuracy"] == pytest.approx(accuracy, abs=5e-5)
    )
    assert not any("checksum" in note for note in reference.notes)


def test_rows_that_do_not_line_up_are_refused(labelled):
    dataset, folder = labelled
    order = np.random.default_rng(0).permutation(len(dataset.test))
    shuffled = replace(dataset, test=dataset.test.take(order))
    with pytest.raises(UsageError, match="do not line up"):
        PUBLISHED[dataset.name].load(shuffled, folder)


def test_imdb_lines_up_within_each_class_too(real_data):
    """The file is sorted by label, so accuracy alone would miss a shift by a few rows."""
    folder = real_data("imdb", "hmc")
    imdb = load_dataset(DatasetSettings(kind="imdb"), folder)
    positive = PUBLISHED["imdb"].load(imdb, folder).values[:, 1]
    counts = [
        1 + np.bincount(imdb.train.inputs[imdb.train.targets == label].ravel(), minlength=20_000)
        for label in (0, 1)
    ]
    naive_bayes = np.log(counts[1] / counts[0])[imdb.test.inputs].sum(axis=1)
    for label in (0, 1):
        rows = imdb.test.targets == label
        assert np.corrcoef(naive_bayes[rows], positive[rows])[0, 1] > 0.5
        assert np.corrcoef(naive_bayes[rows][1:], positive[rows][:-1])[0, 1] < 0.3


def test_a_published_file_given_by_path_is_never_scored_out_of_order(labelled):
    dataset, folder = labelled
    published = PUBLISHED[dataset.name]
    if published.row_order is None:
        values = read_predictions(folder / published.file.name, dataset)
        np.testing.assert_array_equal(values, published.load(dataset, folder).values)
    else:
        with pytest.raises(UsageError, match="order of the published reference"):
            read_predictions(folder / published.file.name, dataset)


def test_other_bytes_change_the_identity_and_are_noted(real_data, tmp_path):
    folder, published = real_data("dermamnist", "hmc"), PUBLISHED["dermamnist"]
    dataset = load_dataset(DatasetSettings(kind="dermamnist"), folder)
    original = published.load(dataset, folder)
    with pytest.raises(MissingDataError, match=r"medmnist_probs\.csv"):
        published.load(dataset, tmp_path)
    (tmp_path / "hmc").mkdir()
    np.savetxt(tmp_path / published.file.name, original.values, fmt="%.6f")
    rounded = published.load(dataset, tmp_path)
    assert rounded.identity != original.identity
    assert "Not the upstream file" in rounded.notes[0]
    np.savetxt(tmp_path / published.file.name, original.values[:-1])
    with pytest.raises(UsageError, match="1999 rows"):
        published.load(dataset, tmp_path)


def test_corrupted_cifar(competition_dir, real_data):
    dataset = load_dataset(DatasetSettings(kind="cifar10_c"), competition_dir)
    cifar = load_dataset(DatasetSettings(kind="cifar10"), real_data("cifar-10-batches-bin"))
    assert dataset.test.targets is None
    assert [*dataset.test_groups.values()][-1] == slice(4 * CIFAR_GROUP_ROWS, len(dataset.test))
    np.testing.assert_array_equal(
        dataset.preprocessor.scale_inputs(dataset.test.inputs[dataset.test_groups["clean"]]),
        cifar.preprocessor.scale_inputs(cifar.test.inputs[:CIFAR_GROUP_ROWS]),
    )
    reference = PUBLISHED["cifar10_c"].load(dataset, competition_dir)
    assert (reference.values.shape, reference.quality) == ((len(dataset.test), 10), {})


def test_the_regression_reference_is_transposed(competition_dir, real_data):
    dataset = load_dataset(DatasetSettings(kind="uci_gap"), competition_dir)
    energy = load_dataset(UciSettings(), real_data("uci"))
    assert (dataset.train.targets.shape, dataset.test.targets) == ((512,), None)
    samples = PUBLISHED["uci_gap"].load(dataset, competition_dir).values
    assert samples.shape == (256, ENERGY_SAMPLES)
    truth = energy.preprocessor.target_scaling.apply(energy.test.targets)
    np.testing.assert_allclose(samples.mean(axis=1), truth, atol=0.1)


@pytest.mark.parametrize(
    "config",
    [
        config_for("cifar10", "resnet20", 0.2, seed=3),
        config_for("cifar10_c", "alexnet", 0.05),
        config_for("imdb", "cnn_lstm", 1),
        config_for("imdb", "cnn_lstm", 0.025),
        config_for("dermamnist", "lenet", 0.01, noise_std=1, train_size=7007),
        config_for("uci_gap", MlpSettings(), 0.0333),
    ],
)
def test_problems_that_fit(config):
    assert published_reference(config).mismatches(config) == []


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (config_for("cifar10", MlpSettings(), 0.21), ["model", "prior.variance"]),
        (
            config_for("uci_gap", MlpSettings(hidden=[50, 50], activation="tanh"), 1 / 30, 0.1),
            ["model.hidden", "model.activation", "likelihood.noise_std"],
        ),
        (
            config_for("dermamnist", "lenet", 0.01, train_size=99, validation=0.1, augment="blur"),
            ["dataset.train_size", "dataset.validation", "dataset.augment"],
        ),
    ],
)
def test_every_mismatch_is_named(config, keys):
    assert [
        phrase.split("=")[0] for phrase in published_reference(config).mismatches(config)
    ] == keys


def test_most_datasets_have_no_published_reference():
    assert published_reference(Config()) is None
