"""Each dataset and each method, with the default model and the presets, on a few real rows."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_iris

from bdlrun import experiment
from bdlrun.cli.composition import compose_config
from bdlrun.data import load_dataset
from bdlrun.experiment.assembly import assemble
from bdlrun.settings import data_folder
from bdlrun.settings.conf_folder import choices
from tests.data.competition import write_competition_files
from tests.problems import BRIEF

# A method goes with a dataset on which it has a preset, where there are enough of those.
PAIRINGS = [
    ("arrays", "deep_ensemble"),
    ("cifar10", "map"),
    ("cifar10_c", "sghmc"),
    ("custom", "sgld"),
    ("dermamnist", "sae"),
    ("digits", "ivon"),
    ("fmnist", "swag"),
    ("images", "laplace"),
    ("imdb", "gibbs"),
    ("mnist", "vi"),
    ("noisy_xor", "smc"),
    ("suite", "hmc"),
    ("table", "auto"),
    ("uci", "mclmc"),
    ("uci_gap", "ae"),
]
TEST_ROWS = 6
REAL_FOLDERS = {
    "mnist": "MNIST",
    "fmnist": "FashionMNIST",
    "cifar10": "cifar-10-batches-bin",
    "imdb": "imdb",
    "dermamnist": "dermamnist",
    "uci": "uci",
}
FACTORY = """
import torch

def rows():
    inputs = torch.linspace(-1, 1, 80).view(40, 2)
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1))
"""


@pytest.fixture(scope="module")
def competition_dir(tmp_path_factory, real_data):
    folder = tmp_path_factory.mktemp("competition")
    write_competition_files(real_data("cifar-10-batches-bin", "uci"), folder)
    return folder


@pytest.fixture
def source(kind, tmp_path, real_data, request):
    """The overrides that find the dataset's files, which are written here if they are a user's."""
    if kind in ("cifar10_c", "uci_gap"):
        return [f"data_dir={request.getfixturevalue('competition_dir')}"]
    if kind in REAL_FOLDERS:
        return [f"data_dir={real_data(REAL_FOLDERS[kind])}"]
    if kind == "arrays":
        inputs, targets = load_iris(return_X_y=True)
        np.savez(tmp_path / "iris.npz", x=inputs, y=targets)
        return [f"dataset.path={tmp_path}/iris.npz"]
    if kind == "table":
        load_iris(as_frame=True).frame.to_csv(tmp_path / "iris.csv", index=False)
        return [f"dataset.path={tmp_path}/iris.csv", "dataset.target=target"]
    if kind == "images":
        for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 9, 9))):
            (folder := tmp_path / "pictures" / str(number % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        return [f"dataset.path={tmp_path}/pictures", "dataset.size=16"]
    if kind == "custom":
        (tmp_path / "factory.py").write_text(FACTORY)
        return [f"dataset.factory={tmp_path}/factory.py:rows"]
    return []


def test_the_pairings_cover_each_dataset_and_each_method():
    datasets, methods = zip(*PAIRINGS, strict=True)
    assert set(datasets) == set(choices("dataset"))
    assert set(methods) == set(choices("method")) - {"custom"}  # which test_own_code.py runs


@pytest.mark.parametrize(("kind", "method"), PAIRINGS)
def test_it_runs_and_gives_a_predictive(kind, method, source, tmp_path):
    brief = [f"method.{key}={value}" for key, value in BRIEF[method].items()]
    quiet = ["reference=none", "report.enabled=false", f"run_dir={tmp_path}/run"]
    chosen = [f"dataset={kind}", f"method={method}", "dataset.train_size=12"]
    config = compose_config([*chosen, *source, *brief, *quiet])
    whole = load_dataset(config.dataset, data_folder(config.data_dir))
    rows = replace(whole, test=whole.test.take(slice(TEST_ROWS)))
    result = experiment.run(config, assemble(config, rows))
    predictions = result.predictions()
    if rows.task == "classification":
        assert predictions["probs"].shape == (TEST_ROWS, len(rows.class_names))
        np.testing.assert_allclose(predictions["probs"].sum(1), 1)
    else:
        assert predictions["samples"].shape == (TEST_ROWS, 1000)
        assert np.isfinite(predictions["samples"]).all()
    assert ("nll" in result.metrics) == (rows.test.targets is not None)
    assert result.metrics["stored_draws"] == result.metrics["draws"] > 0


@pytest.mark.parametrize(("kind", "metric"), [("cifar10_c", "clean_agreement"), ("uci_gap", "w1")])
def test_the_competitions_sets_are_scored_against_their_references(bdlrun, source, kind, metric):
    brief = ("method=map", "method.epochs=1", "report.enabled=false")
    metrics = bdlrun(f"dataset={kind}", *source, *brief).metrics
    assert metric in metrics
    assert not {"accuracy", "rmse", "nll"} & set(metrics)  # their test labels are not the true ones
