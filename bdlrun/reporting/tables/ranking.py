"""The one rule by which every table, page and verdict marks a best method."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from bdlrun.core.wording import NOT_ARRIVED, NOT_VALID, has_arrived, is_valid_sampler
from bdlrun.metrics.resolution import main_distance
from bdlrun.reporting.known_metrics import METRICS, Kind
from bdlrun.reporting.tables.scores import Score, fold_of, scores_of
from bdlrun.reporting.tables.settings import Settings, deciding_draws, grouped, method_name, varies
from bdlrun.reporting.tables.significance import LEVEL, Losses, leaders
from bdlrun.reporting.tables.table import Cell, Mark, Note
from bdlrun.runs.result import Result

# These scores measure different things under different values of a setting.
_DEFINED_BY = {"ece": "evaluation.ece_bins", "ood_auroc": "ood"}

_BEST = Note(
    "A mean is marked as the best (*, or bold) if it is significantly better than every other "
    f"(paired t-test at {LEVEL:.0%}, with the reference's error included).",
    in_print=f"Bold: ahead of every other, by a paired t-test at {LEVEL:.0%}.",
)
_TIED = Note(
    "= marks a tie: the best mean, and those that are not significantly worse (paired t-test at "
    f"{LEVEL:.0%}, with Hochberg's correction). More seeds or folds may separate them.",
    in_print=f"†: the best mean, and those not behind it by a paired t-test at {LEVEL:.0%}.",
)
_BOUND = Note(
    "< marks a bound: the distance is under twice the reference's own error, which is added to it. "
    "It is not ranked, and may be the best.",
    code="bound",
    in_print="<: an upper bound, where the reference does not resolve the distance.",
)
_ONE_SEED = Note(
    "One seed gives no error, so such a result neither wins nor loses. Add seeds.", code="one_seed"
)


@dataclass(eq=False)
class Contender:
    """The runs of one method with one choice of settings, over seeds and perhaps folds."""

    settings: Settings
    runs: list[Result]
    has_lost_seeds: bool = False
    # The method, with the settings that tell this contender from the others of that method.
    name: str = ""
    # `add_scores` fills these in, for many contenders at once.
    scores: dict[str, Score] = field(default_factory=dict)

    @property
    def method(self) -> str:
        return method_name(self.settings)

    @property
    def folds(self) -> frozenset[str]:
        return frozenset(map(fold_of, self.runs))

    @property
    def run_count(self) -> int:
        return _distinct_count(self.runs)

    @property
    def has_arrived(self) -> bool:
        return all(has_arrived(run.metrics) for run in self.runs)

    @cached_property
    def flaw(self) -> str | None:
        """Says why it is not ranked. One bad seed is enough: the others were the lucky ones."""
        if not all(is_valid_sampler(run.metrics) for run in self.runs):
            return NOT_VALID
        late = _distinct_count([run for run in self.runs if not has_arrived(run.metrics)])
        if late == self.run_count:
            return NOT_ARRIVED
        if late:
            return f"{NOT_ARRIVED} in {late} of {self.run_count} runs"
        return "some seeds did not finish" if self.has_lost_seeds else None

    def is_too_close(self, metric: str) -> bool:
        """Tells whether only the reference's error keeps it from being ranked by this score."""
        # Agreement has no error of its own, so it is resolved where the main distance is.
        distance = main_distance(self.scores) if metric == "agreement" else metric
        score = self.scores.get(distance or metric)
        return self.flaw is None and score is not None and score.bound is not None

    def is_ranked_by(self, metric: str) -> bool:
        return self.flaw is None and metric in self.scores and not self.is_too_close(metric)

    def losses(self, metric: str) -> Losses:
        score, sign = self.scores[metric], -1 if METRICS[metric].higher_is_better else 1
        by_unit = {unit: sign * value for unit, value in score.by_unit.items()}
        return Losses(by_unit, score.shared_error, _step(self.runs[0], metric))


def add_scores(contenders: Sequence[Contender]) -> None:
    all_scores = scores_of([contender.runs for contender in contenders])
    for contender, scores in zip(contenders, all_scores, strict=True):
        contender.scores = scores


class Lead(NamedTuple):
    """The contenders that are ahead by one score, in the order of their means."""

    contenders: list[Contender]
    mark: Mark | None = None


