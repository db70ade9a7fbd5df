import subprocess
import sys
from functools import cache

import pytest

from bdlrun.cli.composition import compose_config, overrides_of
from bdlrun.data import DATASET_KINDS
from bdlrun.data.published import PUBLISHED
from bdlrun.models import MODEL_KINDS
from bdlrun.settings.conf_folder import choices

REQUIRED = {
    "dataset=images": ["dataset.path=pictures"],
    "dataset=arrays": ["dataset.path=a.npz"],
    "dataset=table": ["dataset.path=a.csv", "dataset.target=y"],
    "dataset=custom": ["dataset.factory=mine.py:rows"],
    "model=transformers": ["model.name=mine"],
    "method=custom": ["method.module=mine.py"],
}


@cache
def composed(*overrides):
    return compose_config([*overrides, *(more for o in overrides for more in REQUIRED.get(o, []))])


@pytest.mark.parametrize(
    ("group", "kinds"),
    [("dataset", DATASET_KINDS), ("model", MODEL_KINDS), ("method", choices("method"))],
)
def test_every_choice_has_a_file_that_composes(group, kinds):
    assert choices(group) == sorted(kinds)
    for kind in kinds:
        assert getattr(composed(f"{group}={kind}"), group).kind == kind


@pytest.mark.parametrize(("presets", "group"), [("preset", "method"), ("model_preset", "model")])
def test_every_preset_belongs_to_a_pairing_and_composes(presets, group):
    pairings = {f"{d}_{c}": (d, c) for d in choices("dataset") for c in choices(group)}
    for preset in choices(presets):
        dataset, choice = pairings[preset]
        config = composed(f"dataset={dataset}", f"{group}={choice}")
        if group == "method":  # the problem never depends on the method
            plain = composed(f"dataset={dataset}", "~preset")
            assert all(
                getattr(config, k) == getattr(plain, k)
                for k in ("dataset", "model", "prior", "likelihood")
            )


@pytest.mark.parametrize("dataset", PUBLISHED)
def test_the_defaults_are_the_problem_of_the_published_reference(dataset):
    assert PUBLISHED[dataset].mismatches(composed(f"dataset={dataset}")) == []


def test_settings_follow_the_dataset_and_the_command_line_wins():
    config = composed("dataset=cifar10")
    assert (config.method.batch_size, config.method.short_optimizer.beta1) == (155, 0.8547)
    config = composed("dataset=cifar10", "model=mlp", "prior.variance=3", "method.batch_size=7")
    assert (config.model.kind, config.prior.variance, config.method.batch_size) == ("mlp", 3, 7)
    assert vars(composed("dataset=mnist", "model=lenet").model) == {"kind": "lenet"}


def test_the_references_warm_up_follows_its_length():
    assert composed("reference_hmc.iterations=4000").reference_hmc.warmup == 1000


@pytest.mark.parametrize("dataset", ["mnist", "fmnist"])
def test_the_gibbs_papers_experiment(dataset):
    config = composed("experiment=gibbs_paper", f"dataset={dataset}")
    method = config.method
    assert (config.dataset.kind, config.model.hidden, config.prior.variance) == (
        dataset,
        [10] * 3,
        10,
    )
    assert (method.sweeps, method.burn_in, method.batch_size, method.adapt) == (
        110_000,
        10_000,
        3000,
        False,
    )
    assert method.proposal_variance == [1e-2, 1e-4, 1e-4, 1e-5]


@pytest.mark.parametrize(
    "overrides",
    [
        *([f"experiment={name}"] for name in choices("experiment")),
        ["dataset=arrays", r"dataset.path='it\'s, (a) b.npz'", "model.hidden=[]"],
        ["model=custom", "model.factory=m.py:f", "+model.options.width=3"],
    ],
)
def test_settings_can_be_turned_back_into_overrides(overrides):
    config = compose_config(overrides)
    assert compose_config(overrides_of(config)) == config


def test_the_library_imports_without_hydra():
    script = "import sys; sys.modules.update(hydra=None, omegaconf=None); import bdlrun.api"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
