"""Turning what was kept of the draws into a run's metrics, tables and warnings."""

import math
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
from bdlrun.metrics.predictions import ClassPredictions, Predictions, compared
from bdlrun.metrics.resolution import DISTANCES
from bdlrun.metrics.scorer import Metrics, Scorer
from bdlrun.runs.baseline_scores import baseline_scores
from bdlrun.runs.chain_errors import monte_carlo_errors, noise_floor, sketch, stride_for
from bdlrun.runs.evaluator import Evaluation
from bdlrun.runs.teacher import teacher_scores
from bdlrun.settings import EvaluationSettings

# These scores are left out where too few draws were kept to take predictive samples from.
_NEED_SAMPLES = ("crps", *DISTANCES)
# A run reports these scores of its reference too, so that the two can be compared.
_SCORES_OF_REFERENCE = ("nll", "ece", "brier", "crps", "coverage")
# These come with a reference and use the test targets, so `hide_test_scores` hides them.
_TEST_SCORES_OF_REFERENCE = ("reference_accuracy", "reference_rmse", "reference_nll")
# A coverage that falls short of the interval's probability by less than this gives no warning.
_NOTABLE_SHORTFALL = 0.03
# Nor does one whose p-value, if the intervals were right, is above this.
_SIGNIFICANCE_LEVEL = 0.025
# Beyond this many test rows, scoring a regression is too expensive to do often.
_MANY_ROWS = 50_000
# Beyond this many, so is taking predictive samples, which every distance to a reference needs.
_MANY_ROWS_TO_SAMPLE = 5000
# Without a reference, only the CRPS needs those samples. The curve has it up to this many rows.
_MANY_ROWS_FOR_CRPS = 1000
# The number of draws grows by this factor from one point of the cost curve to the next.
_CURVE_GROWTH = 1.15
# It grows by this factor instead where scoring is expensive.
_SPARSE_CURVE_GROWTH = 10.0
# A test NLL is clearly behind the baseline's if it is higher by this many nats,
_NOTABLE_GAP = 0.05
# plus this many over the root of the number of rows. A row's gap has a deviation of about one nat.
_DEVIATIONS_OF_A_GAP = 2.5


