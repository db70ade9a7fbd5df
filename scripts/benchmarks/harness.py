"""What the benchmarks share."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bdlrun.cli.composition import compose_config
from bdlrun.experiment.assembly import assemble
from bdlrun.problem import Problem
from bdlrun.reporting.terminal import print_records


class Point(NamedTuple):
    """A point of a cost curve."""

    passes: float
    seconds: float
    distance: float


def configured(*overrides: str) -> tuple[Problem, Any]:
    """The problem and the method's settings of a command line, on the CPU."""
    config = compose_config(["device=cpu", *overrides])
    return assemble(config).problem, config.method


def seconds_of(*works: Callable[[], object], rounds: int = 5) -> list[float]:
    """The median time of each. They take turns, so that a busy spell slows all alike."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + 1):
        for work, taken in zip(works, times, strict=True):
            started = time.perf_counter()
            work()
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken[1:]) for taken in times]  # the first round warms up


def show(title: str, rows: Sequence[dict[str, Any]]) -> None:
    print_records(title, rows)


def show_hardware() -> None:
    info, name = Path("/proc/cpuinfo"), platform.processor()
    if info.exists():
        lines = (line for line in info.read_text().splitlines() if line.startswith("model name"))
        name = next(lines, name).partition(": ")[2] or name
    vectors = torch.backends.cpu.get_cpu_capability()
    print(f"{name}, {vectors}, torch {torch.__version__}, threads: {torch.get_num_threads()}\n")
