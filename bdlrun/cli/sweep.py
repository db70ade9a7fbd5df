"""A sweep's jobs, which may run anywhere, and its closing table.

Each job leaves `job.json` in its own folder of the sweep, and the table is made from those.
"""

import json
import math
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Any

from hydra.conf import HydraConf
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from bdlrun.cli.composition import explained_errors, to_config
from bdlrun.core.atomic_files import UNWRITABLE, cannot_write
from bdlrun.errors import BdlrunError, StoppedError, described
from bdlrun.runs.files import write_json
from bdlrun.runs.jobs import sweep_jobs
from bdlrun.runs.signals import handling

# In the sweep's folder, it tells the jobs that have not started to stay so.
_STOP_FILE = ".stopped"
_VISIBLE_GPUS, _LAUNCHERS_GPUS = "CUDA_VISIBLE_DEVICES", "BDLRUN_LAUNCHERS_GPUS"


@dataclass
class Outcome:
    folder: Path | None = None
    exit_status: int = 0
    cleanup: ExitStack = field(default_factory=ExitStack)


# Empty in a launcher's worker processes.
_outcomes: list[Outcome] = []


class PastHydra(BaseException):
    """Carries its cause. Hydra would add a message of its own, or start the next job."""


class SweepStart(Callback):
    """Hydra returns nothing from a sweep, so this is how its folder becomes known."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        outcome = _outcomes[-1]
        outcome.folder = Path(config.hydra.sweep.dir)
        _forget_earlier_sweep(outcome.folder)
        if _workers(config.hydra) > 1:
            outcome.cleanup.enter_context(_letting_workers_save(outcome, outcome.folder))


def objective(metrics: Mapping[str, float]) -> float:
    """Never a score on the test labels, which must not steer a search."""
    names = ("teacher_kl", "val_nll", "w1", "total_variation")
    return next((metrics[name] for name in names if name in metrics), math.nan)


def run_job(composed: DictConfig, hydra_config: HydraConf) -> float:
    folder, overrides = Path(hydra_config.runtime.output_dir), list(hydra_config.overrides.task)
    path, record = folder / "job.json", {"overrides": overrides, "pid": os.getpid()}
    is_requeued = path.exists()
    stopped = record | {"error": "The job was stopped."}
    if (folder.parent / _STOP_FILE).exists():
        write_json(path, stopped)
        return math.inf
    write_json(path, record)
    _restore_visible_gpus(hydra_config)
    try:
        with _sigterm_as_error():
            with explained_errors(overrides):
                config = to_config(composed)

            from bdlrun.experiment import run
            from bdlrun.runs.gpu_places import least_used_gpu

            # A requeued job has had its restart: another would delete the work so far.
            restart = config.restart and not is_requeued
            threads = config.threads or _share_of_cores(hydra_config)
            spread = least_used_gpu(config.device, folder.parent)
            with spread if config.spread_gpus else nullcontext(config.device) as device:
                result = run(replace(config, device=device, restart=restart, threads=threads))
    except (StoppedError, KeyboardInterrupt) as error:
        write_json(path, stopped)
        if _outcomes:
            raise PastHydra from error
        return math.inf  # had a worker raised, joblib would kill the others before they save
    except Exception as error:
        message = described(error)
        failure = {"error": message, "exit_status": getattr(error, "exit_status", 1)}
        if all(job.error != message for job in sweep_jobs(folder.parent)):  # once for all its seeds
            print(f"Job {folder.name} failed: {message}", file=sys.stderr)
        write_json(path, record | failure | {"traceback": traceback.format_exc()})
        return math.inf
    write_json(path, record | {"run": os.path.relpath(result.folder.resolve(), folder.resolve())})
    return objective(result.metrics)


@contextmanager
def summarised(with_table: bool = True) -> Iterator[Outcome]:
    """If a sweep is made inside, end it with its table, also when its launcher breaks down."""
    _outcomes.append(outcome := Outcome())
    try:
        with outcome.cleanup:
            yield outcome
    except PastHydra as stop:
        raise stop.__cause__ or stop from None
    except Exception as error:
        if outcome.folder is None or isinstance(error, BdlrunError):
            raise
        if (
            isinstance(error, OSError)
            and not sweep_jobs(outcome.folder)
            and error.errno in UNWRITABLE
        ):
            raise cannot_write(outcome.folder, error) from error
        print(
            f"The launcher failed: {type(error).__name__}: {error}\nJobs on a cluster may still be "
            "running. When they have ended, the same command does what is missing.",
            file=sys.stderr,
        )
        outcome.exit_status = outcome.exit_status or 1
    finally:
        _outcomes.pop()
    if outcome.folder is not None and with_table:
        status = _summarise(outcome.folder)
        outcome.exit_status = outcome.exit_status or status


def _forget_earlier_sweep(folder: Path) -> None:
    """With a fixed `hydra.sweep.dir`, its jobs would pass for this sweep's."""
    for path in (*folder.glob("*/job.json"), folder / _STOP_FILE):
        path.unlink(missing_ok=True)


