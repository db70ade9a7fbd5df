"""What a job would cost on this device, from a few steps on random rows of its data's shape.

So the costs can be listed before anything is downloaded.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bdlrun import experiment
from bdlrun.compute.devices import sharing_cores, wait_for
from bdlrun.core.problem import Problem
from bdlrun.data import Dataset, Split
from bdlrun.data.imdb import TRAIN_ROWS, VOCABULARY_SIZE
from bdlrun.experiment.assembly import assemble
from bdlrun.settings import Config

_TIMED_SECONDS = 0.1


@dataclass(frozen=True)
class Shape:
    rows: int
    inputs: tuple[int, ...]
    # 0 in regression.
    classes: int
    vocabulary_size: int | None = None

    def random(self, name: str, rows: int) -> Dataset:
        rng, size = np.random.default_rng(0), (rows, *self.inputs)
        words = self.vocabulary_size
        split = Split(
            rng.integers(words, size=size) if words else rng.standard_normal(size, np.float32),
            np.arange(rows) % self.classes if self.classes else rng.standard_normal(rows),
        )
        return Dataset(
            name=name,
            task="classification" if self.classes else "regression",
            train=split,
            test=split,
            class_names=tuple(map(str, range(self.classes))),
            vocabulary_size=words,
        )


SHAPES = {
    **dict.fromkeys(("mnist", "fmnist"), Shape(60_000, (1, 28, 28), 10)),
    **dict.fromkeys(("cifar10", "cifar10_c"), Shape(50_000, (3, 32, 32), 10)),
    **dict.fromkeys(("uci", "uci_gap"), Shape(512, (8,), 0)),
    "dermamnist": Shape(7007, (3, 28, 28), 7),
    "imdb": Shape(TRAIN_ROWS, (100,), 2, VOCABULARY_SIZE),
    "noisy_xor": Shape(5000, (2,), 2),
}


class Costs:
    """Seconds of inference. Scoring, compiling and any reference of our own come on top."""

    def __init__(self) -> None:
        self._seconds_a_row: dict[str, float] = {}

    def seconds(self, config: Config) -> float:
        settings: Any = config.method
        name = config.dataset.kind
        rows = config.dataset.train_size or SHAPES[name].rows
        batch = min(settings.batch_size or rows, rows)
        with experiment.computing(config):
            if settings.kind == "gibbs":
                return settings.sweeps * _sweep(_stand_in(config, batch), config)
            # The gradient is most of the work in every other method.
            if name not in self._seconds_a_row:
                self._seconds_a_row[name] = _gradient(_stand_in(config, batch)) / batch
        return settings.budget * rows * self._seconds_a_row[name]


def _stand_in(config: Config, rows: int) -> Problem:
    name = config.dataset.kind
    return assemble(config, SHAPES[name].random(name, rows)).problem


def _sweep(problem: Problem, config: Config) -> float:
    method = config.method.bind(problem, config.seed)
    state = method.init()

    def step() -> int:
        nonlocal state
        state, done = method.step(state)
        return done.work

    return _pace(step, problem.device)


def _gradient(problem: Problem) -> float:
    gradients, theta = problem.gradients(problem.rows), problem.initial(0, [0])
    rows = torch.arange(problem.rows, device=problem.device)[None]
    with sharing_cores(gradients.route.has_own_threads):
        return _pace(lambda: len(gradients.with_likelihood(theta, rows)[0]), problem.device)


def _pace(step: Callable[[], int], device: torch.device) -> float:
    """Seconds for each unit of the work that `step` reports. Its first call may compile."""
    step()
    wait_for(device)
    started, work = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _TIMED_SECONDS:
        work += step()
        wait_for(device)
    return seconds / work
