"""`dataset.labels=teacher`."""

from pathlib import Path

import numpy as np
import pytest
import torch

from bdlrun import likelihoods
from bdlrun.runs.files import read_csv
from bdlrun.runs.result import Result
from bdlrun.runs.teacher import Teacher, teacher_scores
from tests.commands import QUICK

TEACHER = "dataset.labels=teacher"


def scores(likelihood, truth, draws):
    terms = Teacher(likelihood, truth, np.random.default_rng(0)).terms(draws.double())
    means = {
        name: term.logsumexp(0) - np.log(len(draws)) if "density" in name else term.mean(0)
        for name, term in terms.items()
    }
    return teacher_scores({name: mean.numpy() for name, mean in means.items()})


def test_one_networks_kl_for_classes_is_exact_and_its_joint_one_ten_times_that():
    truth, other = torch.randn(2, 2000, 3).double()
    found = scores(likelihoods.Categorical().for_targets(3), truth, other[None])
    kl = (truth.softmax(1) * (truth.log_softmax(1) - other.log_softmax(1))).sum(1).mean().item()
    assert found["teacher_kl"] == pytest.approx(kl)
    assert found["joint_kl"] == pytest.approx(10 * kl, rel=0.05)


def test_the_kl_for_quantities_is_that_of_two_gaussians():
    truth = torch.randn(1000, 1)
    found = scores(likelihoods.Gaussian(noise_std=0.5), truth, truth[None] + 0.5)
    assert found["teacher_kl"] == pytest.approx(0.5, rel=0.03)


def test_only_the_joint_kl_tells_doubt_about_the_model_from_noise():
    likelihood, truth = likelihoods.Categorical().for_targets(2), torch.tensor([[20.0, 0]] * 500)
    doubting = scores(likelihood, truth, torch.stack([truth, truth.flip(1)]))
    noisy = scores(likelihood, truth, 0 * truth[None])
    assert doubting == pytest.approx({"teacher_kl": np.log(2), "joint_kl": np.log(2)}, rel=1e-4)
    assert noisy == pytest.approx({"teacher_kl": np.log(2), "joint_kl": 10 * np.log(2)}, rel=1e-4)


@pytest.mark.parametrize("problem", ["gap", "outliers", "uneven_noise", "moons"])
def test_the_labels_are_the_priors_and_no_reference_is_made(bdlrun, problem):
    keys = f"dataset=suite/{problem}", "method=mclmc", "report.enabled=false"
    given, first, again, other = (
        Result.load(bdlrun(*keys, *more).folder)
        for more in ([], [TEACHER], [TEACHER, "seed=1"], [TEACHER, "dataset.seed=1"])
    )
    targets = [run.predictions()["targets"] for run in (given, first, again, other)]
    assert [np.array_equal(targets[1], each) for each in targets] == [False, True, True, False]
    assert first.record["reference"] is None
    assert "teacher_kl" not in given.metrics
    # The training labels are the same teacher's, so the posterior has learned it.
    assert 0 < first.metrics["teacher_kl"] < min(0.3, first.metrics["joint_kl"])


@pytest.mark.parametrize(
    "keys",
    [
        ["dataset.target=[a,b]"],
        ["dataset.target=count", "likelihood=poisson", "prior=laplace"],
        ["dataset.target=a", "dataset.validation=0.2", "prior.variance=auto"],
    ],
)
def test_it_labels_a_users_table(bdlrun, keys):
    rows = np.random.default_rng(0).normal(100, 10, (60, 4))
    rows[:, 3] = np.arange(60) % 25
    np.savetxt("t.csv", rows, delimiter=",", header="x,a,b,count", comments="")
    table = "dataset=table", "dataset.path=t.csv", "prior.variance=0.1", "method=map"
    outcome = bdlrun(*table, *keys, TEACHER, "method.epochs=3")
    assert outcome.status == 0, outcome.err
    assert outcome.metrics["joint_kl"] > outcome.metrics["teacher_kl"] > 0


def test_a_teacher_of_nearly_one_class_is_named(bdlrun):
    narrow = "prior.variance=1e-6", "+prior.layers={output.bias:400}"
    assert "gives one class to" in bdlrun(*QUICK, TEACHER, *narrow).out
    assert "gives one class to" not in bdlrun(*QUICK, TEACHER).out


def test_compare_gives_each_seed_a_teacher_and_ranks_by_it(bdlrun):
    keys = "dataset=suite/gap", TEACHER, "--methods", "mclmc,map", "--budget", "400"
    assert "the least KL from the teacher" in bdlrun("compare", *keys, "--out", "c").out
    rows = read_csv(Path("c/summary.csv"))
    assert [(row["folds"], row["runs"]) for row in rows] == [("3", "3")] * 2


def test_a_run_that_has_no_reference_for_its_cost_names_teachers(bdlrun):
    declined = bdlrun(*QUICK, "reference_hmc.iterations=100000000").out
    assert f"bdlrun compare {TEACHER}" in declined
