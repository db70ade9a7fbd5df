"""One run over two processes, on the loopback interface."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
SMALL = ["dataset.train_size=101", "model.hidden=[4]", "reference=none", "report.enabled=false"]
GRADIENTS = """
import torch

def init(problem, chains):
    return 0

def step(problem, state):
    theta, rows = problem.initial(0, [0]), [None, torch.arange(3, 40), torch.tensor([5])]
    tempered = problem.tempered(2.0) if state > 2 else problem
    value, gradient = tempered.value_and_gradient(theta, rows[state % 3])
    gradient[0, 0] = value[0]
    return state + 1, gradient
"""


def started(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    paths = str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [*TORCHRUN, "-m", "bdlrun", *arguments]
    return subprocess.Popen(command, env=environment, text=True, stderr=subprocess.PIPE)


def finished(*arguments):
    job = started(*arguments)
    errors = job.communicate(timeout=300)[1]
    assert job.returncode == 0, errors


def draws_in(folder):
    from bdlrun.runs.stored_draws import StoredDraws

    return np.concatenate([draws.theta for draws in StoredDraws(Path(folder)).draws()])


def test_two_processes_give_the_gradients_of_one(bdlrun):
    Path("own.py").write_text(GRADIENTS)
    keys = [*SMALL, "method=custom", "method.module=own.py", "method.steps=6"]
    finished(*keys, "run_dir=two")
    expected = draws_in(bdlrun(*keys).folder)
    assert len(np.unique(expected[:, 0])) == 6
    np.testing.assert_allclose(draws_in("two"), expected, rtol=1e-4, atol=1e-4)
    assert json.loads(Path("two/run.json").read_text())["attempts"][0]["processes"] == 2


def test_a_job_that_loses_a_process_resumes_to_the_same_bits(bdlrun):
    """One job makes the unbroken run first, and is then killed in the second run of its sweep."""
    keys = [*SMALL, "method=sghmc", "method.budget=80", "method.chains=1"]
    job = started("-m", *keys, "checkpoint_seconds=600,0", "run_dir=every_${checkpoint_seconds}")
    whole, killed = Path("every_600.0"), Path("every_0.0")
    while not any(killed.glob("checkpoint/*")):
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.01)
    launcher = psutil.Process(job.pid)
    by_rank = {child.environ().get("RANK"): child for child in launcher.children()}
    # The launcher would end the first process too, perhaps before that has noticed the loss.
    launcher.suspend()
    try:
        by_rank["1"].kill()
        deadline = time.monotonic() + 120
        while by_rank["0"].status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        launcher.resume()
    assert "Another process of this job has stopped" in job.communicate(timeout=300)[1]
    assert not (killed / "metrics.json").exists()
    finished(*keys, f"run_dir={killed}")
    np.testing.assert_array_equal(draws_in(killed), draws_in(whole))


def test_gibbs_says_that_it_does_not_divide(bdlrun, monkeypatch):
    monkeypatch.setattr("bdlrun.backends.processes.count", lambda: 2)
    outcome = bdlrun(*SMALL, "method=gibbs")
    assert (outcome.status, "its rows are not divided" in outcome.err) == (2, True)
