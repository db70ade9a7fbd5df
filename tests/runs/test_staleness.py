"""Nothing stale is shown, and nothing is deleted for a run that cannot start."""

import os
from pathlib import Path

import numpy as np
import pytest

from bdlrun.runs.result import Result
from tests.commands import SHORT_HMC
from tests.runs.tiny import GIBBS, PROBLEM

SCORED = [*PROBLEM, "method=map", "method.epochs=2", "reference=hmc", *SHORT_HMC]


def test_a_restart_keeps_the_old_run_if_the_new_one_cannot_step(bdlrun):
    before = bdlrun(*PROBLEM, *GIBBS, "run_dir=run").metrics
    Path("own.py").write_text("def init(problem, chains): ...\ndef step(problem, state): 1 / 0\n")
    failing = ["method=custom", "method.module=own.py"]
    assert bdlrun(*PROBLEM, *failing, "run_dir=run", "restart=true").status == 2
    assert Result.load("run").metrics == before


def test_a_restart_keeps_the_old_run_if_the_reference_cannot_be_made(bdlrun):
    before = bdlrun(*SCORED, "run_dir=run").metrics
    (cached,) = Path("data/references").iterdir()
    (cached / "run.json").unlink()
    assert bdlrun(*SCORED, "run_dir=run", "restart=true").status == 2
    assert Result.load("run").metrics == before


@pytest.mark.parametrize(
    ("pattern", "is_sampled_again"),
    [
        ("predictions.npz", False),
        ("metrics.json", False),
        ("run.json", True),
        ("checkpoint/*", True),
    ],
)
def test_a_damaged_cached_reference_is_repaired(bdlrun, after_step, pattern, is_sampled_again):
    steps = after_step()
    before = Result.load(bdlrun(*SCORED).folder)
    in_all, _ = len(steps), steps.clear()
    for path in Path("data/references").glob(f"*/{pattern}"):
        os.truncate(path, 20)
    after = Result.load(bdlrun(*SCORED, "run_dir=again").folder)
    np.testing.assert_array_equal(after.reference().values, before.reference().values)
    assert (len(steps) == in_all) == is_sampled_again
