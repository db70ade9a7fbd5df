"""The names and examples of release 0.1.0."""

import runpy
import shutil
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name

import pandas as pd
import pytest

from bdlrun import experiment, methods, priors, settings
from bdlrun.cli.composition import compose_config
from tests.release import cases

SETTINGS = "Arrays CustomModel Dataset Evaluation Mlp Model Posterior Report Table Uci"
PUBLIC = [
    *("run", "fit", "compare", "load", "__version__", "errors.UsageError", "experiment.run"),
    *("data.dataset_from_arrays", "data.imdb.encode_reviews", "data.published.PUBLISHED"),
    *("models.resnet.FilterResponseNorm", "settings.Config", "settings.data_folder"),
    *(f"settings.{name}Settings" for name in SETTINGS.split()),
    *(
        f"reporting.figures.{name}"
        for name in (
            *("anchors.anchor_walks", "calibration.reliability_diagram", "chains.traces"),
            *("calibration.coverage_diagram", "chains.acceptance_by_layer", "curves.score_curve"),
            *("images.image_cards", "regression.regression_bands"),
            "regression.predictions_against_targets",
        )
    ),
]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_documented_name_is_still_there(name):
    assert resolve_name(f"bdlrun.{name}")


def test_the_settings_classes_make_a_run_without_hydra(released):
    config = settings.Config(
        dataset=settings.ArraysSettings(path="classes.npz"),
        model=settings.MlpSettings(hidden=[3], activation="tanh"),
        method=methods.MAP(epochs=4, batch_size=12, group_size=2, optimizer=methods.Adam(lr=0.02)),
        prior=priors.Gaussian(variance=compose_config(cases.CLASSES).prior.variance),
        reference="none",
        report=settings.ReportSettings(enabled=False),
    )
    command = [*cases.CLASSES, *cases.MLP, *cases.MAP, "reference=none", "report.enabled=false"]
    assert experiment.run(config).folder == experiment.run(compose_config(command)).folder
    assert asdict(settings.Config())["method"] == asdict(methods.SAE())
    assert settings.Config().reference_hmc == methods.HMC().with_open_length()


def test_the_readmes_example(released):
    names = runpy.run_path("examples/readme.py")
    near, far = (names["predictions"]["upper"] - names["predictions"]["lower"]).tolist()
    assert names["result"].metrics["rmse"] < 0.15
    assert far > 2 * near


def test_the_example_of_a_model_and_that_of_a_method(bdlrun, released):
    model = ["model=custom", "model.factory=networks.py:normalised", "+model.options.width=32"]
    method = cases.method("custom", "module=langevin.py steps=200 burn_in=100")
    quiet = ["reference=none", "report.enabled=false"]
    outcome = bdlrun(*model, *method, "+method.options.step_size=2e-4", *quiet)
    assert outcome.metrics["accuracy"] > 0.9


def test_the_example_of_predicting(released):
    shutil.copytree(released["table"]["folder"], "outputs/houses")
    houses = pd.DataFrame({"area": [50.0, 70.0], "side": ["north", "south"]}, index=["a", "b"])
    frame = runpy.run_path("examples/own-data.py", {"new_houses": houses})["frame"]
    assert list(frame.index) == ["a", "b"]
    assert (frame["lower"] < frame["prediction"]).all()


def test_the_example_of_a_figure(released):
    shutil.copytree(released["first_chains"]["folder"], "outputs/RUN")
    runpy.run_path("examples/report.py")
    assert Path("reliability.pdf").read_bytes().startswith(b"%PDF")
