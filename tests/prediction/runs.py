"""Tiny finished runs to predict with."""

import numpy as np

from bdlrun.experiment import run
from bdlrun.methods import DeepEnsemble
from bdlrun.settings import Config, MlpSettings, ReportSettings


def fit(folder, dataset, **keys):
    defaults = {
        "model": MlpSettings(hidden=[4]),
        "method": DeepEnsemble(budget=15, epochs=5),
        "report": ReportSettings(enabled=False),
    }
    config = Config(
        dataset=dataset, reference="none", device="cpu", run_dir=str(folder), **defaults | keys
    )
    run(config)
    return folder


def own_predictions(folder):
    with np.load(folder / "predictions.npz") as arrays:
        return dict(arrays)
