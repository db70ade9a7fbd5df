"""Make all the measurements that need a GPU. Call it again until it says that it has finished.

Each call stops within its time, and the next one goes on from there. Every step leaves a small
JSON file of its result and a log. The exit status is 0 once all steps have finished, 1 if one of
them failed, and 3 if some are left.
"""

import argparse
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).parent
FAILED, UNFINISHED = 1, 3
# A run that is asked to stop gets this long to save its state.
SECONDS_TO_SAVE = 30
# A step that cannot resume is begun only with this much time left, or as a call's first step.
SECONDS_FOR_A_TRIAL = 240
# A run needs about this long to read its data and to compile, so with less it would gain nothing.
SECONDS_FOR_A_RUN = 120
# A precision passes if its members' mean NLL is within so many standard errors of float32's.
STANDARD_ERRORS = 2

MODELS = {"cifar10": "resnet20", "imdb": "cnn_lstm"}
PRECISIONS = ("float32", "tf32", "bfloat16")
# The runs by their names, from the most wanted on: a dataset, a method and further settings.
RUNS = {
    "cifar10-sae": ("cifar10", "sae", "method.budget=1000"),
    "cifar10-ae": ("cifar10", "ae", "method.budget=1000"),
    "imdb-ae": ("imdb", "ae", "method.budget=1000"),
    "imdb-sae": ("imdb", "sae", "method.budget=1000"),
    "cifar10-sghmc": ("cifar10", "sghmc", "method.budget=1000"),
    "imdb-ae-10000": ("imdb", "ae", "method.budget=10000"),
    "imdb-sae-10000": ("imdb", "sae", "method.budget=10000"),
}
# A rehearsal adds these settings: to every step, to the trials of a precision, and by method.
REHEARSAL = ("dataset.train_size=40", "method.batch_size=16", "method.compile=false")
REHEARSED_TRIAL = ("method.budget=4", "method.epochs=2")
REHEARSED_METHOD = {
    "ae": ("method.budget=2", "method.epochs=2"),
    "sae": ("method.budget=2", "method.epochs=2", "method.chains=1"),
    "sghmc": ("method.budget=12", "method.chains=1", "method.map_epochs=0", "method.burn_in=1"),
}


@dataclass(frozen=True)
class Step:
    name: str
    # It gives the arguments of `python`, which may depend on the results of earlier steps.
    arguments: Callable[[], list[str]]
    # It gives what is to be kept, once the command has succeeded.
    result: Callable[[], dict[str, Any]]
    least_seconds: float


def is_within_noise(lowered: list[float], exact: list[float]) -> bool:
    """Whether two sets of members' scores differ by no more than other seeds would."""
    error = statistics.stdev(exact) * math.sqrt(1 / len(exact) + 1 / len(lowered))
    return abs(statistics.mean(lowered) - statistics.mean(exact)) <= STANDARD_ERRORS * error


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text())


@dataclass(frozen=True)
class Study:
    data: Path
    out: Path
    # The run folders, which are large, go here.
    work: Path
    is_rehearsal: bool

    def steps(self) -> Iterator[Step]:
        """A dataset's trials come just before its first run, which takes their best precision."""
        tried = set()
        for name, (dataset, *_) in RUNS.items():
            if dataset not in tried:
                tried.add(dataset)
                yield from (self._trial(dataset, each, f"precision={each}") for each in PRECISIONS)
            arguments = partial(self._arguments_of_run, name, self._settings(dataset))
            yield Step(name, arguments, partial(self._result_of_run, name), SECONDS_FOR_A_RUN)
            if name == "cifar10-ae":  # The paper's cells come before all else.
                yield self._trial("cifar10", "jax", "--jax")
                yield self._check()

    def best_precision(self, dataset: str) -> str:
        """The fastest of those that were tried and passed. Without a trial, that is float32."""
        files = {each: self.out / f"{dataset}-trial-{each}.json" for each in PRECISIONS}
        trials = {each: read_json(file) for each, file in files.items() if file.exists()}
        if "float32" not in trials:
            return "float32"
        exact = trials["float32"]["held_out_nll"]
        speeds = {
            precision: trial["rows_a_second"]
            for precision, trial in trials.items()
            if trial["precision"] == precision and is_within_noise(trial["held_out_nll"], exact)
        }
        return max(speeds, key=speeds.__getitem__, default="float32")

    def _settings(self, dataset: str) -> list[str]:
        device = "cpu" if self.is_rehearsal else "cuda"
        return [f"dataset={dataset}", f"device={device}", f"data_dir={self.data}"]

    def _check(self) -> Step:
        arguments = [str(SCRIPTS / "gpu_check.py"), "--only", "checks"]
        if self.is_rehearsal:
            arguments += ["--device", "cpu", "--quick", "--models", "mlp"]
        return Step("check", lambda: arguments, dict, math.inf)

    def _trial(self, dataset: str, name: str, argument: str) -> Step:
        name = f"{dataset}-trial-{name}"
        file = self.work / f"{name}.json"
        arguments = [str(SCRIPTS / "benchmarks" / "precision.py"), "--out", str(file), argument]
        arguments += self._settings(dataset)
        arguments += [*REHEARSAL, *REHEARSED_TRIAL] if self.is_rehearsal else []
        return Step(name, lambda: arguments, partial(read_json, file), SECONDS_FOR_A_TRIAL)

    def _arguments_of_run(self, name: str, settings: list[str]) -> list[str]:
        folder = self.work / name
        if (folder / "run.json").exists():
            return ["-m", "bdlrun", "resume", str(folder), f"data_dir={self.data}"]
        dataset, method, *keys = RUNS[name]
        keys += [f"precision={self.best_precision(dataset)}", "reference=published"]
        keys += [f"run_dir={folder}", "report.enabled=false", "posterior.max_bytes=0"]
        keys += [*REHEARSAL, *REHEARSED_METHOD[method]] if self.is_rehearsal else []
        return ["-m", "bdlrun", f"method={method}", *settings, *keys]

    def _result_of_run(self, name: str) -> dict[str, Any]:
        record = read_json(self.work / name / "run.json")
        return {
            "precision": record["identity"]["precision"],
            "metrics": read_json(self.work / name / "metrics.json"),
            "attempts": record["attempts"],
            "remarks": record["remarks"],
        }


