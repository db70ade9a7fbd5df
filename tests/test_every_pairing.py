"""Every method on every dataset, with its default model and presets, on a few real rows."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image

from bdlrun import experiment
from bdlrun.cli.composition import compose_config
from bdlrun.data import DATASET_KINDS, load_dataset
from bdlrun.experiment.assembly import assemble
from tests.data.competition import write_competition_files
from tests.problems import BRIEF

TEST_ROWS = 6
NEEDS = {
    "mnist": ["MNIST"],
    "fmnist": ["FashionMNIST"],
    "cifar10": ["cifar-10-batches-bin"],
    "imdb": ["imdb"],
    "dermamnist": ["dermamnist"],
    "uci": ["uci"],
    "cifar10_c": ["cifar-10-batches-bin", "uci"],
    "uci_gap": ["cifar-10-batches-bin", "uci"],
}


@pytest.fixture(scope="module")
def source(tmp_path_factory, real_data):
    """The overrides that find a dataset's files."""
    folder = tmp_path_factory.mktemp("data")

    @cache
    def overrides(kind):
        real = real_data(*NEEDS.get(kind, []))
        if kind in ("cifar10_c", "uci_gap"):
            write_competition_files(real, folder)
            return [f"data_dir={folder}"]
        from sklearn.datasets import load_iris

        iris = load_iris(as_frame=True)
        np.savez(folder / "iris.npz", x=iris.data, y=iris.target)
        iris.frame.to_csv(folder / "iris.csv", index=False)
        for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(80, 9, 9))):
            (pictures := folder / "pictures" / str(number % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(pictures / f"{number}.png")
        return {
            "images": [f"dataset.path={folder}/pictures", "dataset.size=16"],
            "arrays": [f"dataset.path={folder}/iris.npz"],
            "table": [f"dataset.path={folder}/iris.csv", "dataset.target=target"],
        }.get(kind, [f"data_dir={real}"])

    return overrides


@pytest.fixture(scope="module", params=[kind for kind in DATASET_KINDS if kind != "custom"])
def dataset(request, source):
    from bdlrun.settings import data_folder

    overrides = [f"dataset={request.param}", "dataset.train_size=12", *source(request.param)]
    config = compose_config(overrides)
    whole = load_dataset(config.dataset, data_folder(config.data_dir))
    return overrides, replace(whole, test=whole.test.take(slice(TEST_ROWS)))


@pytest.mark.parametrize("method", BRIEF)
def test_it_runs_and_gives_a_predictive(dataset, method, tmp_path):
    overrides, rows = dataset
    short = [f"method.{key}={value}" for key, value in BRIEF[method].items()]
    quiet = ["reference=none", "report.enabled=false", f"run_dir={tmp_path}"]
    config = compose_config([*overrides, f"method={method}", *short, *quiet])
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
    metrics = bdlrun(f"dataset={kind}", *source(kind), "method=map", "method.epochs=1").metrics
    assert metric in metrics
    assert not {"accuracy", "rmse", "nll"} & set(metrics)  # their test labels are not the true ones
