"""The one rule by which every table, page and verdict marks a best method."""

import statistics
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from bdlrun.core.wording import NOT_ARRIVED, NOT_VALID, has_arrived, is_valid_sampler
from bdlrun.metrics.resolution import DISTANCES, bounds, main_distance, reference_error
from bdlrun.reporting.estimates import Estimate, Losses, leaders
from bdlrun.reporting.tables.settings import Settings, deciding_draws, grouped, method_name, varies
from bdlrun.runs.result import Result

Metrics = Mapping[str, float]

BY_TEACHER = ("teacher_kl", "joint_kl")
ON_TEST_LABELS = ("accuracy", "rmse", "nll", "ece", "coverage", "ood_auroc")
_HIGHER_IS_BETTER = ("val_accuracy", "accuracy", "agreement", "ood_auroc")
# The setting that says what such a score measures.
_DEFINED_BY = {"ece": "evaluation.ece_bins", "ood_auroc": "ood"}
_LOST_SEEDS = "some seeds did not finish"


@dataclass
class Contender:
    """The runs of one method with one choice of settings, over seeds and perhaps folds."""

    settings: Settings
    runs: list[Result]
    has_lost_seeds: bool = False

    @property
    def method(self) -> str:
        return method_name(self.settings)

    @cached_property
    def folds(self) -> dict[str, dict[Hashable, Metrics]]:
        """The metrics by fold and seed. A fold is known by its rows, and a seed counts once."""
        folds: dict[str, dict[Hashable, Metrics]] = {}
        for run in self.runs:
            seeds, seed = folds.setdefault(run.record["identity"]["data"], {}), tuple(run.seeds)
            seeds[seed] = {**run.metrics, **seeds.get(seed, {})}
        return folds

    @cached_property
    def distinct_runs(self) -> list[Metrics]:
        return [metrics for seeds in self.folds.values() for metrics in seeds.values()]

    @cached_property
    def scores(self) -> dict[str, dict[Hashable, float]]:
        """Each metric by fold, whose seeds share its rows and so are averaged, or else by seed.

        A score that was not finite is not stored, and a mean without it would flatter.
        """
        units: dict[Hashable, list[Metrics]] = {
            fold: list(seeds.values()) for fold, seeds in self.folds.items()
        }
        if len(self.folds) == 1:
            (seeds,) = self.folds.values()
            units = {seed: [metrics] for seed, metrics in seeds.items()}
        return {
            name: {unit: statistics.fmean(m[name] for m in own) for unit, own in units.items()}
            for name in self.distinct_runs[0]
            if all(name in metrics for metrics in self.distinct_runs)
        }

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        return {name: Estimate.of(by_unit.values()) for name, by_unit in self.scores.items()}

    @property
    def is_single(self) -> bool:
        """Then its scores have no error."""
        return len(self.distinct_runs) == 1

    @property
    def has_arrived(self) -> bool:
        return all(map(has_arrived, self.distinct_runs))

    @property
    def flaw(self) -> str | None:
        """Why it is not ranked. One bad seed is enough, since the others were the lucky ones."""
        runs = self.distinct_runs
        if not all(map(is_valid_sampler, runs)):
            return NOT_VALID
        if late := sum(not has_arrived(metrics) for metrics in runs):
            return (
                f"{NOT_ARRIVED} in {late} of {len(runs)} runs" if late < len(runs) else NOT_ARRIVED
            )
        return _LOST_SEEDS if self.has_lost_seeds else None

    def bound(self, name: str) -> float | None:
        """If the reference of any run does not resolve this distance: the most that its mean is."""
        runs = self.distinct_runs
        if name not in self.scores or not any(name in bounds(metrics) for metrics in runs):
            return None
        return statistics.fmean(
            statistics.fmean(m[name] + (reference_error(m, name) or 0) for m in seeds.values())
            for seeds in self.folds.values()
        )

    def is_too_close(self, name: str) -> bool:
        """Whether it would be ranked by this score, if the reference were sharper."""
        distance = main_distance(self.scores) if name == "agreement" else name
        return self.flaw is None and self.bound(distance or name) is not None

    def is_ranked_by(self, name: str) -> bool:
        return self.flaw is None and name in self.scores and not self.is_too_close(name)

    def losses(self, name: str) -> Losses:
        sign = -1 if name in _HIGHER_IS_BETTER else 1
        by_unit = {unit: sign * score for unit, score in self.scores[name].items()}
        error = statistics.fmean(self._reference_error(each, name) for each in self.distinct_runs)
        return Losses(by_unit, error, _step(self.runs[0], name))

    def _reference_error(self, metrics: Metrics, name: str) -> float:
        """A reference that failed its checks may be off by its whole error."""
        # Each fold has its own reference, whose noise is then part of the scatter over folds.
        noise = metrics.get(f"{name}_mcse", 0) if len(self.folds) == 1 else 0
        is_doubted = name in DISTANCES and metrics.get("reference_trusted") == 0
        return max(noise, reference_error(metrics, name) or 0) if is_doubted else noise


@dataclass(frozen=True)
class Marks:
    """Positions among the contenders, in the order of their means. One list at most is filled."""

    best: list[int] = field(default_factory=list)
    tied: list[int] = field(default_factory=list)


def marks_for(contenders: Sequence[Contender], name: str) -> Marks:
    ranked = {i: each for i, each in enumerate(contenders) if each.is_ranked_by(name)}
    # Marking test scores beside validation scores would invite choosing by them.
    has_validation = any("val_nll" in each.scores for each in contenders)
    if name == "coverage" or (has_validation and name in ON_TEST_LABELS):
        return Marks()
    # One that is too close to resolve may well be the best.
    if any(each.is_too_close(name) for each in contenders):
        return Marks()
    if not are_comparable(list(ranked.values()), name):
        return Marks()
    # The same draws, scored again in some other respect, are no rival to themselves.
    twins = grouped(
        ranked,
        lambda i: (deciding_draws(ranked[i].settings), sorted(ranked[i].scores[name].items())),
    )
    ahead = leaders({tuple(same): ranked[same[0]].losses(name) for same in twins})
    positions = [position for same in ahead for position in same]
    return Marks(best=positions) if len(ahead) == 1 else Marks(tied=positions)


def are_comparable(contenders: Sequence[Contender], name: str) -> bool:
    """Whether their means are over the same folds, and of the same quantity."""
    if name in _DEFINED_BY and varies([each.settings for each in contenders], _DEFINED_BY[name]):
        return False
    return len({frozenset(each.folds) for each in contenders}) < 2


def _step(run: Result, name: str) -> float:
    """What one row more or less does to a score that counts rows."""
    rows = 0.0
    if name in ("accuracy", "agreement"):
        rows = run.record.get("test_rows", 0)
    if name == "val_accuracy":
        share = run.record["identity"].get("dataset.validation", 0)
        rows = run.record.get("train_rows", 0) * share / (1 - share)
    return 1 / rows if rows else 0.0
