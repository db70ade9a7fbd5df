import csv
import json

import numpy as np
import pytest

from bdlrun.runs.result import Result
from tests.commands import QUICK, SHORT_HMC

GIBBS = (
    "method=gibbs",
    "dataset.train_size=60",
    "model.hidden=[3]",
    "reference=none",
    "report.enabled=false",
)


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.full_length
def test_the_default_job_comes_close_to_a_sound_reference(bdlrun):
    outcome = bdlrun()
    metrics, folder = outcome.metrics, outcome.folder
    assert metrics["accuracy"] >= 0.96
    assert metrics["reference_floor_total_variation"] < 0.02 < 3 * metrics["total_variation"] < 0.15
    assert metrics["reference_trusted"] == metrics["resolved"] == 1
    assert "Warning" not in outcome.out
    assert all(
        word in outcome.out for word in ("accuracy", "agreement", "total variation", "floor")
    )
    assert not {"\x1b", "\r"} & set(outcome.out + outcome.err)

    files = {"config.yaml", "run.json", "run.log", "metrics.json", "curve.csv", "report.html"}
    assert files <= {path.name for path in folder.iterdir()}
    predictions = np.load(folder / "predictions.npz")
    assert np.mean(predictions["probs"].argmax(1) == predictions["targets"]) == metrics["accuracy"]
    curve = rows_of(folder / "curve.csv")
    assert (
        float(curve[0]["total_variation"])
        > float(curve[-1]["total_variation"])
        == metrics["total_variation"]
    )
    assert json.loads((folder / "run.json").read_text())["status"] == "finished"


def test_the_same_seed_gives_the_same_result(bdlrun):
    first, again, other = (
        Result.load(bdlrun(*QUICK, "reference=none", f"seed={seed}", f"run_dir=run{i}").folder)
        for i, seed in enumerate((3, 3, 4))
    )
    assert np.array_equal(first.predictions()["probs"], again.predictions()["probs"])
    assert not np.allclose(first.predictions()["probs"], other.predictions()["probs"])
    assert first.record["problem_id"] == other.record["problem_id"]


def test_regression_is_reported_in_the_targets_units(bdlrun):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(300, 2))
    np.savez("line.npz", x=inputs, y=1000 + 50 * inputs[:, 0] + 5 * rng.normal(size=300))
    line = (
        "dataset=arrays",
        "dataset.path=line.npz",
        "model.hidden=[]",
        "likelihood.noise_std=0.1",
    )
    hmc = ("method.iterations=300", "method.leapfrog_steps=4", "reference_hmc.leapfrog_steps=4")
    outcome = bdlrun(*line, "method=hmc", *hmc, "report.enabled=false")
    metrics, predictions = outcome.metrics, np.load(outcome.folder / "predictions.npz")
    assert metrics["rmse"] == pytest.approx(
        np.std(predictions["mean"] - predictions["targets"]), rel=0.05
    )
    assert metrics["rmse"] == pytest.approx(5, rel=0.2)
    assert predictions["std"].mean() == pytest.approx(
        predictions["samples"].std(1).mean(), rel=0.02
    )
    assert predictions["std"].mean() == pytest.approx(5, rel=0.15)
    # Two exact samplers differ only by the errors of their chains.
    assert metrics["w1"] < 3 * metrics["reference_floor_w1"] < 0.01
    assert "accuracy" not in metrics


@pytest.mark.parametrize(("per", "table"), [("layer", "acceptance"), ("block", "blocks")])
def test_tuned_variances_can_be_passed_back(bdlrun, per, table):
    tuned = bdlrun(*GIBBS, "method.sweeps=40", f"method.adapt_per={per}").folder / f"{table}.csv"
    again = bdlrun(
        *GIBBS, "method.sweeps=4", "method.adapt=false", f"method.proposal_variance={tuned}"
    )
    variances = [
        [row["proposal_variance"] for row in rows_of(path)]
        for path in (tuned, again.folder / tuned.name)
    ]
    assert variances[0] == variances[1]
    assert "Acceptance after burn-in" in again.out


