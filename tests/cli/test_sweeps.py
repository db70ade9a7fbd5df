import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial

import pytest
import torch
import yaml
from hydra.core.plugins import Plugins
from hydra.utils import get_class
from joblib import cpu_count
from joblib.externals.loky import get_reusable_executor
from omegaconf import OmegaConf

from bdlrun.cli import sweep
from bdlrun.cli.main import main
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.files import read_csv
from bdlrun.runs.jobs import sweep_jobs
from bdlrun.runs.result import Result
from tests.runs import conftest
from tests.runs.tiny import GIBBS, PROBLEM, assert_same_result, config_of, run_in

after_step = conftest.after_step

REFERENCE = ["reference=hmc", "reference_hmc.iterations=40", "reference_hmc.leapfrog_steps=3"]
LAUNCHERS = {
    "basic": [],
    "joblib": ["launcher=joblib", "hydra.launcher.n_jobs=2"],
}


def arguments(folder, *overrides):
    """The launcher chooses the threads."""
    problem = [override for override in PROBLEM if not override.startswith("threads")]
    places = [f"output_dir={folder}/runs", f"data_dir={folder}", f"hydra.sweep.dir={folder}/sweep"]
    return ["-m", *problem, *GIBBS, *places, *overrides]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_sweep_goes_on_past_a_failure_and_ends_with_a_table(launcher, tmp_path, capsys, request):
    if launcher == "joblib":
        request.addfinalizer(lambda: get_reusable_executor(reuse=True).shutdown())
    assert main(arguments(tmp_path, *REFERENCE, "seed=0,-1,1", *LAUNCHERS[launcher])) == 2

    table, failures = capsys.readouterr().out.split("1 of 3 jobs failed")
    assert table.count("against our own HMC") == 1
    assert "seed=-1 is not valid" in failures
    first, failed, last = sweep_jobs(tmp_path / "sweep")
    assert "Traceback" in json.loads(failed.path.read_text())["traceback"]
    results = [Result.load(job.run) for job in (first, last)]
    (row,) = read_csv(tmp_path / "sweep" / "table.csv")
    assert float(row["nll"]) == pytest.approx(sum(run.metrics["nll"] for run in results) / 2)

    (reference,) = (tmp_path / "references").iterdir()
    assert len(Result.load(reference).record["attempts"]) == 1
    threads = results[1].record["attempts"][0]["threads"]
    assert threads == (
        max(1, cpu_count() // 2) if launcher == "joblib" else torch.get_num_threads()
    )
    alone = config_of(*GIBBS, *REFERENCE, "seed=1", f"data_dir={tmp_path}/elsewhere")
    assert_same_result(results[1], run_in(tmp_path / "alone", alone, threads=threads))

    assert main(["table", str(tmp_path / "sweep")]) == 0
    assert "seed=-1 is not valid" in capsys.readouterr().out


def test_submitit_makes_the_run_that_the_command_makes_alone(tmp_path):
    """It starts a process for each job, so this has only one that runs, and one that fails."""
    assert (
        main(arguments(tmp_path, "launcher=submitit_local", "+every_method.thin=2", "seed=-1,1"))
        == 2
    )
    failed, finished = sweep_jobs(tmp_path / "sweep")
    assert "seed=-1 is not valid" in failed.error
    result = Result.load(finished.run)
    assert result.record["attempts"][0]["threads"] == 1
    alone = config_of(*GIBBS, "method.thin=2", "seed=1")
    assert_same_result(result, run_in(tmp_path / "alone", alone))
    assert len(read_csv(tmp_path / "sweep" / "table.csv")) == 1


def test_a_sweep_continues_a_run_with_its_settings(tmp_path):
    earlier = run_in(tmp_path / "earlier", config_of(*GIBBS, "seed=3"))
    places = [f"output_dir={tmp_path}", f"hydra.sweep.dir={tmp_path}/sweep", "report.enabled=false"]
    assert main(["-m", f"continue_from={earlier.folder}", "method.sweeps=110,120", *places]) == 0
    configs = [Result.load(job.run).config for job in sweep_jobs(tmp_path / "sweep")]
    assert [config.method.sweeps for config in configs] == [110, 120]
    assert {(config.seed, config.method.burn_in) for config in configs} == {(3, 20)}
    assert configs[0].model == earlier.config.model


def test_a_second_sweep_does_only_what_is_missing(tmp_path, after_step, capsys):
    after_step(7, lambda: 1 / 0)
    assert main(arguments(tmp_path, "seed=0,1,2", "checkpoint_seconds=0")) == 1
    assert "ZeroDivisionError" in capsys.readouterr().out
    steps = after_step()
    assert main(arguments(tmp_path, "seed=0,1,2")) == 0
    assert sum(step.work for step in steps) == 80


@pytest.mark.parametrize(
    ("restart", "is_requeued", "sweeps_left"),
    [("false", False, 160), ("true", False, 200), ("true", True, 160)],
)
def test_sigterm_ends_the_sweep_and_only_a_new_restart_loses_its_work(
    restart, is_requeued, sweeps_left, tmp_path, after_step, monkeypatch
):
    command = arguments(tmp_path, "seed=0,1", f"restart={restart}")
    steps = after_step(2, partial(signal.raise_signal, signal.SIGTERM))
    assert main(command) == 128 + signal.SIGTERM
    assert len(steps) == 2
    if is_requeued:  # the job starts again, but the sweep does not
        monkeypatch.setattr(sweep, "_forget_earlier_sweep", lambda _: None)
    steps = after_step()
    assert main(command) == 0
    assert sum(step.work for step in steps) == sweeps_left


def test_joblibs_workers_save_when_the_sweep_is_stopped(tmp_path):
    endless = ["method.sweeps=100000000", "checkpoint_seconds=1e9", "seed=0,1,2"]
    command = [sys.executable, "-m", "bdlrun", *arguments(tmp_path, *endless, *LAUNCHERS["joblib"])]
    process = subprocess.Popen(command, start_new_session=True)
    try:
        while sum("Working from" in p.read_text() for p in tmp_path.glob("runs/*/run.log")) < 2:
            assert process.poll() is None
            time.sleep(0.1)
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    saved = [Checkpoints(folder).load() for folder in (tmp_path / "runs").iterdir()]
    assert [state["progress"]["work"] > 0 for state in saved] == [True, True]


def test_the_table_is_made_even_if_the_launcher_breaks_down(tmp_path, monkeypatch, capsys):
    def first_job_only(launcher, overrides, initial_job_idx):
        launch(launcher, overrides[:1], initial_job_idx)
        raise OSError("a node went down")

    # Hydra imports its plugins afresh, so the class is looked up only once it has.
    Plugins.instance()
    launcher_class = get_class("hydra._internal.core_plugins.basic_launcher.BasicLauncher")
    launch = launcher_class.launch
    monkeypatch.setattr(launcher_class, "launch", first_job_only)
    assert main(arguments(tmp_path, "seed=0,1")) == 1
    assert "a node went down" in capsys.readouterr().err
    assert read_csv(tmp_path / "sweep" / "table.csv")[0]["seeds"] == "1"


def test_validation_ranks_the_table(tmp_path):
    assert main(arguments(tmp_path, "dataset.validation=0.3", "method.chains=1,2,3")) == 0
    scores = [float(row["val_nll"]) for row in read_csv(tmp_path / "sweep" / "table.csv")]
    assert scores == sorted(set(scores))
    assert len(scores) == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["seed=0,1", "run_dir=one", "restart=true"], "cannot share a run_dir"),
        (["launcher=slurm"], "needs sbatch"),
        (["continue_from=a,b"], "continue_from takes one run"),
        (["method.sweps=1,2"], "Did you mean method.sweeps"),
    ],
)
def test_a_mistake_stops_the_sweep_before_any_job(
    overrides, message, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(arguments(tmp_path, *overrides)) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("job.json"))


