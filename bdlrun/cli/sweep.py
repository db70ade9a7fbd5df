"""A sweep's jobs, which may run anywhere, and its closing table.

Each job leaves `job.json` in its own folder of the sweep, and the table is made from those.
"""

import itertools
import math
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from bdlrun.cli.composition import explained_errors, to_config
from bdlrun.errors import BdlrunError, StoppedError, UsageError
from bdlrun.runs.files import read_json, write_json
from bdlrun.settings import Config


@dataclass
class Outcome:
    folder: Path | None = None
    exit_status: int = 0


_outcomes: list[Outcome] = []


class SweepStart(Callback):
    """Hydra returns nothing from a sweep, so this is how its folder becomes known."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        _outcomes[-1].folder = Path(config.hydra.sweep.dir)


def objective(metrics: Mapping[str, float]) -> float:
    """Never a score on the test labels, which must not steer a search."""
    names = ("val_nll", "total_variation", "w1")
    return next((metrics[name] for name in names if name in metrics), math.nan)


def run_job(composed: DictConfig, folder: Path, overrides: list[str]) -> float:
    record: dict[str, Any] = {
        "overrides": overrides,
        "error": "The job was stopped.",
        "exit_status": 1,
    }
    write_json(folder / "job.json", record)
    try:
        with explained_errors(overrides):
            config = to_config(composed)

        from bdlrun.experiment import run

        with _least_used_gpu(config, folder.parent) as device:
            result = run(replace(config, device=device))
    except StoppedError:
        raise
    except Exception as error:
        known = isinstance(error, BdlrunError)
        record["error"] = str(error) if known else f"{type(error).__name__}: {error}"
        record["exit_status"] = getattr(error, "exit_status", 1)
        write_json(folder / "job.json", record | {"traceback": traceback.format_exc()})
        print(f"Job {folder.name} failed: {record['error']}", file=sys.stderr)
        return math.inf
    write_json(folder / "job.json", {"overrides": overrides, "run": str(result.folder.absolute())})
    return objective(result.metrics)


@contextmanager
def summarised() -> Iterator[Outcome]:
    """If a sweep is made inside, end it with its table, also when its launcher breaks down."""
    _outcomes.append(outcome := Outcome())
    try:
        yield outcome
    except Exception as error:
        if outcome.folder is None or isinstance(error, BdlrunError):
            raise
        print(f"The launcher failed: {type(error).__name__}: {error}", file=sys.stderr)
        outcome.exit_status = 1
    finally:
        _outcomes.pop()
    if outcome.folder is not None:
        status = _summarise(outcome.folder)
        outcome.exit_status = outcome.exit_status or status


def _summarise(folder: Path) -> int:
    from bdlrun.cli.table import show_comparison
    from bdlrun.runs.result import Result

    paths = sorted(folder.glob("*/job.json"), key=lambda path: (len(str(path)), path))
    jobs = {path: read_json(path) for path in paths}
    runs = dict.fromkeys(job["run"] for job in jobs.values() if "run" in job)
    if runs:
        show_comparison([Result.load(run) for run in runs], folder)
    failed = {path: job for path, job in jobs.items() if "run" not in job}
    if failed:
        print(f"{len(failed)} of {len(jobs)} jobs failed:")
    for path, job in failed.items():
        print(f"  {' '.join(job['overrides'])}\n    {job['error']}\n    Details: {path}")
    statuses = {job["exit_status"] for job in failed.values()}
    return min(statuses, default=0)


@contextmanager
def _least_used_gpu(config: Config, sweep_folder: Path) -> Iterator[str]:
    """With `spread_gpus`, hold the first free place, filling all GPUs before any gets a second."""
    if not config.spread_gpus:
        yield config.device
        return
    import torch

    gpus = torch.cuda.device_count()
    if not gpus or config.device not in ("auto", "cuda"):
        raise UsageError(
            f"spread_gpus=true needs device=auto or cuda, and a GPU; torch sees {gpus}. "
            "Leave spread_gpus out."
        )
    with ExitStack() as held:
        for place in itertools.count():
            try:
                held.enter_context(FileLock(sweep_folder / f".gpu-place-{place}", timeout=0))
            except Timeout:
                continue
            yield f"cuda:{place % gpus}"
            return
