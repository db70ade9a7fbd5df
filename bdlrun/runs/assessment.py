"""Turning what was kept of the draws into a run's metrics, tables and warnings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bdlrun.core.large_arrays import row_blocks
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.data.dataset import Dataset, Split
from bdlrun.data.references.reference import Reference
from bdlrun.metrics.diagnostics import chain_diagnostics
from bdlrun.metrics.predictions import ClassPredictions, Predictions, compared
from bdlrun.metrics.resolution import DISTANCES
from bdlrun.metrics.scorer import Metrics, Scorer
from bdlrun.runs.chain_errors import monte_carlo_errors, noise_floor, sketch, stride_for
from bdlrun.runs.evaluator import Evaluation
from bdlrun.runs.teacher import teacher_scores
from bdlrun.settings import EvaluationSettings

_ALL = slice(None)
_FROM_SAMPLES = ("crps", *DISTANCES)
_BESIDE_THE_REFERENCE = ("nll", "ece", "brier", "crps", "coverage")
_OF_THE_REFERENCE = ("reference_accuracy", "reference_rmse", "reference_nll")
_NOTABLE_SHORTFALL, _BY_CHANCE = 0.03, 0.025
_MANY_ROWS, _MANY_ROWS_TO_SAMPLE = 50_000, 5000


@dataclass(frozen=True)
class Assessment:
    scorer: Scorer
    dataset: Dataset
    reference: Reference | None
    settings: EvaluationSettings
    seed: int
    # For samples that are too many for memory.
    folder: Path | None = None
    # Our own HMC is made after the run.
    awaits_reference: bool = False

    def predictions(
        self, state: Evaluation, name: str = "test", start: int = 0, with_samples: bool = True
    ) -> Predictions:
        # A reference that is a run with this seed must not have drawn the same noise.
        against = f" against {self.reference.identity}" if self.reference else ""
        rng = derive(self.seed, f"samples of {name}{against}", 0)
        return state.predictives[name].predictions(
            self.scorer, rng, None, start, self.folder, with_samples
        )

    def score(self, predictions: Predictions) -> Metrics:
        """Predictions for the test rows, or for the first of them."""
        if not self.dataset.has_test_rows:
            return {}
        metrics = self._on_test_labels(predictions, self.dataset.test)
        metrics |= self.against_reference(predictions) | self.scorer.uncertainties(predictions)
        left_out: tuple[str, ...] = () if predictions.samples_suffice else _FROM_SAMPLES
        return {name: value for name, value in metrics.items() if not name.endswith(left_out)}

    def against_reference(self, predictions: Predictions) -> Metrics:
        """Over the rows that both cover, and over each of the dataset's named groups of rows."""
        if self.reference is None:
            return {}
        ours = predictions.values if self.reference.cdfs is None else compared(predictions)
        theirs, convert = self._side_of(self.reference, ours)
        metrics: Metrics = {}
        for group, rows in {"": _ALL, **self.dataset.test_groups}.items():
            if both := range(min(len(ours), len(theirs)))[rows]:
                distances = self._distances(ours, theirs, both, convert)
                metrics |= _prefixed(group and f"{group}_", distances)
        return metrics

    def _side_of(self, reference: Reference, ours: Any) -> tuple[Any, Callable[..., np.ndarray]]:
        """Its predictions in the form of ours, and what brings them into our unit."""
        if len(ours.shape) > len(reference.values.shape):
            return reference.cdfs, np.asarray
        return reference.values, self.scorer.standardised

    def judging(self, predictions: Predictions) -> Callable[[Reference], Metrics]:
        """Their distances to any reference."""
        return lambda other: replace(self, reference=other).against_reference(predictions)

    def sketch(self, state: Evaluation) -> np.ndarray:
        some = state.predictives["test"].every(stride_for(self.scorer, len(self.dataset.test)))
        return sketch(self.scorer, some, derive(self.seed, "sketch"))

    def distances_of_sketch(self, ours: Tensor | None) -> Metrics:
        if ours is None or self.reference is None:
            return {}
        theirs, convert = self._side_of(self.reference, ours)
        stride = stride_for(self.scorer, len(theirs))
        return self.scorer.distances(ours.cpu().numpy(), convert(theirs[::stride]))

    def _distances(self, ours: Any, theirs: Any, rows: range, convert: Any) -> Metrics:
        """Each is a mean over rows, so it can be taken a block at a time."""
        metrics: Metrics = {}
        for block in row_blocks(rows.stop, rows.start):
            share = (block.stop - block.start) / len(rows)
            for name, value in self.scorer.distances(ours[block], convert(theirs[block])).items():
                metrics[name] = metrics.get(name, 0.0) + share * value
        return metrics

    def running_metrics(self, state: Evaluation, test: Predictions | None = None) -> Metrics:
        """`test` are the final predictions for the test rows. Without them, it is for the curve."""
        is_sampled = self.reference is not None or len(self.dataset.test) <= _MANY_ROWS_TO_SAMPLE
        metrics = self.score(test or self.predictions(state, with_samples=is_sampled))
        own = state.predictives["test"]
        metrics |= teacher_scores(own.means(range(own.chains))[0])
        if (rows := self.dataset.validation) is not None:
            predictions = self.predictions(state, "validation")
            metrics |= _prefixed("val_", self._against_targets(predictions, rows))
        return metrics

    @property
    def is_quick(self) -> bool:
        """Sampling for many rows is slow, and each distance to a reference needs it."""
        is_judged = self.reference is not None or self.awaits_reference
        limit = _MANY_ROWS_TO_SAMPLE if is_judged else _MANY_ROWS
        return self.scorer.values_name != "samples" or len(self.dataset.test) <= limit

    @property
    def curve_growth(self) -> float:
        """From one point of the cost curve to the next."""
        return 1.15 if self.is_quick else 10.0

    def final_metrics(self, state: Evaluation, test: Predictions | None = None) -> Metrics:
        """Those that `running_metrics` leaves out."""
        metrics: Metrics = {}
        test = test or self.predictions(state)
        if "ood" in state.predictives:
            metrics |= out_of_distribution(test, self.predictions(state, "ood"))
        for name, rows in self.dataset.shifts.items():
            own = state.predictives[f"shift-{name}"].predictions(
                self.scorer, rng_for_test_rows(self.seed), folder=self.folder
            )
            scores = self._on_test_labels(own, rows) | self.scorer.uncertainties(own)
            metrics |= _prefixed(f"{name}_", scores)
        if state.traces:
            if self.dataset.has_test_rows:
                metrics |= noise_floor(self.scorer, state.predictives["test"])
            metrics |= diagnose(self.scorer, state)
        return metrics | self.about_reference(test)

    def about_reference(self, predictions: Predictions) -> Metrics:
        """Its own scores and error, and what that error does to the distances of `predictions`."""
        if (reference := self.reference) is None:
            return {}
        metrics: Metrics = {}
        if isinstance(reference.values, np.ndarray):  # otherwise too many for memory
            own = self.scorer.from_values(reference.values)
            scores = self._on_test_labels(own, self.dataset.test)
            if labels_ruled_out(own, self.dataset.test.targets):
                scores.pop("nll", None)
            metrics = {f"reference_{n}": scores[n] for n in _BESIDE_THE_REFERENCE if n in scores}
        if self.scorer.values_name == "samples" and predictions.samples_suffice:
            metrics |= self._by_samples(predictions, reference)
        if reference.chains and predictions.samples_suffice:
            ours = predictions.values if reference.cdfs is None else predictions.cdfs
            metrics |= (
                {} if ours is None else monte_carlo_errors(self.scorer, ours, reference.chains)
            )
        hidden = _OF_THE_REFERENCE if self.settings.hide_test_scores else ()
        return metrics | {n: v for n, v in reference.quality.items() if n not in hidden}

    def _by_samples(self, predictions: Predictions, reference: Reference) -> Metrics:
        """Returns W1 and W2 between predictive samples, which is how papers report them."""
        ours, theirs = predictions.values, reference.values
        rows = range(min(len(ours), len(theirs)))
        distances = self._distances(ours, theirs, rows, self.scorer.standardised)
        return {f"{name}_by_samples": distances[name] for name in ("w1", "w2")}

    def coverage_warnings(self, metrics: Metrics) -> list[Remark]:
        """Where the intervals miss more targets than chance explains."""
        from scipy.special import bdtr

        name = "val_coverage" if self.settings.hide_test_scores else "coverage"
        rows = len(self.dataset.test if name == "coverage" else self.dataset.validation or ())
        claimed = self.settings.interval
        covered = metrics.get(name, claimed)
        is_near = covered > claimed - _NOTABLE_SHORTFALL
        if is_near or bdtr(round(covered * rows), rows, claimed) > _BY_CHANCE:
            return []
        remedy = "Try a long run of method=mclmc, a larger prior.variance or likelihood=student_t"
        if (
            name == "coverage"
            and metrics.get("reference_coverage", 1) <= covered + _NOTABLE_SHORTFALL
        ):
            remedy = (
                "The reference is no better. Try a larger prior.variance or likelihood=student_t"
            )
        text = (
            f"The {claimed:.0%} intervals cover only {covered:.0%} of the "
            f"{'test' if name == 'coverage' else 'validation'} targets. {remedy}, and choose "
            "among them on the rows of dataset.validation."
        )
        return [Remark("low_coverage", text)]

    def by_chain_length(self, state: Evaluation, starts: dict[int, int]) -> list[dict[str, Any]]:
        """The scores of the last stretch of each length. `starts` gives its first draw."""
        return [
            {"chain_length": length} | self.score(self.predictions(state, start=start))
            for length, start in sorted(starts.items())
        ]

    def _on_test_labels(self, predictions: Predictions, split: Split) -> Metrics:
        return {} if self.settings.hide_test_scores else self._against_targets(predictions, split)

    def _against_targets(self, predictions: Predictions, split: Split) -> Metrics:
        if split.targets is None:
            return {}
        targets = split.targets[: len(predictions.values)]
        return self.scorer.against_targets(predictions, targets, self.settings)