def _summarise(folder: Path) -> int:
    from bdlrun.reporting.tables.showing import show_comparison
    from bdlrun.runs.result import Result
    from bdlrun.runs.search import failures_by_method

    jobs = sweep_jobs(folder)
    runs = dict.fromkeys(job.run for job in jobs if job.run)
    if runs:
        results = [Result.load(run) for run in runs]
        show_comparison(results, folder, failed_methods=failures_by_method(jobs))
    failed = [job for job in jobs if job.run is None]
    if failed:
        print(f"{len(failed)} of {len(jobs)} jobs failed:")
    for job in failed:
        print(f"  {' '.join(job.overrides)}\n    {job.error}\n    Details: {job.path}")
    return min((job.exit_status for job in failed), default=0)


def pass_on_visible_gpus() -> None:
    os.environ[_LAUNCHERS_GPUS] = json.dumps(os.environ.get(_VISIBLE_GPUS))


def _restore_visible_gpus(hydra_config: HydraConf) -> None:
    """Submitit's local jobs are shown no GPU unless they ask for a number of them."""
    launcher = hydra_config.launcher
    if launcher._target_.endswith("LocalLauncher") and not launcher.gpus_per_node:
        del os.environ[_VISIBLE_GPUS]
        if (visible := json.loads(os.environ[_LAUNCHERS_GPUS])) is not None:
            os.environ[_VISIBLE_GPUS] = visible


def _workers(hydra_config: HydraConf) -> int:
    """How many jobs joblib runs side by side. Other launchers give a job cores of its own."""
    from joblib import effective_n_jobs

    launcher = hydra_config.launcher
    return effective_n_jobs(launcher.n_jobs) if "n_jobs" in launcher else 1


def _share_of_cores(hydra_config: HydraConf) -> int | None:
    """Joblib would let each worker have all the threads that OMP_NUM_THREADS names."""
    if (workers := _workers(hydra_config)) == 1:
        return None
    from joblib import cpu_count

    return max(1, cpu_count() // workers)


@contextmanager
def _sigterm_as_error() -> Iterator[None]:
    """A worker that SIGTERM killed outright would take joblib's other workers with it."""

    def stop(number: int, _: FrameType | None) -> None:
        raise StoppedError("Stopped by SIGTERM. The same command resumes the sweep.", number)

    has_launcher_handler = signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    with handling([] if has_launcher_handler else [signal.SIGTERM], stop):
        yield


@contextmanager
def _letting_workers_save(outcome: Outcome, folder: Path) -> Iterator[None]:
    """Left alone, joblib kills its workers on Ctrl-C and abandons them on SIGTERM."""

    def stop(number: int, _: FrameType | None) -> None:
        if outcome.exit_status:
            raise KeyboardInterrupt
        outcome.exit_status = 128 + number
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _STOP_FILE).touch()
        print("Stopping when the jobs have saved. The same command resumes.", file=sys.stderr)
        busy = {job.pid for job in sweep_jobs(folder) if not job.has_ended}
        for worker in multiprocessing.active_children():
            if worker.pid in busy:
                worker.terminate()

    with handling([signal.SIGINT, signal.SIGTERM], stop):
        yield