@dataclass
class Ranking:
    """Contenders that are compared with each other, on one problem or over a dataset's folds."""

    title: str
    contenders: list[Contender]
    # The scores by which they are compared.
    metrics: list[str]

    @property
    def runs(self) -> list[Result]:
        return [run for contender in self.contenders for run in contender.runs]

    @cached_property
    def leads(self) -> dict[str, Lead]:
        return {metric: _lead(self.contenders, metric) for metric in self.metrics}

    def mark(self, contender: Contender, metric: str) -> Mark | None:
        lead = self.leads.get(metric)
        return lead.mark if lead and contender in lead.contenders else None

    def cell(self, contender: Contender, metric: str, text: str) -> Cell:
        return Cell(text, self.mark(contender, metric))

    def mark_columns(self, contender: Contender) -> dict[str, str]:
        """Gives a contender's marks as CSV files hold them."""
        columns: dict[str, str] = {
            mark: " ".join(
                metric for metric in self.metrics if self.mark(contender, metric) == mark
            )
            for mark in ("best", "tied")
        }
        return columns | {"note": contender.flaw or ""}

    def full_name(self, contender: Contender) -> str:
        """Names a contender in a note that may be about several rankings."""
        return f"{contender.name} on {self.title}"


def ranking_notes(shown: Sequence[Ranking], marked: Sequence[Ranking]) -> Iterator[Note]:
    """Says who is not ranked in the `shown` rankings, and what the marks of the `marked` mean."""
    contenders = [contender for ranking in shown for contender in ranking.contenders]
    late = [
        ranking.full_name(contender)
        for ranking in shown
        for contender in ranking.contenders
        if not contender.has_arrived
    ]
    if late:
        text = (
            "Not ranked, since a run did not arrive at the posterior within its budget: "
            f"{', '.join(late)}."
        )
        yield Note(text, code="not_arrived", in_print=text)
    if any(score.bound is not None for entry in contenders for score in entry.scores.values()):
        yield _BOUND
    marks = {lead.mark for ranking in marked for lead in ranking.leads.values()}
    if "best" in marks:
        yield _BEST
    if "tied" in marks:
        yield _TIED
    ranked = [contender for contender in contenders if contender.flaw is None]
    has_rivals = len(grouped(ranked, lambda contender: contender.settings)) > 1
    if has_rivals and any(contender.run_count == 1 for contender in ranked):
        yield _ONE_SEED


def are_comparable(contenders: Sequence[Contender], metric: str) -> bool:
    """Tells whether their means are over the same folds, and of the same quantity."""
    settings = [contender.settings for contender in contenders]
    if metric in _DEFINED_BY and varies(settings, _DEFINED_BY[metric]):
        return False
    return len({contender.folds for contender in contenders}) < 2


def _lead(contenders: Sequence[Contender], metric: str) -> Lead:
    ranked = [contender for contender in contenders if contender.is_ranked_by(metric)]
    has_validation = any("val_nll" in contender.scores for contender in contenders)
    if (
        # Coverage should be near its level, so neither more nor less is better.
        metric == "coverage"
        # Marking test scores beside validation scores would invite choosing by them.
        or (has_validation and METRICS[metric].kind == Kind.TEST)
        # A contender that is too close to resolve may well be the best.
        or any(contender.is_too_close(metric) for contender in contenders)
        or not are_comparable(ranked, metric)
    ):
        return Lead([])
    # The same draws, scored again in some other respect, are no rival to themselves.
    twins = grouped(
        ranked, lambda entry: (deciding_draws(entry.settings), entry.scores[metric].by_unit)
    )
    ahead = leaders({tuple(group): group[0].losses(metric) for group in twins})
    if not ahead:
        return Lead([])
    leading = [contender for group in ahead for contender in group]
    return Lead(leading, "best" if len(ahead) == 1 else "tied")


def _distinct_count(runs: Sequence[Result]) -> int:
    """Counts a fold's seed once, however often its draws were scored."""
    return len({(fold_of(run), *run.seeds) for run in runs})


def _step(run: Result, metric: str) -> float:
    """Gives what one row more or less does to a score that counts rows. Other scores have 0."""
    rows = 0.0
    if metric in ("accuracy", "agreement"):
        rows = run.record.get("test_rows", 0)
    if metric == "val_accuracy":
        fraction = run.record["identity"].get("dataset.validation", 0)
        rows = run.record.get("train_rows", 0) * fraction / (1 - fraction)
    return 1 / rows if rows else 0.0
