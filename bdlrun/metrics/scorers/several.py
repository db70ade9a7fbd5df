"""Scoring several targets: each by its own scorer and under its own name, and all together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bdlrun.metrics.predictions import Components, SeveralPredictions, stacked
from bdlrun.metrics.scorer import Arrays, Metrics, OutputsOf, Scorer
from bdlrun.settings import EvaluationSettings


@dataclass(frozen=True)
class SeveralScorer(Scorer):
    """A score without a target's name is the mean over targets, but `nll` is the joint one."""

    by_target: dict[str, Scorer]

    def __getattr__(self, name: str) -> Any:
        if name not in ("values_name", "distance", "tolerance", "compared_rows"):
            raise AttributeError(name)
        return getattr(self._first, name)

    @property
    def _first(self) -> Scorer:
        return next(iter(self.by_target.values()))

    def _each(self) -> Iterator[tuple[int, str, Scorer]]:
        return ((index, *pair) for index, pair in enumerate(self.by_target.items()))

    def outputs_of_target(self, outputs: Tensor, index: int) -> Tensor:
        return self.likelihood.by_target(outputs)[..., index, :]

    def with_distances(self, form: str) -> Self:
        return replace(self, by_target={n: s.with_distances(form) for _, n, s in self._each()})

    def blank_targets(self, rows: int) -> Tensor:
        return torch.stack([self._first.blank_targets(rows)] * len(self.by_target), 1)

    def terms(self, outputs: Tensor, targets: Tensor | None) -> dict[str, Tensor]:
        terms, components = dict[str, Tensor](), []
        for index, _, scorer in self._each():
            own = scorer.terms(
                self.outputs_of_target(outputs, index),
                None if targets is None else targets[:, index],
            )
            components += [own.pop("components")] if "components" in own else []
            terms |= {f"{index} {name}": term for name, term in own.items()}
        if targets is not None:
            terms["log_density"] = self.likelihood.log_prob(outputs, targets.to(outputs.device))
        return terms | ({"components": torch.stack(components, 1)} if components else {})

    def predictions(
        self, means: Arrays, components: Any, draws: int, rng: np.random.Generator
    ) -> SeveralPredictions:
        def of_target(index: int) -> Components:
            return components._replace(of_rows=lambda rows: components.of_rows(rows)[:, index])

        found = {}
        for index, name, scorer in self._each():
            own = {k.partition(" ")[2]: v for k, v in means.items() if k.startswith(f"{index} ")}
            found[name] = scorer.predictions(own, components and of_target(index), draws, rng)
        return SeveralPredictions(found, means.get("log_density"))

    def from_values(self, values: np.ndarray) -> SeveralPredictions:
        return SeveralPredictions({n: s.from_values(values[:, i]) for i, n, s in self._each()})

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return np.stack([scorer.standardised(values[:, i]) for i, _, scorer in self._each()], 1)

    def _metrics(self, of: Callable[[int, str, Scorer], Metrics]) -> Metrics:
        found = {name: of(index, name, scorer) for index, name, scorer in self._each()}
        keys = next(iter(found.values()))
        means = {key: float(np.mean([own[key] for own in found.values()])) for key in keys}
        return means | {f"{name}_{key}": v for name, own in found.items() for key, v in own.items()}

    def against_targets(
        self, predictions: SeveralPredictions, targets: np.ndarray, settings: EvaluationSettings
    ) -> Metrics:
        own = predictions.by_target
        metrics = self._metrics(
            lambda i, name, s: s.against_targets(own[name], targets[:, i], settings)
        )
        for name in ("nll", "accuracy_lower_bound"):  # a mean of these would not be one
            metrics.pop(name, None)
        if predictions.log_density is not None:
            metrics["nll"] = float(np.log(self.scaling.std).sum() - predictions.log_density.mean())
        return metrics

    def distances(self, ours: np.ndarray, theirs: np.ndarray) -> Metrics:
        return self._metrics(lambda i, _, scorer: scorer.distances(ours[:, i], theirs[:, i]))

    def uncertainties(self, predictions: SeveralPredictions) -> Metrics:
        return self._metrics(lambda _, name, s: s.uncertainties(predictions.by_target[name]))

    def pooled(self, parts: Sequence[np.ndarray], size: int = 0) -> np.ndarray:
        found = [s.pooled([part[:, i] for part in parts], size) for i, _, s in self._each()]
        return np.stack(found, 1)

    def quality(self, values: np.ndarray, targets: np.ndarray) -> tuple[Metrics, bool]:
        found = [scorer.quality(values[:, i], targets[:, i]) for i, _, scorer in self._each()]
        means = {key: float(np.mean([own[key] for own, _ in found])) for key in found[0][0]}
        return means, any(is_useful for _, is_useful in found)

    def arrays(self, predictions: SeveralPredictions) -> Arrays:
        found = [scorer.stored(predictions.by_target[name]) for _, name, scorer in self._each()]
        return {key: stacked([own[key] for own in found]) for key in found[0]}

    def stored(self, predictions: SeveralPredictions) -> Arrays:
        return self.arrays(predictions)

    def columns(self, rows: Tensor, outputs_of: OutputsOf, draws: int, interval: float) -> Arrays:
        def of_target(index: int) -> OutputsOf:
            return lambda some: (self.outputs_of_target(each, index) for each in outputs_of(some))

        return {
            f"{column}_{name}": values
            for index, name, scorer in self._each()
            for column, values in scorer.columns(rows, of_target(index), draws, interval).items()
        }

    def unit_of(self, column: str) -> str | None:
        units = (s.unit_of(column.removesuffix(f"_{name}")) for _, name, s in self._each())
        return next(filter(None, units), None)

    def traced(self, outputs: Tensor) -> Tensor:
        """For each target, its mean or the log-probability of its first class."""
        return self._first.traced(self.likelihood.by_target(outputs))[..., 0]

    def diagnosed(self, traces: np.ndarray) -> np.ndarray:
        return np.arange(traces.shape[2]) % traces.shape[3]