def test_a_chain_length_scores_the_last_sweeps(bdlrun):
    fixed = (
        *GIBBS,
        "method.sweeps=60",
        "method.arrival=none",
        "method.adapt=false",
        "method.thin=2",
    )
    whole = bdlrun(*fixed, "method.burn_in=10", "evaluation.chain_lengths=[20,50,70]")
    rows = rows_of(whole.folder / "chain_length.csv")
    expected = [bdlrun(*fixed, "method.burn_in=40").metrics["nll"], whole.metrics["nll"]]
    assert [float(row["nll"]) for row in rows] == pytest.approx(expected, rel=1e-6)
    assert "No score for chain lengths [70]" in whole.out


def test_keep_rejected_is_labelled_on_each_table(bdlrun):
    outcome = bdlrun(*GIBBS, "method.sweeps=8", "method.keep_rejected=true")
    assert outcome.out.count("(not a valid sampler)") >= 2


def test_validation_rows_are_scored_and_never_trained_on(bdlrun):
    outcome = bdlrun(*QUICK, "reference=none", "dataset.validation=0.25")
    assert Result.load(outcome.folder).record["train_rows"] == 45
    assert (15 * outcome.metrics["val_accuracy"]) == pytest.approx(
        round(15 * outcome.metrics["val_accuracy"])
    )


def test_foreign_images_are_told_from_the_test_set(bdlrun, real_data):
    data = f"data_dir={real_data('MNIST', 'FashionMNIST')}"
    model = ("model.hidden=[50]", "model.activation=relu", "prior.variance=0.1")
    short = (
        "dataset.train_size=1000",
        "method.budget=50",
        "method.epochs=10",
        "report.enabled=false",
    )
    outcome = bdlrun(
        "method=ae", "dataset=mnist", "ood=fmnist", "reference=none", data, *model, *short
    )
    assert outcome.metrics["ood_auroc"] > 0.7


def test_a_long_run_says_so_and_names_what_shortens_it(bdlrun, monkeypatch):
    monkeypatch.setattr("bdlrun.runs.driver._LONG_RUN_SECONDS", 0)
    monkeypatch.setattr("bdlrun.runs.driver._SECONDS_TO_KNOW_THE_PACE", 1e-9)
    outcome = bdlrun(*QUICK, "method.budget=12", "reference=none")
    assert outcome.err.count("This run will take about") == 1
    assert "method.budget" in outcome.err


def test_an_overflow_ends_the_run_with_a_message_and_a_logged_traceback(bdlrun, tmp_path):
    wild = ("model.activation=relu", "method.optimizer.lr=1e30")
    outcome = bdlrun(*QUICK, *wild, "reference=none", "run_dir=run")
    assert outcome.status == 1
    assert "non-finite in epoch" in outcome.err
    assert "Traceback" not in outcome.err
    assert "Traceback" in (tmp_path / "run/run.log").read_text()
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "failed"


