"""What a job would cost on this device, from a few steps on random rows of its data's shape.

So the costs can be listed before anything is downloaded.
"""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from bdlrun import experiment
from bdlrun.core.devices import resolve_device, wait_for
from bdlrun.data import Dataset, Split
from bdlrun.data.imdb import TRAIN_ROWS, VOCABULARY_SIZE
from bdlrun.experiment.assembly import assemble
from bdlrun.methods import AE, Method
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.problem import Problem
from bdlrun.settings import Config

_TIMED_SECONDS, _BATCHES, _MOST_MEMBERS = 0.1, 3, 10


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
            preprocessor=Preprocessor(
                class_names=tuple(map(str, range(self.classes))), vocabulary_size=words
            ),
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
        self._seconds_a_row: dict[tuple[str, int], float] = {}

    def seconds(self, config: Config) -> float:
        settings: Any = config.method
        name = config.dataset.kind
        rows = config.dataset.train_size or SHAPES[name].rows
        batch = min(settings.batch_size or rows, rows)
        with experiment.computing(config):
            if settings.kind == "gibbs":
                return settings.sweeps * _pace(_stand_in(config, batch), settings)
            # Training is most of the work in every other method. A GPU takes members together.
            members = getattr(settings, "chains", None) or settings.budget // settings.epochs
            members = (
                min(members, _MOST_MEMBERS) if resolve_device(config.device).type != "cpu" else 1
            )
            if (name, members) not in self._seconds_a_row:
                problem = _stand_in(config, min(rows, _BATCHES * batch))
                problem.precision = config.precision
                keys = {"epochs": 10**6, "batch_size": batch, "holdout": 0, "compile": False}
                ensemble = AE(budget=members * 10**6, **keys)  # type: ignore[arg-type]
                self._seconds_a_row[name, members] = _pace(problem, ensemble) / problem.rows
        return settings.budget * rows * self._seconds_a_row[name, members]


def _stand_in(config: Config, rows: int) -> Problem:
    name = config.dataset.kind
    return assemble(config, SHAPES[name].random(name, rows)).problem


def _pace(problem: Problem, settings: Method[Any]) -> float:
    """Seconds for each unit of the method's work. Its first step may compile."""
    method = settings.bind(problem, 0)
    state = method.step(method.init())[0]
    wait_for(problem.device)
    started, work = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _TIMED_SECONDS:
        state, step = method.step(state)
        work += step.work
        wait_for(problem.device)
    return seconds / work