@dataclass(frozen=True)
class Assessment:
    """Scores predictions against the dataset's targets, and against a reference if there is one."""

    scorer: Scorer
    dataset: Dataset
    reference: Reference | None
    settings: EvaluationSettings
    seed: int
    # Samples that are too many for memory are kept here.
    folder: Path | None = None
    # Whether a reference is yet to come. Our own HMC is made after the run.
    awaits_reference: bool = False

    @property
    def _scored(self) -> Dataset:
        return self.dataset.by_element

    def predictions(
        self, state: Evaluation, name: str = "test", start: int = 0, with_samples: bool = True
    ) -> Predictions:
        """Returns the predictions for the rows of this name, from each chain's draw `start` on."""
        # A reference that is a run with this seed must not have drawn the same noise.
        against = f" against {self.reference.identity}" if self.reference else ""
        rng = derive(self.seed, f"samples of {name}{against}", 0)
        return state.predictives[name].predictions(
            self.scorer, rng, None, start, self.folder, with_samples
        )

    def score(self, predictions: Predictions) -> Metrics:
        """Scores predictions for the test rows, or for the first of them."""
        if not self.dataset.has_test_rows:
            return {}
        metrics = self._test_scores(predictions, self._scored.test)
        metrics |= self.against_reference(predictions) | self.scorer.uncertainties(predictions)
        left_out: tuple[str, ...] = () if predictions.samples_suffice else _NEED_SAMPLES
        return {name: value for name, value in metrics.items() if not name.endswith(left_out)}

    def running_metrics(self, state: Evaluation, test: Predictions | None = None) -> Metrics:
        """Returns the metrics of a point of the cost curve. The last point gives its `test`."""
        needs_samples = self.reference is not None or len(self._scored.test) <= _MANY_ROWS_FOR_CRPS
        metrics = self.score(test or self.predictions(state, with_samples=needs_samples))
        predictive = state.predictives["test"]
        metrics |= teacher_scores(predictive.means(range(predictive.chains))[0])
        if (rows := self._scored.validation) is not None:
            predictions = self.predictions(state, "validation")
            metrics |= _prefixed("val_", self._against_targets(predictions, rows))
        return metrics

    def final_metrics(self, state: Evaluation, test: Predictions | None = None) -> Metrics:
        """Returns the metrics that are computed only at the end of a run."""
        metrics: Metrics = {}
        test = test or self.predictions(state)
        if "ood" in state.predictives:
            metrics |= out_of_distribution(test, self.predictions(state, "ood"))
        for name, rows in self._scored.shifts.items():
            shifted = state.predictives[f"shift-{name}"].predictions(
                self.scorer, rng_for_test_rows(self.seed), folder=self.folder
            )
            scores = self._test_scores(shifted, rows) | self.scorer.uncertainties(shifted)
            metrics |= _prefixed(f"{name}_", scores)
        if not self.settings.hide_test_scores:
            metrics |= baseline_scores(self._scored, self.scorer.likelihood)
        if state.traces:
            if self.dataset.has_test_rows:
                metrics |= noise_floor(self.scorer, state.predictives["test"])
            metrics |= state.diagnostics(self.scorer.likelihood)
        return metrics | self.about_reference(test)

    def by_chain_length(self, state: Evaluation, starts: dict[int, int]) -> list[dict[str, Any]]:
        """Scores the last stretch of the chains, for each length that `starts` has a start for."""
        return [
            {"chain_length": length} | self.score(self.predictions(state, start=start))
            for length, start in sorted(starts.items())
        ]

    def _test_scores(self, predictions: Predictions, split: Split) -> Metrics:
        return {} if self.settings.hide_test_scores else self._against_targets(predictions, split)

    def _against_targets(self, predictions: Predictions, split: Split) -> Metrics:
        if split.targets is None:
            return {}
        targets = split.observed[: len(predictions.values)]
        return self.scorer.against_targets(predictions, targets, self.settings)

    def against_reference(self, predictions: Predictions) -> Metrics:
        """Returns the distances over the rows that both cover, and over each named group."""
        if self.reference is None:
            return {}
        ours = predictions.values if self.reference.cdfs is None else compared(predictions)
        metrics = self._distances(ours, self.reference)
        for group, rows in self.dataset.test_groups.items():
            metrics |= _prefixed(f"{group}_", self._distances(ours, self.reference, rows))
        return metrics

    def judging(self, predictions: Predictions) -> Callable[[Reference], Metrics]:
        """Returns a function that gives the distances of these predictions from any reference."""
        return lambda other: replace(self, reference=other).against_reference(predictions)

    def about_reference(self, predictions: Predictions) -> Metrics:
        """Returns the reference's own scores and error, and the further forms of our distances.

        Those are the distances' Monte Carlo errors, and W1 and W2 as papers report them.
        """
        if (reference := self.reference) is None:
            return {}
        metrics = self._scores_of_reference(reference)
        if predictions.samples_suffice:
            if self.scorer.values_name == "samples":
                distances = self._distances(predictions.values, reference)
                metrics |= {f"{name}_by_samples": distances[name] for name in ("w1", "w2")}
            ours = predictions.values if reference.cdfs is None else predictions.cdfs
            if reference.chains and ours is not None:
                metrics |= monte_carlo_errors(self.scorer, ours, reference.chains)
        hidden = _TEST_SCORES_OF_REFERENCE if self.settings.hide_test_scores else ()
        quality = {name: value for name, value in reference.quality.items() if name not in hidden}
        return metrics | quality

    def _scores_of_reference(self, reference: Reference) -> Metrics:
        if not isinstance(reference.values, np.ndarray):  # They are too many for memory.
            return {}
        predictions = self.scorer.from_values(reference.values)
        scores = self._test_scores(predictions, self._scored.test)
        if labels_ruled_out(predictions, self._scored.test.targets):
            scores.pop("nll", None)
        shown = {name: scores[name] for name in _SCORES_OF_REFERENCE if name in scores}
        return _prefixed("reference_", shown)

    def _distances(self, ours: Any, reference: Reference, rows: slice = slice(None)) -> Metrics:
        """Each distance is a mean over rows, so it can be taken a block at a time."""
        shared = range(min(len(ours), len(reference.values)))[rows]
        metrics: Metrics = {}
        for block in row_blocks(shared.stop, shared.start):
            weight = (block.stop - block.start) / len(shared)
            distances = self.scorer.distances(ours[block], self._rows_like(ours, reference, block))
            for name, value in distances.items():
                metrics[name] = metrics.get(name, 0.0) + weight * value
        return metrics

    def _rows_like(self, ours: Any, reference: Reference, rows: slice) -> np.ndarray:
        """Returns some of the reference's rows in the form and the unit that `ours` has."""
        are_tables = len(ours.shape) > len(reference.values.shape)
        if are_tables and reference.cdfs is not None:
            return np.asarray(reference.cdfs[rows])
        return self.scorer.standardised(reference.values[rows])

    def sketch(self, state: Evaluation) -> np.ndarray:
        """Returns a small form of the test predictions, for a reference that is yet to come."""
        stride = stride_for(self.scorer, len(self._scored.test))
        subset = state.predictives["test"].every(stride)
        return sketch(self.scorer, subset, derive(self.seed, "sketch"))

    def distances_of_sketch(self, ours: Tensor | None) -> Metrics:
        if ours is None or self.reference is None:
            return {}
        rows = slice(None, None, stride_for(self.scorer, len(self.reference.values)))
        theirs = self._rows_like(ours, self.reference, rows)
        return self.scorer.distances(ours.cpu().numpy(), theirs)

    @property
    def is_cheap(self) -> bool:
        """Whether the test rows can be scored often while the run goes on."""
        is_judged = self.reference is not None or self.awaits_reference
        limit = _MANY_ROWS_TO_SAMPLE if is_judged else _MANY_ROWS
        return self.scorer.values_name != "samples" or len(self._scored.test) <= limit

    @property
    def curve_growth(self) -> float:
        return _CURVE_GROWTH if self.is_cheap else _SPARSE_CURVE_GROWTH

    def baseline_warnings(self, metrics: Metrics) -> list[Remark]:
        """Warns if the test rows' NLL is clearly higher than the baseline's."""
        gap = metrics.get("nll", 0) - metrics.get("baseline_nll", math.inf)
        if not gap > _NOTABLE_GAP + _DEVIATIONS_OF_A_GAP / len(self._scored.test) ** 0.5:
            return []
        model = "linear model" if metrics["baseline_linear"] else "constant"
        text = (
            f"The test NLL is {gap:.2f} higher than that of a {model}, so the predictions are not "
            "to be trusted. Check whether the test rows differ from the training rows, and leave "
            "the model, the prior and the likelihood to bdlrun if you have set them."
        )
        return [Remark("behind_baseline", text)]

    def coverage_warnings(self, metrics: Metrics) -> list[Remark]:
        """Warns if the intervals miss more targets than chance explains."""
        from scipy.special import bdtr as binomial_cdf

        name, part, rows = "coverage", "test", len(self._scored.test)
        if self.settings.hide_test_scores:
            name, part, rows = "val_coverage", "validation", len(self._scored.validation or ())
        claimed = self.settings.interval
        covered = metrics.get(name, claimed)
        is_near = covered > claimed - _NOTABLE_SHORTFALL
        if is_near or binomial_cdf(round(covered * rows), rows, claimed) > _SIGNIFICANCE_LEVEL:
            return []
        remedy = "Try a long run of method=mclmc, a larger prior.variance or likelihood=mixture"
        if part == "test" and metrics.get("reference_coverage", 1) <= covered + _NOTABLE_SHORTFALL:
            remedy = "The reference is no better. Try a larger prior.variance or likelihood=mixture"
        text = (
            f"The {claimed:.0%} intervals cover only {covered:.0%} of the {part} targets. "
            f"{remedy}, and choose among them on the rows of dataset.validation."
        )
        return [Remark("low_coverage", text)]


