"""The warm start by L-BFGS: that it gets there, what it costs, and what it says."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import bdlrun
from bdlrun.data import Dataset, Split
from bdlrun.methods.training import plateau
from bdlrun.methods.warm_start import WarmStart
from bdlrun.settings import MlpSettings
from bdlrun.settings.conf_folder import method_class
from tests.problems import RawRegression, all_draws, make_problem, random_dataset


def run(problem, kind, **keys):
    method = method_class(kind)(**keys).bind(problem, seed=0)
    with problem.counting_apart() as count:
        draws, state = all_draws(method)
    return draws, method.report(state), count.rows / problem.rows


def warm_started(problem, theta):
    return WarmStart(problem, "extra", 0).run(theta, problem.full_gradients(len(theta)))


@pytest.mark.parametrize(("rows", "noise", "centre"), [(12, 3, 0), (200, 0.01, 30), (4000, 0.1, 5)])
@pytest.mark.parametrize("features", [1, 10])
def test_a_warm_start_from_the_prior_ends_in_the_typical_set(rows, noise, centre, features):
    linear = RawRegression.make(rows, noise, centre, features)
    theta = linear.problem.from_prior(0, "start", range(10))
    assert warm_started(linear.problem, theta).arrived == 10
    assert max(linear.errors(each[None, None].numpy())[0] for each in theta) < 0.3


def test_a_member_moves_alike_alone_and_beside_others_and_pays_for_itself():
    problem = RawRegression.make(50, 0.05, 5).problem
    together = problem.from_prior(0, "start", range(3))
    alone = together.clone()
    passes = [warm_started(problem, each).total_passes for each in alone.split(1)]
    assert warm_started(problem, together).total_passes == sum(passes) < 3 * max(passes)
    assert torch.equal(alone, together)


@pytest.mark.parametrize("kind", ["map", "mclmc", "sgld", "vi"])
def test_outputs_far_from_the_start_are_reached_past_an_overflow(kind, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 1))
    counts = rng.poisson(np.exp(9 - 0.5 * x[:, 0]))
    keys = f"method={kind} likelihood=poisson reference=none report.enabled=false"
    keys += " method.usual_budget=1000" * (kind == "sgld")  # a sixth of the preset's length
    result = bdlrun.fit(nn.Linear(1, 1), x, counts, *keys.split(), f"run_dir={tmp_path}")
    assert result.metrics["rmse"] < 1.5 * np.sqrt(counts.mean())
    assert 0 < result.metrics["arrival_passes"] < result.metrics["passes"]


LENGTHS = {
    "map": lambda passes: {"epochs": passes, "holdout": 0},
    "ae": lambda passes: {"budget": passes, "epochs": passes // 2, "holdout": 0},
    "gibbs": lambda passes: {"sweeps": passes, "chains": 1},
    "hmc": lambda passes: {
        "iterations": passes // 4,
        "chains": 1,
        "leapfrog_steps": 4,
        "jitter": 0,
    },
    "mclmc": lambda passes: {"budget": passes},
    **dict.fromkeys(
        ("sgld", "sghmc", "laplace", "swag", "ivon", "vi"),
        lambda passes: {"budget": passes, "chains": 1},
    ),
}


@pytest.mark.parametrize("kind", LENGTHS)
def test_a_given_budget_is_kept_and_one_that_is_too_small_says_so(kind):
    linear = RawRegression.make(60, 0.01, 5, features=8)
    for budget, arrived in ((40, 0), (1600, 1)):
        draws, report, passes = run(linear.problem, kind, **LENGTHS[kind](budget))
        assert passes <= budget + 2  # HMC's start takes a gradient, before and after the warm start
        assert report.metrics["arrived"] == arrived
        assert ("not_arrived" in dict(report.warnings)) != arrived
        assert (linear.errors(draws)[0] < 2) == arrived


@pytest.mark.parametrize("kind", ["map", "mclmc", "laplace"])
def test_without_a_budget_the_warm_start_comes_on_top_of_the_usual_length(kind):
    problem = RawRegression.make(60, 0.01, 5, features=8).problem
    _, report, passes = run(problem, kind)
    usual = run(problem, kind, arrival="none")[2]
    assert passes == pytest.approx(usual + report.metrics["arrival_passes"])
    assert report.metrics["arrival_passes"] > 15


def test_a_training_that_is_too_short_to_tell_claims_no_arrival():
    report = run(make_problem(random_dataset()), "map", epochs=1)[1]
    assert "arrived" not in report.metrics


def test_a_network_is_fitted_down_to_a_small_noise():
    x = np.random.default_rng(0).uniform(-1, 1, (200, 1)).astype(np.float32)
    rows = Split(x, 5 * np.sin(3 * x[:, 0]))
    dataset = Dataset(name="wave", task="regression", train=rows, test=rows)
    problem = make_problem(dataset, MlpSettings(hidden=[12], activation="tanh"), 4.0, 0.02)

    def error(**keys):
        theta = torch.from_numpy(run(problem, "map", **keys)[0][0])
        return (problem.network.outputs(theta, problem.inputs)[..., 0] - problem.targets).std()

    assert error() < 0.02 < 0.1 < error(arrival="none")


def test_held_out_rows_overrule_a_fit_that_has_learned_the_noise(monkeypatch):
    dataset = random_dataset(rows=80)
    problem = make_problem(dataset, MlpSettings(hidden=[40]), variance=100)
    new = replace(problem, inputs=torch.from_numpy(dataset.test.inputs))

    def nll():
        theta = torch.from_numpy(run(problem, "map", holdout=0.25, usual_epochs=400)[0][0])
        targets = torch.from_numpy(dataset.test.targets)
        return -new.log_likelihood(theta, new.inputs, targets).item() / len(targets)

    guarded = nll()
    monkeypatch.setattr(plateau, "STRONG_EVIDENCE", 1e9)
    assert guarded < 1.5 < 3 < nll()


@pytest.mark.parametrize("is_hard", [True, False])
def test_later_members_of_sae_get_lbfgs_only_if_the_second_needed_it(is_hard):
    easy = make_problem(random_dataset(), variance=0.1)
    problem = RawRegression.make(30, 0.01, 2).problem if is_hard else easy
    two, six = (
        run(problem, "sae", usual_budget=budget, chains=1)[1].metrics["arrival_passes"]
        for budget in (102, 110)
    )
    assert (six > two) == is_hard
