"""Runs that take a fraction of a second."""

from contextlib import contextmanager
from dataclasses import asdict, replace
from unittest.mock import patch

import numpy as np

from bdlrun.cli.composition import compose_config
from bdlrun.data import preparation
from bdlrun.experiment import run
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.runs.posterior import RunPosterior
from bdlrun.settings.schemas import config_from

PROBLEM = [
    *("dataset=noisy_xor", "dataset.train_size=60", "model.hidden=[3]", "model.activation=tanh"),
    *("reference=none", "report.enabled=false", "device=cpu", "threads=1"),
]
_TRAINING = ["method.epochs=4", "method.batch_size=20"]
METHODS = {
    "map": ["method=map", "method.epochs=12", "method.batch_size=20"],
    "deep_ensemble": [
        "method=deep_ensemble",
        *_TRAINING,
        "method.budget=20",
        "method.group_size=2",
    ],
    "ae": ["method=ae", *_TRAINING, "method.budget=20", "method.group_size=2"],
    "sae": ["method=sae", *_TRAINING, "method.budget=24", "method.chains=3", "method.group_size=2"],
    "gibbs": [
        *("method=gibbs", "method.sweeps=160", "method.burn_in=50", "method.batch_size=30"),
        *("method.start=map", "method.map_epochs=3", "method.arrival=none"),
    ],
    "hmc": [
        *("method=hmc", "method.iterations=36", "method.warmup=24", "method.leapfrog_steps=3"),
        "method.arrival=none",
    ],
    "sghmc": [
        "method=sghmc",
        "method.budget=28",
        "method.search_lr=false",
        "method.map_epochs=2",
        "method.burn_in=3",
    ],
}
GIBBS = ["method=gibbs", "method.sweeps=100", "method.burn_in=20", "method.arrival=none"]


def config_of(*overrides):
    return compose_config([*PROBLEM, *overrides])


def changed(config, **values):
    """Much faster than composing again. A dict updates a group of settings."""
    settings = asdict(config)
    for key, value in values.items():
        settings[key] = settings[key] | value if isinstance(value, dict) else value
    return config_from(settings)


def run_in(folder, config, **values):
    return run(changed(config, run_dir=str(folder), **values))


def regression_overrides(folder):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(60, 2))
    np.savez(folder / "data.npz", x=inputs, y=inputs[:, 0] * 30 + 100 + rng.normal(size=60))
    fixed = ["prior.variance=1", "likelihood.noise_std=null"]  # Learning them takes a second.
    return [
        "dataset=arrays",
        f"dataset.path={folder / 'data.npz'}",
        "dataset.train_size=null",
        *fixed,
    ]


@contextmanager
def another_preparation():
    """Stands for a later release, which chooses other test rows and leaves the inputs unscaled."""
    choose, fit = preparation.choose_partition, Preprocessor.fit

    def other_rows(raw, settings):
        return choose(raw, replace(settings, seed=settings.seed + 1))

    def unscaled(self, *rows):
        return replace(fit(self, *rows), input_scaling=Scaling())

    with (
        patch.object(preparation, "choose_partition", other_rows),
        patch.object(Preprocessor, "fit", unscaled),
    ):
        yield


def stored_draws(result):
    """By chain and index."""
    pairs = [
        ((chain, index), theta.tolist())
        for draws in RunPosterior(result.folder).draws()
        for chain, index, theta in zip(draws.chains, draws.indices, draws.theta, strict=True)
    ]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def assert_same_result(ours, theirs):
    np.testing.assert_equal(ours.predictions(), theirs.predictions())
    assert ours.metrics | {"seconds": 0} == theirs.metrics | {"seconds": 0}
    assert stored_draws(ours) == stored_draws(theirs)