def rng_for_test_rows(seed: int) -> np.random.Generator:
    """Returns the generator of a run without a reference, so that the same rows score alike."""
    return derive(seed, "samples of test", 0)


def labels_ruled_out(predictions: Predictions, labels: np.ndarray | None) -> int:
    """Counts the rows whose true class has the probability 0, as in a file that was rounded."""
    if labels is None or not isinstance(predictions, ClassPredictions):
        return 0
    rows = np.arange(len(predictions.probs))
    return int(np.count_nonzero(predictions.probs[rows, labels[rows]] == 0))


def out_of_distribution(familiar: Predictions, foreign: Predictions) -> Metrics:
    """Returns the AUROC of telling foreign rows from test rows by each kind of uncertainty."""
    from sklearn.metrics import roc_auc_score

    is_foreign = np.repeat([0, 1], [len(familiar.uncertainty), len(foreign.uncertainty)])
    scores = {
        "ood_auroc": np.r_[familiar.uncertainty, foreign.uncertainty],
        # A single network has none of this, and its rounding error must not pass for a signal.
        "ood_auroc_model": np.r_[familiar.model_uncertainty, foreign.model_uncertainty].round(12),
    }
    return {name: float(roc_auc_score(is_foreign, score)) for name, score in scores.items()}


def _prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {prefix + name: value for name, value in metrics.items()}
