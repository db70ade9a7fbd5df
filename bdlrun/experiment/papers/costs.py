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
from bdlrun.experiment.precision import settled_precision
from bdlrun.methods import AE, Method
from bdlrun.preprocessing.preprocessor import Preprocessor
from bdlrun.problem import Problem
from bdlrun.settings import Config

# Each method is timed for this long, which is enough for a rough estimate.
_TIMED_SECONDS = 0.1
# An epoch of this many batches costs about as much for each row as a whole one.
_BATCHES = 3
# A GPU trains members together, and at most this many are timed.
_MOST_MEMBERS = 10
# This many epochs outlast any timing.
_ENDLESS = 10**6


@dataclass(frozen=True)
class Shape:
    """The sizes of a dataset, which are all that its cost depends on."""

    rows: int
    inputs: tuple[int, ...]
    # A regression has 0 classes.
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
    """Estimates the seconds of inference. Scoring, compiling and any reference come on top."""

    def __init__(self) -> None:
        self._seconds_per_row: dict[tuple[str, int], float] = {}

    def seconds(self, config: Config) -> float:
        settings: Any = config.method
        name = config.dataset.kind
        rows = config.dataset.train_size or SHAPES[name].rows
        batch = min(settings.batch_size or rows, rows)
        with experiment.computing(config):
            if settings.kind == "gibbs":
                return settings.sweeps * _pace(_stand_in(config, batch), settings)
            # Training is most of the work in every other method, so an ensemble stands in for it.
            members = 1
            if resolve_device(config.device).type != "cpu":
                members = getattr(settings, "chains", None) or settings.budget // settings.epochs
                members = min(members, _MOST_MEMBERS)
            if (name, members) not in self._seconds_per_row:
                problem = _stand_in(config, min(rows, _BATCHES * batch))
                problem.precision = settled_precision(config, problem.device)
                ensemble = AE(
                    budget=members * _ENDLESS,
                    epochs=_ENDLESS,
                    batch_size=batch,
                    holdout=0,
                    compile=False,
                )
                self._seconds_per_row[name, members] = _pace(problem, ensemble) / problem.rows
        return settings.budget * rows * self._seconds_per_row[name, members]


def _stand_in(config: Config, rows: int) -> Problem:
    name = config.dataset.kind
    return assemble(config, SHAPES[name].random(name, rows)).problem


def _pace(problem: Problem, settings: Method[Any]) -> float:
    """Measures the seconds for each unit of work. The first step may compile, and is not timed."""
    method = settings.bind(problem, 0)
    state = method.step(method.init())[0]
    wait_for(problem.device)
    started, work = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _TIMED_SECONDS:
        state, step = method.step(state)
        work += step.work
        wait_for(problem.device)
    return seconds / work