def rng_for_test_rows(seed: int) -> np.random.Generator:
    """That of a run without a reference, so that rows score alike however they are given."""
    return derive(seed, "samples of test", 0)


def diagnose(scorer: Scorer, state: Evaluation) -> Metrics:
    probes = state.traces["probes"].side_by_side()  # [chains, draws, rows, outputs]
    chosen = probes[:, :, np.arange(probes.shape[2]), scorer.diagnosed(probes)]
    log_likelihood = state.traces["log_likelihood"].side_by_side()
    return chain_diagnostics(log_likelihood, chosen.transpose(2, 0, 1))


def labels_ruled_out(predictions: Predictions, labels: np.ndarray | None) -> int:
    """The rows whose true class has the probability 0, as in a file that was rounded."""
    if labels is None or not isinstance(predictions, ClassPredictions):
        return 0
    rows = np.arange(len(predictions.probs))
    return int(np.count_nonzero(predictions.probs[rows, labels[rows]] == 0))


def out_of_distribution(familiar: Predictions, foreign: Predictions) -> Metrics:
    """AUROC for telling foreign rows from test rows by the whole, or the model's, uncertainty."""
    from sklearn.metrics import roc_auc_score

    is_foreign = np.repeat([0, 1], [len(familiar.uncertainty), len(foreign.uncertainty)])
    scores = {
        "ood_auroc": np.r_[familiar.uncertainty, foreign.uncertainty],
        # Rounded, so that the rounding error in a single network's zero cannot pass for a signal.
        "ood_auroc_model": np.r_[familiar.model_uncertainty, foreign.model_uncertainty].round(12),
    }
    return {name: float(roc_auc_score(is_foreign, score)) for name, score in scores.items()}


def _prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {prefix + name: value for name, value in metrics.items()}
