"""A finished run is shown again without torch, unless anything that it came from has changed."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from bdlrun import experiment
from bdlrun.runs import shortcuts
from bdlrun.settings.conf_folder import method_class
from tests.commands import QUICK

OWN = (*QUICK, "reference=none", "dataset=arrays", "dataset.path=rows.npz", "method=sae")


def save_rows(seed):
    rows = np.random.default_rng(seed).normal(size=(100, 3))
    np.savez("rows.npz", x=rows[:, :2], y=rows[:, 2])
    time.sleep(0.02)  # a file's times are coarser than the clock


def test_the_second_time_needs_no_torch(bdlrun):
    save_rows(0)
    first = bdlrun(*OWN)
    script = (
        "import sys; from bdlrun.cli.main import main; main(); assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script, *OWN], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, first.out), done.stderr


@pytest.mark.parametrize("change", ["data", "version", "data during the run"])
def test_a_change_is_never_answered_with_the_old_run(bdlrun, monkeypatch, change):
    (source := Path("package/runs/shortcuts.py").absolute()).parent.mkdir(parents=True)
    source.write_text("version = 2")
    monkeypatch.setattr(shortcuts, "__file__", str(source))
    save_rows(0)
    with monkeypatch.context() as patch:
        if change == "data during the run":
            run = experiment.run
            patch.setattr(experiment, "run", lambda config: (run(config), save_rows(1))[0])
        first = bdlrun(*OWN).folder
    if change == "data":
        save_rows(1)
    if change == "version":
        source.write_text("version = 99")
        monkeypatch.setattr(method_class("sae"), "version", 99)
    assert bdlrun(*OWN).folder != first