class TestReferences:
    def test_our_own_hmc_is_made_once_for_a_problem(self, bdlrun, tmp_path):
        first = bdlrun(*QUICK, *SHORT_HMC)
        second = bdlrun(*QUICK, *SHORT_HMC, "method=ae", "seed=1")
        assert "HMC reference" in first.err
        assert "HMC reference" not in second.err
        assert "too poor to judge by" in second.out
        bdlrun(*QUICK, *SHORT_HMC, "prior.variance=1")
        assert len(list((tmp_path / "data/references").iterdir())) == 2

    def test_hmc_is_not_scored_against_itself(self, bdlrun):
        same = ("method.iterations=16", "method.leapfrog_steps=3", "report.enabled=false")
        assert (
            bdlrun("method=hmc", "dataset.train_size=60", *same, *SHORT_HMC).metrics[
                "total_variation"
            ]
            > 0
        )

    def test_where_hmc_is_dear_one_line_says_how_to_get_one(self, bdlrun):
        outcome = bdlrun(*QUICK, "reference_hmc.iterations=1000000")
        (line,) = [line for line in outcome.out.splitlines() if "No reference" in line]
        assert "reference=hmc" in line
        assert "agreement" not in outcome.metrics

    def test_a_run_or_a_file_can_be_the_reference(self, bdlrun):
        folder = bdlrun(*QUICK, "reference=none").folder
        np.savetxt("probs.txt", np.load(folder / "predictions.npz")["probs"])
        for path in (folder, "probs.txt"):
            assert bdlrun(*QUICK, f"reference={path}").metrics["total_variation"] < 1e-6
        assert "Not comparable" in bdlrun(*QUICK, f"reference={folder}", "prior.variance=5").out
        refused = bdlrun(*QUICK, f"reference={folder}", "dataset.seed=1")
        assert (refused.status, "other test rows" in refused.err) == (2, True)

    def test_the_published_one_is_taken_only_for_its_own_problem(self, bdlrun, real_data):
        data = f"data_dir={real_data('dermamnist', 'hmc')}"
        derma = (
            "method=map",
            "method.epochs=1",
            "dataset=dermamnist",
            data,
            "report.enabled=false",
        )
        assert bdlrun(*derma).metrics["reference_accuracy"] == 0.77
        assert (
            "for another problem (dataset.train_size"
            in bdlrun(*derma, "dataset.train_size=900").out
        )
        forced = bdlrun(*derma, "dataset.train_size=900", "reference=published")
        assert "agreement" in forced.metrics
        assert "Not comparable" in forced.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("methd=sae", "Did you mean method?"),
        ("method.budgett=5", "Did you mean method.budget?"),
        ("method=gibbs method.budget=5", "For method=gibbs"),
        ("method.optimizer.rl=1", "method.optimizer.rl"),
        ("+method.typo=1", "keys are fixed"),
        ("+typo=1", "no config key typo"),
        ("~method", "method"),
        ("method=gibs", "Did you mean gibbs?"),
        ("dataset=nope", "Choose from"),
        ("experiment=nope", "gibbs_paper"),
        ("preset=typo", "no preset"),
        ("method.kind=ae", "Use method=ae"),
        ("sae", "neither a command nor KEY=VALUE"),
        ("seed=abc", "wrong type"),
        ("method.budget=2.5", "a whole number"),
        ("seed=2.5", "wrong type"),
        ("model.hidden=5", "model.hidden"),
        ("model.hidden=[a]", "model.hidden"),
        ("model.hidden=[3", "Cannot parse"),
        ("prior=3", "prior"),
        ("seed=0,1", "Add -m"),
        ("seed=-1", "at least 0"),
        ("prior.variance=0", "above 0"),
        ("prior.variance=nan", "finite"),
        ("method.holdout=1", "below 1"),
        ("model.activation=rleu", "one of relu"),
        ("method.budget=50", "too small for one member"),
        ("method.chains=20", "too small to start 20 chains"),
        ("method=gibbs method.burn_in=9000", "leaves no draw"),
        ("method=gibbs method.proposal_variance=[1,2,3]", "has 3 values"),
        ("method=gibbs method.proposal_variance=big", "neither a number"),
        ("method.perturb_targets=true", "needs Gaussian noise"),
        ("likelihood.noise_std=1", "is for regression"),
        ("model=lenet", "at least 12 x 12"),
        ("model=cnn_lstm", "does not fit"),
        ("dataset=arrays", "dataset.path"),
        ("dataset=mnist", "train-images"),
        ("reference=published", "No HMC reference is published"),
        ("reference=hcm", "does not exist"),
        ("device=gpu", "auto, cpu, cuda"),
        ("device=cuda:99", "is not there"),
    ],
)
def test_a_mistake_gives_one_message_before_any_work(bdlrun, tmp_path, arguments, message):
    outcome = bdlrun(*arguments.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err.startswith("bdlrun: ")
    assert message in outcome.err
    assert not list(tmp_path.rglob("run.json"))


def test_help_is_our_own(bdlrun):
    text = bdlrun("--help").out
    assert "bdlrun method=gibbs dataset=mnist" in text
    assert "powered by Hydra" not in text
