"""SIGKILL at seeded moments: counted in steps and writes, so that no clock is involved."""

import itertools
import multiprocessing
import os
import random
import signal
from pathlib import Path

import pytest

from bdlrun.experiment import run
from tests.runs.tiny import (
    METHODS,
    assert_same_result,
    changed,
    config_of,
    regression_overrides,
    run_in,
)
from tests.steps import after_each_step

# A forked child starts at once. Its runs have one thread, so it needs no pool of the parent's.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(config, place, count):
    calls = itertools.count(1)

    def step(*_):
        if place == "step" and next(calls) == count:
            die()

    def fsync(descriptor):
        is_results = Path(config.run_dir, "posterior", "posterior.json").exists()
        if (place == "write" or (place == "results" and is_results)) and next(calls) == count:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            die()

    os.fsync = fsync
    with after_each_step(step):
        run(config)


def kill_repeatedly(config, rng):
    moments = [("step", rng.randint(2, 3)) for _ in range(3)]
    moments += [("write", rng.randint(3, 6)) for _ in range(3)]
    rng.shuffle(moments)
    for place, count in [*moments, ("results", rng.randint(1, 4))]:
        child = multiprocessing.get_context("fork").Process(
            target=run_until_killed, args=(config, place, count), daemon=True
        )
        child.start()
        child.join(120)
        assert child.exitcode == -signal.SIGKILL, (place, count)


@pytest.mark.parametrize("case", [*METHODS, "sae regression", "hmc regression"])
def test_a_killed_run_ends_as_an_unbroken_one(case, tmp_path, after_step):
    method, _, task = case.partition(" ")
    data = regression_overrides(tmp_path) if task else []
    config = config_of(*data, *METHODS[method], "evaluation.chain_lengths=[2]")
    unbroken = run_in(tmp_path / "unbroken", config)
    config = changed(config, run_dir=str(tmp_path / "killed"), checkpoint_seconds=0)

    kill_repeatedly(config, random.Random(case))
    steps = after_step()
    resumed = run(config)

    assert steps == []
    assert_same_result(resumed, unbroken)
    assert resumed.table("chain_length") == unbroken.table("chain_length")
    assert len(resumed.record["attempts"]) == 8
    log = (resumed.folder / "run.log").read_text().splitlines()
    assert len({line.partition("Resuming")[2] for line in log if "Resuming" in line}) >= 4
    assert not list(resumed.folder.rglob("*.partial"))
