"""`bdlrun resume`, and what it refuses."""

import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import bdlrun as api
from bdlrun.errors import UsageError
from bdlrun.runs.result import Result
from tests.runs.tiny import another_preparation, assert_same_result

QUIET = ["report.enabled=false", "device=cpu", "reference=none"]
GIBBS = ["method=gibbs", "method.sweeps=80", "method.burn_in=1", "method.start=prior", *QUIET]
GIBBS += ["prior.variance=1"]
COMMAND = ["dataset=arrays", "dataset.path=rows.npz", *GIBBS]
MLP, FACTORY = ["model.hidden=[3]"], ["model=custom", "model.factory=net.py:build"]
NETWORK = """
from pathlib import Path
from torch import nn

Path("imported").touch()

class Net(nn.Linear):
    def forward(self, inputs):
        return super().forward({})

def build(input_shape, outputs):
    return Net(2, outputs)
"""
INPUTS = np.random.default_rng(0).normal(size=(40, 2))
TARGETS = (INPUTS[:, 0] > 0).astype(int)


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def stop(bdlrun, after_step):
    """`stop(...)` leaves a stopped run in the folder "my run", and gives the last message."""
    np.savez("rows.npz", x=INPUTS, y=TARGETS)
    Path("net.py").write_text(NETWORK.format("inputs"))

    def stopped(*overrides):
        after_step(3, interrupt)
        outcome = bdlrun(*COMMAND, *overrides, "run_dir='my run'")
        assert outcome.status == 130, outcome.err
        return outcome.err.splitlines()[-1]

    return stopped


@pytest.mark.parametrize("model", [MLP, FACTORY])
def test_the_command_that_ctrl_c_names_ends_the_run(bdlrun, stop, model):
    command = shlex.split(stop(*model, "restart=true").rpartition(": bdlrun ")[2])
    resumed = Result.load(bdlrun(*command).folder)
    assert len(resumed.record["attempts"]) == 2  # so it did not restart
    assert_same_result(resumed, Result.load(bdlrun(*COMMAND, *model).folder))


def test_a_run_keeps_its_split_and_scaling_when_a_later_release_would_choose_others(bdlrun, stop):
    def ran(*arguments):
        return Result.load(bdlrun(*arguments).folder)

    stop(*MLP)
    unbroken, other_seed = ran(*COMMAND, *MLP), ran(*COMMAND, *MLP, "seed=1")
    longer = ran(*COMMAND, *MLP, "method.sweeps=100")
    with another_preparation():
        assert ran(*COMMAND, *MLP).record["identity"]["data"] != unbroken.record["identity"]["data"]
        assert_same_result(ran("resume", "my run"), unbroken)
        continued = ran("continue_from='my run'", "method.sweeps=100")
        assert continued.metrics["nll"] == pytest.approx(longer.metrics["nll"])
        pool = ran("pool", "my run", other_seed.folder, "--out", "pool")
        np.testing.assert_equal(pool.predictions()["targets"], unbroken.predictions()["targets"])
        assert bdlrun("score", "pool", f"reference={longer.folder}").status == 0
    assert (
        "other settings"
        in bdlrun("continue_from='my run'", "method.sweeps=99", "dataset.seed=1").err
    )


def test_moved_data_is_named_and_changed_data_is_refused(bdlrun, stop):
    stop(*MLP)
    np.savez("other.npz", x=INPUTS + 1, y=TARGETS)
    Path("rows.npz").rename("2024.npz")
    assert "dataset.path" in bdlrun("resume", "my run").err
    assert "other data" in bdlrun("resume", "my run", "dataset.path=other.npz").err
    np.savez("other.npz", x=INPUTS[1:], y=TARGETS[1:])
    assert "other data" in bdlrun("resume", "my run", "dataset.path=other.npz").err
    assert bdlrun("resume", "my run", "dataset.path=2024.npz", "threads=1").status == 0


def test_it_resumes_from_another_folder(bdlrun, stop, monkeypatch):
    stop(*MLP)
    monkeypatch.chdir("my run")
    assert bdlrun("resume", ".").status == 0


def test_its_settings_stay(bdlrun, stop):
    stop(*MLP)
    for override, message in [
        ("method.sweeps=200", "cannot be given"),
        ("restart=true", "cannot be given"),
        ("threads=many", "wrong type"),
        ("report=no", "group of settings"),
        ("reference=hmc", "without a reference"),
    ]:
        outcome = bdlrun("resume", "my run", override)
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def test_edited_settings_are_refused(bdlrun, stop):
    stop(*MLP)
    path = Path("my run/config.yaml")
    path.write_text(path.read_text().replace("sweeps: 80", "sweeps: 200"))
    assert "method.sweeps: 80 there, 200 here" in bdlrun("resume", "my run").err


def test_code_is_imported_only_with_consent(bdlrun, stop):
    stop(*FACTORY)
    Path("imported").unlink()
    Path("net.py").write_text(NETWORK.format("inputs") + "# so that it is imported again")
    assert "--trust-code" in bdlrun("resume", "my run").err
    assert not Path("imported").exists()
    assert bdlrun("resume", "my run", FACTORY[1]).status == 0


@pytest.mark.parametrize(("edit", "is_same"), [("2 * inputs", False), ("1 * inputs", True)])
def test_changed_code_needs_the_users_word_and_the_checkpoints(bdlrun, stop, edit, is_same):
    stop(*FACTORY)
    Path("net.py").write_text(NETWORK.format(edit))
    refusal = bdlrun("resume", "my run", "--trust-code")
    assert (refusal.status, "--same-code" in refusal.err) == (2, is_same)
    assert (bdlrun("resume", "my run", "--trust-code", "--same-code").status == 0) == is_same


def test_a_changed_file_of_predictions_is_not_taken_for_the_reference(bdlrun, stop):
    np.save("probs.npy", np.full((10, 2), 0.5))
    stop(*MLP, "reference=probs.npy")
    np.save("probs.npy", np.tile([0.4, 0.6], (10, 1)))
    assert "reference=none" in bdlrun("resume", "my run").err
    assert "total_variation" not in bdlrun("resume", "my run", "reference=none").metrics


def test_a_fit_resumes_from_its_objects(bdlrun, after_step):
    torch.manual_seed(0)
    objects = {"module": nn.Linear(2, 2), "inputs": INPUTS, "targets": TARGETS}
    after_step(3, interrupt)
    with pytest.raises(KeyboardInterrupt):
        api.fit(*objects.values(), *GIBBS, "run_dir=run")
    assert "bdlrun.resume('run', module=module, inputs=inputs" in bdlrun("resume", "run").err
    with pytest.raises(UsageError, match="other data"):
        api.resume("run", **objects | {"targets": 1 - TARGETS})
    resumed, unbroken = api.resume("run", **objects), api.fit(*objects.values(), *GIBBS)
    np.testing.assert_equal(resumed.predictions(), unbroken.predictions())


def test_a_folder_that_is_no_run_is_refused(bdlrun):
    assert "no run.json" in bdlrun("resume", ".").err
