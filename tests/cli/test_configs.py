import subprocess
import sys
from dataclasses import asdict, replace
from functools import cache
from itertools import product

import hydra
import pytest
import yaml

from bdlrun import methods
from bdlrun.cli.composition import compose_config
from bdlrun.data import DATASET_KINDS
from bdlrun.data.published import PUBLISHED
from bdlrun.models import MODEL_KINDS
from bdlrun.runs.result import Result
from bdlrun.settings.conf_folder import (
    CONF,
    LIBRARY_GROUPS,
    choices,
    class_defaults,
    named_class,
    packaged_keys,
    preset_file,
)

REQUIRED = {
    "dataset=images": ["dataset.path=pictures"],
    "dataset=arrays": ["dataset.path=a.npz"],
    "dataset=table": ["dataset.path=a.csv", "dataset.target=y"],
    "dataset=custom": ["dataset.factory=mine.py:rows"],
    "model=transformers": ["model.name=mine"],
}


@cache
def composed(*overrides):
    return compose_config([*overrides, *(more for o in overrides for more in REQUIRED.get(o, []))])


@pytest.mark.parametrize(
    ("group", "kinds"),
    [("dataset", DATASET_KINDS), ("model", MODEL_KINDS)],
)
def test_every_choice_has_a_file_that_composes(group, kinds):
    assert choices(group) == sorted(kinds)
    for kind in kinds:
        assert getattr(composed(f"{group}={kind}"), group).kind == kind


@pytest.mark.parametrize(("presets", "group"), [("preset", "method"), ("model_preset", "model")])
def test_every_pairing_that_has_a_preset_composes_and_no_preset_is_unused(presets, group):
    """The other pairings share no keys, so they compose if each of their two choices does."""
    unused = set(choices(presets))
    for dataset, choice in product(choices("dataset"), choices(group)):
        if (preset := preset_file(f"{dataset}_{choice}")) in choices(presets):
            assert (
                getattr(composed(f"dataset={dataset}", f"{group}={choice}"), group).kind == choice
            )
            unused.discard(preset)
    assert not unused


def test_the_problem_never_depends_on_the_method():
    for preset in choices("preset"):
        keys = yaml.safe_load((CONF / "preset" / f"{preset}.yaml").read_text())
        assert set(keys) - {"defaults"} == {"method"}
        assert set(keys.get("defaults", [])) <= {"_self_", *choices("preset")}


@pytest.mark.parametrize("experiment", choices("experiment"))
def test_an_experiment_composes_and_changes_the_settings(experiment):
    assert composed(f"experiment={experiment}") != composed()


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


@pytest.mark.parametrize("group", LIBRARY_GROUPS)
def test_each_choice_has_the_keys_and_the_defaults_of_its_class_and_explains_them(group):
    for kind in choices(group):
        cls = named_class(group, kind)
        defaults = class_defaults(group, kind)
        names = {
            name: dict.fromkeys(value) if isinstance(value, dict) else None
            for name, value in defaults.items()
        }
        assert packaged_keys(group, kind) == names, f"update {kind} in conf/library.yaml"
        built = compose_config([f"{group}={kind}", "prior.variance=1"])
        assert getattr(built, group).kind == kind
        assert asdict(getattr(built, group)) == asdict(cls())
        assert [name for name in names if f"\n    {name}: " not in cls.__doc__] == [], kind


def test_a_key_below_another_leaves_its_neighbours_at_the_methods_own_defaults():
    default = methods.SAE().short_optimizer
    assert default != methods.Adam()
    method = composed("method.short_optimizer.lr=0.3").method
    assert method.short_optimizer == replace(default, lr=0.3)


def test_an_interpolation_sees_defaults_and_objects():
    path = "run_dir=${method.kind}-${prior.mean}-${reference_hmc.chains}"
    assert composed(path).run_dir == "sae-zero-4"
    assert compose_config([path], method=methods.VI()).run_dir == "vi-zero-4"


def test_one_command_leaves_nothing_for_the_next():
    first = compose_config([])
    compose_config(["seed=5", "method.optimizer.lr=1", "+prior.layers.a=2", "model.hidden=[1]"])
    assert compose_config([]) == first


def test_python_values_stay_as_they_are_and_overrides_win_over_them():
    text = "it's, (a) ${b}.npz"
    values = {"dataset": "arrays", "dataset.path": text, "seed": 1, "method": "sae"}
    config = compose_config(["seed=2"], values)
    assert (config.dataset.path, config.seed) == (text, 2)
    assert config.method.short_epochs == 50  # of the preset


def test_cfg_prints_the_defaults_of_the_classes_under_the_presets(bdlrun):
    printed = yaml.safe_load(bdlrun("method=gibbs", "dataset=mnist", "--cfg", "job").out)
    assert (printed["method"]["block_size"], printed["method"]["batch_size"]) == (10, 3000)
    assert printed["prior"]["scaling"] == "none"


def test_an_experiment_may_come_from_a_folder_of_ones_own(bdlrun, tmp_path):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/brief.yaml").write_text(
        "# @package _global_\n"
        "defaults: [override /method: map, override /dataset: noisy_xor]\n"
        "method: {epochs: 2}\nreference: none\nreport: {enabled: false}\n"
    )
    command = ("experiment=brief", "--config-dir", "mine")
    assert Result.load(bdlrun(*command).folder).config.method == methods.MAP(epochs=2)
    mistyped = bdlrun(*command, "method.epocs=1")
    assert (mistyped.status, "method.epocs is no config key" in mistyped.err) == (2, True)


def test_a_program_that_uses_hydra_itself_can_compose_and_keeps_its_own(tmp_path):
    (tmp_path / "own.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose_config(["model=cnn", "method=vi", "prior=laplace"]).method.kind == "vi"
        assert hydra.compose("own").answer == 42


def test_the_library_imports_without_hydra():
    script = "import sys; sys.modules.update(hydra=None, omegaconf=None); import bdlrun.api"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