def run_until(deadline: float, arguments: list[str], log: Path) -> int | None:
    """Returns the command's exit status, or None if it had to be stopped."""
    environment = os.environ | {"BDLRUN_OFFLINE": "1"}
    with log.open("a") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments], stdout=file, stderr=subprocess.STDOUT, env=environment
        )
    with suppress(subprocess.TimeoutExpired):
        return process.wait(deadline - SECONDS_TO_SAVE - time.monotonic())
    process.send_signal(signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(SECONDS_TO_SAVE)
    process.kill()
    process.wait()
    return None


def take_steps(steps: list[Step], out: Path, seconds: float) -> int:
    """Takes the steps that have no result yet, for as long as the time lasts."""
    deadline, status, is_first = time.monotonic() + seconds, 0, True
    for step in steps:
        result, log = out / f"{step.name}.json", out / f"{step.name}.log"
        if result.exists():
            continue
        started = time.monotonic()
        if not is_first and deadline - started < min(step.least_seconds, 0.9 * seconds):
            return status or UNFINISHED
        exit_status, is_first = run_until(deadline, step.arguments(), log), False
        if exit_status is None:
            print(f"{step.name} was stopped, since the time is over.", flush=True)
            return status or UNFINISHED
        if exit_status:
            print(f"{step.name} FAILED. {log} says why.", flush=True)
            status = FAILED
            continue
        result.write_text(json.dumps(step.result(), indent=2))
        print(f"{step.name} finished in {time.monotonic() - started:.0f} s.", flush=True)
    return status


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-study", description=__doc__)
    parser.add_argument("data", type=Path, help="a data folder that `bdlrun fetch` has filled")
    parser.add_argument("--out", type=Path, help="for the results; by default WORK/results")
    parser.add_argument("--work", type=Path, help="for the runs; by default outputs/gpu-study")
    parser.add_argument("--seconds", type=float, default=570, help="the most time for this call")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="NAME", help="steps that begin so"
    )
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a few rows")
    options = parser.parse_args()
    work = options.work or Path("outputs", "gpu-rehearsal" if options.rehearse else "gpu-study")
    study = Study(options.data.absolute(), options.out or work / "results", work, options.rehearse)
    steps = [step for step in study.steps() if step.name.startswith(tuple(options.only))]
    if not steps:
        parser.error(f"the steps are {', '.join(step.name for step in study.steps())}")
    for folder in (study.work, study.out):
        folder.mkdir(parents=True, exist_ok=True)

    status = take_steps(steps, study.out, options.seconds)
    if not options.rehearse:
        lowered = {model: study.best_precision(dataset) for dataset, model in MODELS.items()}
        checked = {model: each for model, each in lowered.items() if each != "float32"}
        print(f"Lower precisions that passed, for bdlrun/experiment/precision.py: {checked}")
    endings = {0: "All steps are done.", FAILED: "A step failed.", UNFINISHED: "Call it again."}
    print(f"{endings[status]} The results are in {study.out}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
