"""`bdlrun suite`, and the references that ship with it."""

from pathlib import Path

import numpy as np
import pytest

from bdlrun.cli.composition import compose_config
from bdlrun.data.references import shipped
from bdlrun.experiment.assembly import assemble
from bdlrun.experiment.references.choice import choose_reference
from bdlrun.runs.files import read_csv
from bdlrun.settings.conf_folder import choices
from bdlrun.settings.dataset import SUITE_PROBLEMS


def chosen(name, *keys):
    config = compose_config([f"dataset=suite/{name}", *keys])
    return choose_reference(config, assemble(config))


@pytest.mark.parametrize("name", SUITE_PROBLEMS)
def test_each_problem_has_a_trusted_reference(name):
    choice = chosen(name)
    assert choice.identity.startswith("suite:")
    assert choice.get(None).quality["reference_trusted"] == 1


def test_the_files_are_those_of_the_problems_and_are_small():
    files = list(shipped.SUITE_FOLDER.iterdir())
    assert sorted(file.stem for file in files) == choices("dataset/suite") == sorted(SUITE_PROBLEMS)
    assert sum(file.stat().st_size for file in files) < 3_000_000


@pytest.mark.parametrize(
    "key",
    [
        "prior.variance=2",
        "+prior.layers.hidden1=0.01",
        "dataset.seed=1",
        "model.hidden=[8]",
        "method.temperature=0.5",
        "reference_hmc.iterations=100",
        "reference_checked.tolerance=0.001",
    ],
)
def test_an_altered_problem_does_not_get_the_shipped_reference(key):
    assert chosen("gap", key).identity.startswith(("hmc:", "checked:"))


def test_the_default_problem_has_a_shipped_reference_for_every_method_and_seed():
    for keys in ([], ["method=mclmc", "seed=3"]):
        config = compose_config(keys)
        reference = choose_reference(config, assemble(config)).given
        assert reference.identity.startswith("shipped:")
    assert reference.quality["reference_trusted"] == 1
    assert reference.quality["reference_error"] < 0.002


@pytest.mark.parametrize(
    "keys", [["dataset=uci", "dataset.standardize_on=all"], ["dataset=suite/gap"]]
)
def test_a_shipped_regression_has_a_small_error_and_samples_in_the_targets_unit(real_data, keys):
    real_data("uci")
    config = compose_config(keys)
    setup = assemble(config)
    reference = choose_reference(config, setup).given
    errors = reference.values.mean(1) - setup.dataset.test.targets
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(
        reference.quality["reference_rmse"], rel=0.01
    )
    assert reference.quality["reference_error"] < 0.05


@pytest.mark.parametrize("key", ["reference=hmc", "dataset.train_size=100", "prior.variance=1"])
def test_another_problem_on_digits_or_a_request_gets_a_reference_of_its_own(key):
    config = compose_config([key])
    assert choose_reference(config, assemble(config)).own


def test_one_table_ranks_the_methods_by_their_mean(bdlrun):
    keys = "--methods", "map,mclmc", "--problems", "gap,moons", "--seeds", "1", "--budget", "300"
    outcome = bdlrun("suite", *keys, "--out", "s")
    assert outcome.status == 0, outcome.err
    rows, cells = read_csv(Path("s/suite.csv")), read_csv(Path("s/summary.csv"))
    assert [row["method"] for row in rows] == ["mclmc", "map"]
    of_map = [float(cell["total_variation"]) for cell in cells if cell["method"] == "map"]
    assert len(of_map) == 2
    assert f"{np.mean(of_map):.3f}" in rows[1]["mean"]
    assert outcome.out.count("Total variation to the posterior") == 1
    assert "Total variation to the posterior" in Path("s/report.html").read_text()
    assert not list(Path().rglob("references"))
    assert {"passes-gap.svg", "passes-moons.svg"} < {p.name for p in Path("s/figures").iterdir()}


FAILS_ON_REGRESSION = """
def init(problem, chains):
    return problem.initial(0, range(chains))

def step(problem, theta):
    theta = theta + 1e-3 * problem.value_and_gradient(theta)[1]
    theta = theta * (float("nan") if problem.targets.is_floating_point() else 1)
    return theta, theta
"""


def test_a_sampler_that_fails_on_one_problem_is_known_by_its_files_name(bdlrun):
    Path("my-sampler_5%.py").write_text(FAILS_ON_REGRESSION)
    keys = "--problems", "linear,logistic", "--seeds", "1", "--budget", "60", "--out", "s"
    outcome = bdlrun("suite", "--methods", "my-sampler_5%.py", *keys)
    (row,) = read_csv(Path("s/suite.csv"))
    assert (row["method"], row["linear"]) == ("my-sampler_5%", "failed")
    assert 0 < float(row["logistic"]) < 1
    for text in (outcome.out, Path("s/report.html").read_text()):
        assert "my-sampler_5% failed on linear: Your method gave non-finite values" in text
    assert r"problem & my-sampler\_5\% \\" in Path("s/suite.tex").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--problems", "gaps"], "few_rows"), (["prior.variance=2"], "compare dataset=suite/")],
)
def test_what_the_suite_cannot_do_has_a_remedy(bdlrun, arguments, words):
    outcome = bdlrun("suite", *arguments)
    assert (outcome.status, words in outcome.err) == (2, True)
