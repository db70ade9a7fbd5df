"""From the metrics of many runs to means and errors, by way of one long frame."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from bdlrun.metrics.resolution import DISTANCES, bounds, reference_error
from bdlrun.runs.result import Result

# The costs that a table shows. They are rounded more coarsely than scores.
COSTS = ("draws", "passes", "seconds")


class Score(NamedTuple):
    """One metric of a group of runs."""

    # The independent values: one for each fold if there are several, or else one for each seed.
    by_unit: dict[str, float]
    mean: float
    # A single value has no standard error.
    standard_error: float | None
    # The most that the mean can be, if the reference of any run does not resolve this distance.
    bound: float | None
    # The error that all the values get from their reference, so that their scatter cannot show it.
    shared_error: float


class _Measurement(NamedTuple):
    """One metric of one run, which is a row of the long frame."""

    group: int
    fold: str
    seed: str
    metric: str
    value: float
    # The standard error that comes from the reference's finite chains.
    noise: float
    # The other fields concern distances. The limit is the distance plus the reference's error.
    limit: float
    is_unresolved: bool = False
    # A reference that failed its checks may be off by its whole error.
    bias: float = 0.0


def fold_of(run: Result) -> str:
    """A fold is known by the digest of its rows, so a seed that changes no rows makes no fold."""
    return run.record["identity"]["data"]


def scores_of(groups: Sequence[Sequence[Result]]) -> list[dict[str, Score]]:
    """Averages each group of runs. Hundreds of groups take little longer than one."""
    frame = pd.DataFrame(
        [row for number, runs in enumerate(groups) for row in _measurements(number, runs)]
    )
    # A seed counts once, however often its draws were scored.
    frame = frame.drop_duplicates(["group", "fold", "seed", "metric"])

    # A value that was not finite is not stored, and a mean without it would flatter the method.
    run_counts = frame.drop_duplicates(["group", "fold", "seed"])["group"].value_counts()
    value_counts = frame.groupby(["group", "metric"])["value"].transform("size")
    frame = frame[value_counts == frame["group"].map(run_counts)]

    # The seeds of a fold share its rows, so they are averaged first. Each fold also has a
    # reference of its own, whose noise is then part of the scatter over folds.
    has_folds = frame.groupby("group")["fold"].transform("nunique") > 1
    frame = frame.assign(
        unit=frame["fold"].where(has_folds, frame["seed"]),
        shared_error=frame["noise"].mask(has_folds, 0).clip(lower=frame["bias"]),
    )
    units = frame.groupby(["group", "metric", "unit"], sort=False)[["value", "limit"]].mean()
    by_unit: dict[tuple[int, str], dict[str, float]] = defaultdict(dict)
    for (group, metric, unit), value in units["value"].items():
        by_unit[group, metric][unit] = value

    over_units = units.groupby(["group", "metric"], sort=False).agg(
        mean=("value", "mean"), standard_error=("value", "sem"), limit=("limit", "mean")
    )
    over_runs = frame.groupby(["group", "metric"], sort=False).agg(
        is_unresolved=("is_unresolved", "any"), shared_error=("shared_error", "mean")
    )
    scores: list[dict[str, Score]] = [{} for _ in groups]
    for row in over_units.join(over_runs).reset_index().itertuples():
        scores[row.group][row.metric] = Score(
            by_unit[row.group, row.metric],
            row.mean,
            None if math.isnan(row.standard_error) else row.standard_error,
            row.limit if row.is_unresolved else None,
            row.shared_error,
        )
    return scores


def _measurements(group: int, runs: Sequence[Result]) -> Iterator[_Measurement]:
    for run in runs:
        metrics, place = run.metrics, (group, fold_of(run), str(run.seeds))
        for name, value in metrics.items():
            noise = metrics.get(f"{name}_mcse", 0.0)
            if name in DISTANCES:
                error = reference_error(metrics, name) or 0.0
                bias = error if metrics.get("reference_trusted") == 0 else 0.0
                is_unresolved = name in bounds(metrics)
                yield _Measurement(*place, name, value, noise, value + error, is_unresolved, bias)
            else:
                yield _Measurement(*place, name, value, noise, value)


def score_columns(scores: dict[str, Score]) -> dict[str, Any]:
    """Gives each mean and its standard error at full precision, as CSV files hold them."""
    columns: dict[str, Any] = {}
    for name, score in scores.items():
        columns |= {name: score.mean, f"{name}_se": score.standard_error}
    return columns


def score_text(name: str, score: Score | None) -> str:
    """Rounds a mean and its error alike. A distance that is not resolved is shown as a bound."""
    if score is None:
        return "n/a"
    if score.bound is not None:
        return f"< {score.bound:,.{_decimals(name, score.bound)}f}"
    decimals, error = _decimals(name, score.mean), score.standard_error
    text = f"{score.mean:,.{decimals}f}"
    if error is None or (name in COSTS and decimals == 0 and error < 0.5):
        return text
    return f"{text} ± {error:,.{decimals}f}"


def _decimals(name: str, value: float) -> int:
    """Counts are whole, seconds have three digits, and a small score has at least four decimals."""
    exponent = math.floor(math.log10(abs(value))) if value else 0
    if name in COSTS:
        return max(0, 2 - exponent) if name == "seconds" else 0
    return min(8, max(4, 2 - exponent)) if exponent < 1 else max(0, 3 - exponent)
