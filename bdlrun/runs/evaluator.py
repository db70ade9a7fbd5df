"""Passing each draw once through the rows that are scored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.network.streamed_inputs import subset_of
from bdlrun.data.dataset import Dataset, Split
from bdlrun.errors import NonFiniteError
from bdlrun.metrics.predictive import RunningPredictive
from bdlrun.metrics.scorer import Scorer
from bdlrun.metrics.thinned import Thinned
from bdlrun.problem import Problem
from bdlrun.runs.teacher import Teacher
from bdlrun.settings import EvaluationSettings

_OUTPUTS_AT_ONCE = 2_000_000
_TRACE_LENGTH = 1024
_PROBE_ROWS, _PROBE_VALUES = 64, 1024
_LIKELIHOOD_ROWS = 2000


@dataclass
class Evaluation:
    """All that is kept of the draws, apart from those in the stored posterior."""

    predictives: dict[str, RunningPredictive]
    # Markov chains only: the mean log-likelihood of fixed training rows, and the predictions
    # for fixed test rows.
    traces: dict[str, Thinned]

    @classmethod
    def joined(cls, parts: list["Evaluation"], folder: Path | None = None) -> "Evaluation":
        """The chains of several runs, with the sets of rows and the traces that all have."""
        return cls(
            {
                name: RunningPredictive.joined(
                    [part.predictives[name] for part in parts], _file(folder, name)
                )
                for name in parts[0].predictives
                if all(name in part.predictives for part in parts)
            },
            {
                name: Thinned.joined([part.traces[name] for part in parts])
                for name in parts[0].traces
                if all(name in part.traces for part in parts)
            },
        )

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Evaluation":
        """From plain values, where a fresh state to copy the classes from would take the model."""
        predictives = {n: RunningPredictive(**kept) for n, kept in saved["predictives"].items()}
        for name, kept in saved["predictives"].items():
            if kept["components"] is not None:
                predictives[name].components = Thinned(**kept["components"])
        return cls(predictives, {name: Thinned(**kept) for name, kept in saved["traces"].items()})

    def take_over(self, earlier: "Evaluation") -> None:
        for name, predictive in self.predictives.items():
            predictive.take_over(earlier.predictives[name])
        for name, trace in self.traces.items():
            trace.copy_chains(earlier.traces[name])


class Evaluator:
    def __init__(
        self,
        problem: Problem,
        dataset: Dataset,
        scorer: Scorer,
        ood_inputs: np.ndarray | None = None,
        teacher: Teacher | None = None,
        mixture_size: int = EvaluationSettings.mixture_size,
    ) -> None:
        self.problem, self.scorer, self._mixture_size = problem, scorer, mixture_size
        self._teachers = {"test": teacher if dataset.has_test_rows else None}
        ood = None if ood_inputs is None else Split(ood_inputs, None)
        splits = {"test": dataset.test, "validation": dataset.validation, "ood": ood}
        splits |= {f"shift-{name}": rows for name, rows in dataset.shifts.items()}
        self._rows = {
            name: (
                problem.network.features(split.inputs, dataset.preprocessor.scale_inputs),
                None
                if split.targets is None
                else torch.tensor(dataset.preprocessor.scale_targets(split.targets), device="cpu"),
            )
            for name, split in splits.items()
            if split is not None
        }
        self.probe_rows, fixed = traced_rows(
            len(dataset.test), problem.rows, problem.likelihood.outputs
        )
        self._likelihood_rows = subset_of(problem.inputs, fixed), problem.targets[fixed]
        self._probe_inputs = subset_of(self._rows["test"][0], self.probe_rows)

    def init(
        self,
        chains: int,
        draws: int,
        traced: bool,
        window_starts: list[int],
        folder: Path | None = None,
    ) -> Evaluation:
        """For `draws` in each chain. The test rows can later be scored from each window's start.

        What is too large for memory is kept in `folder`.
        """
        predictives, traces = {}, {}
        for name, (inputs, targets) in self._rows.items():
            starts = sorted({0, *window_starts}) if name == "test" else [0]
            predictives[name] = RunningPredictive.empty(
                self.scorer,
                len(inputs),
                targets is not None,
                chains,
                draws,
                starts,
                _file(folder, name),
                self._mixture_size,
                self._teachers.get(name),
            )
        if traced:
            probes = torch.zeros(len(self.probe_rows), self.problem.likelihood.outputs)
            shapes = {"log_likelihood": (), "probes": self.scorer.traced(probes).shape}
            traces = {n: Thinned.empty(chains, draws, _TRACE_LENGTH, *s) for n, s in shapes.items()}
        return Evaluation(predictives, traces)

    def add(
        self,
        state: Evaluation,
        theta: Tensor,
        chains: list[int],
        indices: list[int],
        centres: Tensor | None = None,
    ) -> None:
        likelihood = self.problem.likelihood
        for name, (inputs, targets) in self._rows.items():
            at_once = max(1, _OUTPUTS_AT_ONCE // (len(inputs) * likelihood.outputs))
            for first in range(0, len(theta), at_once):
                part = slice(first, first + at_once)
                outputs = self.problem.network.outputs(
                    theta[part], inputs, None if centres is None else centres[part]
                )
                if not outputs.isfinite().all():
                    bad = first + int(outputs.flatten(1).isfinite().all(1).int().argmin())
                    raise NonFiniteError(
                        f"Draw {indices[bad]} of chain {chains[bad]} gives non-finite outputs on "
                        f"the {name} rows. Standardise the data, or lower prior.variance."
                    )
                state.predictives[name].add(
                    self.scorer,
                    outputs,
                    targets,
                    chains[part],
                    indices[part],
                    self._teachers.get(name),
                )
        if state.traces and (kept := state.traces["probes"].wanted(indices)):
            for name, values in self._trace_values(theta[kept]).items():
                for position, value in zip(kept, values, strict=True):
                    state.traces[name].put(chains[position], indices[position], value)

    def _trace_values(self, theta: Tensor) -> dict[str, Tensor]:
        inputs, targets = self._likelihood_rows
        total = self.problem.log_likelihood(theta, inputs, targets, counted=False)
        probes = self.problem.network.outputs(theta, self._probe_inputs).cpu()
        return {"log_likelihood": (total / len(inputs)).cpu(), "probes": self.scorer.traced(probes)}


def traced_rows(test_rows: int, train_rows: int, outputs: int) -> tuple[list[int], list[int]]:
    """The test rows whose predictions are traced, and the training rows whose likelihood is."""
    probes = min(_PROBE_ROWS, max(4, _PROBE_VALUES // outputs))
    return _evenly(test_rows, probes), _evenly(train_rows, _LIKELIHOOD_ROWS)


def _file(folder: Path | None, name: str) -> Path | None:
    return folder / f"components-{name}.float32" if folder else None


def _evenly(rows: int, count: int) -> list[int]:
    return np.linspace(0, rows - 1, min(rows, count)).round().astype(int).tolist()