def test_jobs_fill_every_gpu_before_they_share_one(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_90"])
    place = partial(sweep.least_used_gpu, "auto", tmp_path)
    with ExitStack() as running:
        with place() as first:
            devices = [first, running.enter_context(place()), running.enter_context(place())]
        devices.append(running.enter_context(place()))
    assert devices == ["cuda:0", "cuda:1", "cuda:0", "cuda:0"]


def test_the_slurm_launcher_asks_to_be_requeued(capsys):
    assert main(["launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher"]) == 0
    launcher = yaml.safe_load(capsys.readouterr().out)
    assert launcher["max_num_timeout"] > 0
    assert launcher["additional_parameters"] == {"requeue": True}


def test_a_search_is_never_steered_by_test_labels():
    assert sweep.objective({"nll": 1, "total_variation": 2, "val_nll": 3}) == 3
    assert sweep.objective({"nll": 1, "total_variation": 2}) == 2
    assert math.isnan(sweep.objective({"nll": 1}))


@pytest.mark.parametrize(
    ("visible", "asked", "seen"), [(None, None, None), ("2,3", 0, "2,3"), (None, 1, "0")]
)
def test_local_submitit_jobs_see_the_launchers_gpus(monkeypatch, visible, asked, seen):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    sweep.pass_on_visible_gpus()
    os.environ["CUDA_VISIBLE_DEVICES"] = "0" * (asked or 0)  # as submitit sets it
    launcher = {"_target_": "hydra_plugins.hydra_submitit_launcher.submitit_launcher.LocalLauncher"}
    sweep._restore_visible_gpus(OmegaConf.create({"launcher": launcher | {"gpus_per_node": asked}}))
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == seen
