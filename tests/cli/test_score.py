import json
from pathlib import Path

import numpy as np
import pytest

from bdlrun.runs.result import Result
from tests.commands import QUICK, SHORT_HMC


def scored(bdlrun, *arguments):
    outcome = bdlrun("score", *arguments, "--out", "scores.json")
    assert outcome.status == 0, outcome.err
    return json.loads(Path("scores.json").read_text())


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_scoring_afterwards_gives_what_the_run_would_have(bdlrun, task):
    data = []
    if task == "regression":
        inputs = np.random.default_rng(0).normal(size=(100, 2))
        np.savez("line.npz", x=inputs, y=100 + 20 * inputs[:, 0])
        data = ["dataset=arrays", "dataset.path=line.npz", "method=sae"]
        data += ["prior.variance=1", "likelihood.noise_std=0.3"]
    expected = bdlrun(*data, *QUICK, *SHORT_HMC).metrics
    folder = bdlrun(*data, *QUICK, *SHORT_HMC, "reference=none").folder
    before = (folder / "metrics.json").read_bytes()
    found = scored(bdlrun, folder)
    # The two runs drew their samples with other noise.
    noisy = {
        n: found[n] for n in ("seconds", "crps", "w1_by_samples", "w2_by_samples") if n in found
    }
    assert found == pytest.approx(expected | noisy, rel=1e-5)
    for name in noisy.keys() - {"seconds"}:
        assert 0 < abs(found[name] / expected[name] - 1) < 0.1
    expected = found
    assert (folder / "metrics.json").read_bytes() == before

    values = np.load(folder / "predictions.npz")["samples" if data else "probs"]
    np.savetxt("theirs.csv", values, delimiter=",")
    found = scored(bdlrun, "theirs.csv", *data, QUICK[0], *SHORT_HMC)
    for name in ("crps",) if data else ("accuracy", "nll", "total_variation"):
        assert found[name] == pytest.approx(expected[name], rel=1e-5)
    if data:  # A file has only samples.
        assert found["w1"] == found["w1_by_samples"]
        assert found["w1"] == pytest.approx(expected["w1_by_samples"], rel=0.02)


def test_what_cannot_be_scored_is_refused(bdlrun):
    folder = bdlrun(*QUICK, "reference=none").folder
    np.save("short.npy", np.full((7, 10), 0.1))
    for arguments, message in [
        (["nothing.csv"], "does not exist"),
        (["short.npy"], "450"),
        ([folder, "prior.variance=9"], "another problem"),
        ([folder, "evaluation.ece_bins=3"], "cannot change them"),
        ([folder, "--out", folder / "metrics.json"], "would overwrite"),
    ]:
        outcome = bdlrun("score", *arguments)
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_a_rounded_zero_gives_no_nll_and_a_misordered_reference_is_doubted(bdlrun):
    np.save("zeros.npy", np.eye(10)[np.zeros(450, int)])
    outcome = bdlrun("score", "zeros.npy", "reference=zeros.npy", "--out", "scores.json")
    metrics = json.loads(Path("scores.json").read_text())
    assert "nll" not in metrics
    assert metrics["reference_accuracy"] == metrics["accuracy"] == 0.1
    assert "probability 0 in 405 rows" in outcome.out
    assert "no better than a constant" in outcome.out


def test_few_samples_are_warned_of_and_a_run_never_shares_its_references_noise(bdlrun):
    inputs = np.random.default_rng(0).normal(size=(100, 2))
    np.savez("line.npz", x=inputs, y=100 + 20 * inputs[:, 0])
    data = ["dataset=arrays", "dataset.path=line.npz", "method=sae", "dataset.test_share=0.08"]
    data += ["prior.variance=1", "likelihood.noise_std=0.3"]
    folder = bdlrun(*data, *QUICK, "reference=none").folder
    again = bdlrun(*data, *QUICK, f"reference={folder}").metrics
    assert again["w1"] < 1e-4 < 0.01 < again["w1_by_samples"]
    np.save("few.npy", np.load(folder / "predictions.npz")["samples"][:, :10])
    assert "10 samples a row" in bdlrun("score", "few.npy", *data, "reference=none").out
    chain = ["method=gibbs", "method.sweeps=410", "method.burn_in=0", "method.chains=1"]
    chain += [
        "model.hidden=[]",
        "evaluation.chain_lengths=[5,400]",
        "evaluation.mixture_size=128",
        f"reference={folder}",
    ]
    short, long = Result.load(bdlrun(*data, QUICK[0], QUICK[-1], *chain).folder).table(
        "chain_length"
    )
    assert (bool(short["rmse"]), bool(short["w1"]), bool(long["w1"])) == (True, False, True)
