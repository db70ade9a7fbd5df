import json
from pathlib import Path

import numpy as np
import pytest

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
        data = ["dataset=arrays", "dataset.path=line.npz"]
    expected = bdlrun(*data, *QUICK, *SHORT_HMC).metrics
    folder = bdlrun(*data, *QUICK, *SHORT_HMC, "reference=none").folder
    before = (folder / "metrics.json").read_bytes()
    assert scored(bdlrun, folder) | {"seconds": 0} == pytest.approx(
        expected | {"seconds": 0}, rel=1e-5
    )
    assert (folder / "metrics.json").read_bytes() == before

    values = np.load(folder / "predictions.npz")["samples" if data else "probs"]
    np.savetxt("theirs.csv", values, delimiter=",")
    found = scored(bdlrun, "theirs.csv", *data, QUICK[0], *SHORT_HMC)
    for name in ("w1", "crps") if data else ("accuracy", "nll", "total_variation"):
        assert found[name] == pytest.approx(expected[name], rel=1e-5)


def test_what_cannot_be_scored_is_refused(bdlrun):
    folder = bdlrun(*QUICK, "reference=none").folder
    np.save("short.npy", np.full((7, 10), 0.1))
    for arguments, message in [
        (["nothing.csv"], "does not exist"),
        (["short.npy"], "450"),
        ([folder, "prior.variance=9"], "another problem"),
        ([folder, "--out", folder / "metrics.json"], "would overwrite"),
    ]:
        outcome = bdlrun("score", *arguments)
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err
