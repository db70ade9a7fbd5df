"""What release 0.1.0 stored opens whole, and its stopped runs resume."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bdlrun as api
from bdlrun.errors import UsageError
from bdlrun.runs.files import read_csv
from bdlrun.runs.result import Result
from tests.release import cases
from tests.release.conftest import FIXTURES
from tests.release.resuming import checked_resumption

COMMANDS = {name: command for name, (command, _) in cases.INTERRUPTED.items()} | cases.FINISHED
STOPPED = [*cases.INTERRUPTED, "fit_interrupted"]
FINISHED = [*cases.FINISHED, "fit", "fit_pictures"]


RELEASED_BELIEF = "prior.variance=0.2", "likelihood.noise_std=null"


def give(name, *more):
    if name in cases.FITS:
        return cases.fit(name, *more)
    return api.run(*cases.COMMON, *COMMANDS[name], *more)


def resume(name, released, **options):
    if name in cases.FITS:
        x, y, *test = np.load(f"{cases.FITS[name][1]}.npz").values()
        options |= {"module": cases.module_of(name), "inputs": x, "targets": y, "test": test}
    return api.resume(released[name]["folder"], trust_code=True, **options)


def posterior_of(name, released):
    module = cases.module_of(name) if name in cases.FITS else None
    return api.load(released[name]["folder"], module=module, trust_code=True)


@pytest.mark.parametrize("name", STOPPED)
def test_an_interrupted_run_resumes_in_its_folder(released, name):
    expected = released[name]
    result = checked_resumption(expected["folder"], partial(resume, name, released), expected)
    assert len(result.record["attempts"]) == 2


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_is_shown_as_it_is(bdlrun, released, name):
    assert bdlrun("resume", released[name]["folder"]).metrics == released[name]["metrics"]


@pytest.mark.parametrize(
    ("name", "longer", "more_draws"),
    [
        ("regression", ["method.budget=36"], 6),
        ("table", ["method.budget=20"], 2),
        ("first_chains", ["method.iterations=20"], 12),
        ("remarks", ["method.sweeps=60"], 20),
        ("factory_finished", ["method.budget=20", "model.factory=networks.py:normalised"], 2),
    ],
)
def test_a_run_can_be_continued(bdlrun, released, name, longer, more_draws):
    metrics = bdlrun(
        f"continue_from={released[name]['folder']}", *longer, "report.enabled=false"
    ).metrics
    assert metrics["draws"] == released[name]["metrics"]["draws"] + more_draws


def test_a_fit_can_be_continued(released):
    result = cases.fit("fit", f"continue_from={released['fit']['folder']}", "method.budget=20")
    assert result.metrics["draws"] == 5


@pytest.mark.parametrize(
    ("name", "distance"),
    [("regression", "w1"), ("table", "w1"), ("factory_finished", "total_variation")],
)
def test_a_run_can_be_scored(bdlrun, released, name, distance):
    code = ["model.factory=networks.py:normalised"] * (name == "factory_finished")
    outcome = bdlrun("score", released[name]["folder"], *cases.OWN_HMC, *code, "--out", "s.json")
    assert outcome.status == 0, outcome.err
    scores = json.loads(Path("s.json").read_text())
    assert scores["nll"] == released[name]["metrics"]["nll"]
    assert scores[distance] > 0


@pytest.mark.parametrize(("name", "is_a_chain"), [("first_chains", True), ("regression", False)])
def test_a_run_can_be_exported(bdlrun, released, name, is_a_chain):
    outcome = bdlrun("export", released[name]["folder"], "--out", "draws.nc")
    assert outcome.status == 0, outcome.err
    assert ("not a Markov chain" in " ".join((outcome.out + outcome.err).split())) != is_a_chain


def test_a_pool_can_be_scored(bdlrun, released):
    assert bdlrun("score", released["pool"]["folder"], "--out", "s.json").status == 0
    scores, stored = json.loads(Path("s.json").read_text()), Result.load("outputs/pool").metrics
    assert {name: scores[name] for name in stored} == stored


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        *(("regression", "values"), ("fit", "values"), ("fit_pictures", "pictures")),
        *(("factory_finished", "classes"), ("pool", "classes")),
    ],
)
def test_a_posterior_gives_its_runs_predictions(released, name, arrays):
    frame = posterior_of(name, released).predict_frame(np.load(f"{arrays}.npz")["x_test"])
    stored = Result.load(released[name]["folder"]).predictions()
    ours = frame.filter(like="prob_") if "probs" in stored else frame["prediction"]
    np.testing.assert_allclose(ours, stored.get("probs", stored.get("mean")), rtol=1e-5)


def test_a_table_run_predicts_by_column_name(bdlrun, released):
    houses = pd.read_csv("houses.csv")
    houses[["side", "area"]].to_csv("new.csv", index=False)
    assert bdlrun("predict", released["table"]["folder"], "new.csv", "--out", "o.csv").status == 0
    stored = Result.load(released["table"]["folder"]).predictions()
    by_price = dict(zip(houses["price"], pd.read_csv("o.csv")["prediction"], strict=True))
    np.testing.assert_allclose([by_price[y] for y in stored["targets"]], stored["mean"], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "like", "key"), [("pool", "first_chains", "probs"), ("regression",) * 2 + ("mean",)]
)
def test_old_runs_pool_with_new_ones(bdlrun, released, name, like, key):
    keys = ["seed=5", *RELEASED_BELIEF, *["method.target_acceptance=0.75"] * (name == "pool")]
    members = [Result.load(released[name]["folder"]), give(like, *keys)]
    pool = Result.load(bdlrun("pool", *(m.folder for m in members), "--out", "more").folder)
    weights = [member.metrics["draws"] for member in members]
    expected = np.average([member.predictions()[key] for member in members], 0, weights)
    np.testing.assert_allclose(pool.predictions()[key], expected)


def test_the_runs_make_a_table(bdlrun, released):
    shutil.copytree(FIXTURES / "outputs", "outputs")
    outcome = bdlrun("table", "outputs", "--out", "table")
    rows = read_csv(Path("table/table.csv"))
    assert sorted(int(row["seeds"]) for row in rows) == [1] * 7 + [2]
    assert outcome.out.count("has not finished") == len(STOPPED)
    assert "To stay within" not in outcome.out


def with_a_patch(monkeypatch):
    """An edit that the release's identity cannot see, since no file of the model's changes."""
    monkeypatch.setattr("torch.nn.ReLU.forward", lambda _, inputs: inputs.abs())


def test_a_run_of_a_network_that_has_changed_is_not_resumed(released, monkeypatch):
    with_a_patch(monkeypatch)
    with pytest.raises(UsageError, match="other code or values for the network"):
        resume("factory", released, same_code=True)


def test_a_posterior_without_a_probe_checks_what_it_can(released, monkeypatch, caplog):
    posterior_of("fit", released)
    assert "stored no probe" in caplog.text
    with_a_patch(monkeypatch)
    with pytest.raises(UsageError, match="own test predictions"):
        posterior_of("factory_finished", released)


def test_a_run_of_a_network_that_has_changed_is_not_scored(bdlrun, released, monkeypatch):
    with_a_patch(monkeypatch)
    outcome = bdlrun("score", released["factory_finished"]["folder"], cases.FACTORY[1])
    assert (outcome.status, "the network: its code" in outcome.err) == (2, True), outcome.err
