"""Turning what was kept of the draws into a run's metrics, tables and warnings."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bdlrun.data.dataset import Dataset
from bdlrun.data.reference import Reference
from bdlrun.evaluation import scores
from bdlrun.evaluation.diagnostics import RHAT_LIMIT, chain_diagnostics
from bdlrun.evaluation.evaluator import Evaluation
from bdlrun.evaluation.predictions import Predictions, ValuePredictions
from bdlrun.evaluation.scores import Metrics, prefixed
from bdlrun.randomness import derive
from bdlrun.settings import EvaluationSettings
from bdlrun.wording import POOR_REFERENCE

_ALL = slice(None)
_FROM_SAMPLES = ("crps", "w1", "w2")


@dataclass(frozen=True)
class Judge:
    dataset: Dataset
    reference: Reference | None
    settings: EvaluationSettings
    seed: int

    def predictions(
        self, state: Evaluation, name: str = "test", chains: slice = _ALL, start: int = 0
    ) -> Predictions:
        # A reference that is a run with this seed must not have drawn the same noise.
        against = f" against {self.reference.identity}" if self.reference else ""
        rng = derive(self.seed, f"samples of {name}{against}", chains.start or 0)
        return state.predictives[name].predictions(rng, chains, start)

    def score(self, predictions: Predictions) -> Metrics:
        """Predictions for the test rows, or for the first of them."""
        dataset, scaling = self.dataset, self.dataset.target_scaling
        targets = dataset.test.take(slice(len(predictions.uncertainty))).targets
        metrics = scores.against_targets(predictions, targets, scaling, self.settings)
        if self.reference is not None:
            metrics |= scores.against_reference(predictions, self.reference, dataset)
        metrics |= scores.uncertainties(predictions, scaling)
        if isinstance(predictions, ValuePredictions) and not predictions.samples_suffice:
            return {name: value for name, value in metrics.items() if name not in _FROM_SAMPLES}
        return metrics

    def running_metrics(self, state: Evaluation) -> Metrics:
        metrics = self.score(self.predictions(state))
        if self.dataset.validation is not None:
            predictions, targets = (
                self.predictions(state, "validation"),
                self.dataset.validation.targets,
            )
            scaling = self.dataset.target_scaling
            metrics |= prefixed(
                "val_", scores.against_targets(predictions, targets, scaling, self.settings)
            )
        return metrics

    def final_metrics(self, state: Evaluation) -> Metrics:
        metrics = self.running_metrics(state)
        if "ood" in state.predictives:
            metrics |= scores.out_of_distribution(
                self.predictions(state), self.predictions(state, "ood")
            )
        if state.traces:
            metrics |= self._floor(state) | self._diagnostics(state)
        return metrics | (self.reference.quality if self.reference else {})

    def by_chain_length(self, state: Evaluation, starts: dict[int, int]) -> list[dict[str, Any]]:
        """The scores of the last stretch of each length. `starts` gives its first draw."""
        return [
            {"chain_length": length} | self.score(self.predictions(state, start=start))
            for length, start in sorted(starts.items())
        ]

    def reference_warnings(self, metrics: Metrics) -> list[str]:
        """Whether the reference's own error leaves room to judge by it."""
        name = "w1" if self.dataset.task == "regression" else "total_variation"
        floor, rhat = metrics.get(f"reference_floor_{name}"), metrics.get("reference_rhat")
        faults = []
        if floor is not None and floor > metrics[name] / 2:
            faults.append(
                f"its own floor, {floor:.4f} in {name.replace('_', ' ')}, is over half of this "
                f"run's distance, {metrics[name]:.4f}"
            )
        if rhat is not None and rhat > RHAT_LIMIT:
            faults.append(f"its chains disagree (R-hat {rhat:.2f})")
        if not faults:
            return []
        return [
            f"{POOR_REFERENCE}: {' and '.join(faults)}. Make a better one "
            "with more iterations, leapfrog_steps or chains (reference=hmc reference_hmc.KEY=...)."
        ]

    def _floor(self, state: Evaluation) -> Metrics:
        """One half of the chains scored against the other."""
        half = state.predictives["test"].counts.shape[1] // 2
        if not half:
            return {}
        first, second = (
            scores.comparable_values(self.predictions(state, chains=chains))
            for chains in (slice(half), slice(half, None))
        )
        return prefixed("floor_", scores.distances(first, second, self.dataset.task))

    def _diagnostics(self, state: Evaluation) -> Metrics:
        probes = state.traces["probes"].side_by_side().numpy()  # [chains, draws, rows, outputs]
        rows = np.arange(probes.shape[2])
        # Each row's most probable class, or its predicted mean.
        is_regression = self.dataset.task == "regression"
        output = 0 * rows if is_regression else np.exp(probes).mean((0, 1)).argmax(1)
        log_likelihood = state.traces["log_likelihood"].side_by_side().numpy()
        return chain_diagnostics(log_likelihood, probes[:, :, rows, output].transpose(2, 0, 1))
