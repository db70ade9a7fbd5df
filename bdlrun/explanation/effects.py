"""Partial dependence (Friedman 2001): the mean prediction if all rows had one value of a column.

Each draw of the weights gives a curve, and the band holds the central part of those. Every value on
a curve occurs in the training rows. Columns that repeat the varied one move along with it: they get
the values of training rows that are near that value.
"""

import calendar
from dataclasses import dataclass
from typing import Any

import numpy as np

from bdlrun.core.randomness import derive, random_subset
from bdlrun.explanation.drawn_model import DrawnModel
from bdlrun.explanation.importance import BETWEEN_COLUMNS, ranked
from bdlrun.explanation.parts import Part, Repeats
from bdlrun.preprocessing.columns import SECONDS_IN_A_DAY, CategoryInput, date_text

# This many draws place the ends of a band to within a fifth of a standard deviation.
DRAWS_OF_A_BAND = 100
# At most this many columns get a curve.
_MOST_COLUMNS = 8
# A number is set to at most this many values.
_MOST_VALUES = 15
# A category is set to at most this many of its commonest labels.
_MOST_LABELS = 20
# A curve leaves out this fraction of the rows at each end, so that no outlier stretches it.
_TAIL = 0.01
# This fraction of the rows counts as near a value.
_NEAR = 0.02
# A curve is the mean over at most this many training rows.
_MOST_ROWS = 2000
# Only some of those rows are computed under all draws. They are at least this many,
_FEWEST_REPRESENTATIVES = 64
# and up to this many, as far as the evaluations reach.
_MOST_REPRESENTATIVES = 256
# They are chosen by a pilot, which predicts all the rows under this many draws.
_PILOT_DRAWS = 4
# The pilot tries this many of the values.
_PILOT_VALUES = 3
# The correction for taking only those rows leaves at least this fraction of a band's variance.
_LEAST_KEPT_VARIANCE = 0.5


@dataclass(frozen=True)
class _Point:
    """One value of a part."""

    label: str | float
    # The positions of the training rows that have this value, or one near it.
    donors: np.ndarray
    # A number or a date is set to exactly this. All other features are copied from the donors.
    number: float | None = None


def effects_table(
    model: DrawnModel,
    training_rows: np.ndarray,
    importance: list[dict[str, Any]],
    repeats: Repeats,
    probability: float,
    evaluations: float,
) -> list[dict[str, Any]]:
    """Gives the curves of the most important columns, as far as the evaluations reach.

    The band holds this `probability`.
    """
    rows = training_rows[random_subset(len(training_rows), _MOST_ROWS)]
    pilot_cost = _PILOT_VALUES * len(rows) * min(len(model), _PILOT_DRAWS)
    wanted = [
        (part, points)
        for name in _by_priority(importance, repeats)[:_MOST_COLUMNS]
        for part in repeats
        if part.column.name == name and len(points := _points(part, training_rows)) > 1
    ]
    cost_of_a_row = len(model) * sum(len(points) for _, points in wanted)
    affordable = (evaluations - len(wanted) * pilot_cost) / max(1, cost_of_a_row)
    count = int(np.clip(affordable, _FEWEST_REPRESENTATIVES, _MOST_REPRESENTATIVES))
    table: list[dict[str, Any]] = []
    for part, points in wanted:
        evaluations -= pilot_cost + len(points) * count * len(model)
        if evaluations < 0:
            break
        curves = _curves(model, rows, count, _Setter(part, repeats[part], training_rows), points)
        table += _rows_of(part, repeats[part], points, curves, model.outcomes, probability)
    return table


def _by_priority(importance: list[dict[str, Any]], repeats: Repeats) -> list[str]:
    """Orders the columns by importance, but puts last those that repeat an earlier one."""
    first: list[str] = []
    last: list[str] = []
    for name in (row["column"] for row in ranked(importance)):
        # A date's other parts may still be news, so every part of the column must be repeated.
        of_column = (others for part, others in repeats.items() if part.column.name == name)
        is_repeat = all(any(other.column.name in first for other in others) for others in of_column)
        (last if is_repeat else first).append(name)
        if len(first) == _MOST_COLUMNS:
            break
    return first + last


def _points(part: Part, training_rows: np.ndarray) -> list[_Point]:
    if isinstance(part.column, CategoryInput):
        donors = [np.flatnonzero(training_rows[:, feature] == 1) for feature in part.features]
        commonest = np.argsort([-len(rows) for rows in donors], kind="stable")[:_MOST_LABELS]
        labels = [category or "(missing)" for category in part.column.categories]
        return [_Point(labels[i], donors[i]) for i in sorted(commonest) if len(donors[i])]
    values = training_rows[:, part.of_column[0]]
    if part.kind not in ("number", "date"):
        # The sine and the cosine of a missing date are both 0.
        is_known = np.count_nonzero(training_rows[:, part.features], axis=1) > 0
        return _points_of_a_cycle(part.kind, values, is_known)
    points = []
    for value in _grid(values):
        distances = np.abs(values.astype(float) - float(value))
        near = np.flatnonzero(distances <= np.quantile(distances, _NEAR, method="lower"))
        # By way of text, float32's 0.1 stays 0.1.
        label = date_text(value) if part.kind == "date" else float(str(value + 0))
        points.append(_Point(label, near, value))
    return points


def _grid(values: np.ndarray) -> np.ndarray:
    """Chooses among the values that occur. They are closer together where more of them lie."""
    distinct = np.unique(values)
    if len(distinct) <= _MOST_VALUES:
        return distinct
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL], method="nearest")
    if low < high:
        distinct = distinct[(low <= distinct) & (distinct <= high)]
    numbers = distinct.astype(float)
    places = (np.linspace(0, 1, len(numbers)) + (numbers - numbers[0]) / np.ptp(numbers)) / 2
    wanted = np.interp(np.linspace(0, 1, _MOST_VALUES), places, np.arange(len(distinct)))
    return distinct[np.unique(wanted.round().astype(int))]


def _points_of_a_cycle(cycle: str, days: np.ndarray, is_known: np.ndarray) -> list[_Point]:
    """Gives the hours of the day, the days of the week, or the months of the year."""
    seconds = (days * SECONDS_IN_A_DAY).round().astype(np.int64)
    if cycle == "day":
        labels = [f"{hour:02d}:00" for hour in range(24)]
        places = seconds // 3600
    elif cycle == "week":
        labels = list(calendar.day_name)
        places = seconds // SECONDS_IN_A_DAY + calendar.weekday(1970, 1, 1)
    else:
        labels = list(calendar.month_name)[1:]
        places = seconds.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)
    places = np.where(is_known, places % len(labels), -1)
    points = [_Point(label, np.flatnonzero(places == place)) for place, label in enumerate(labels)]
    return [point for point in points if len(point.donors)]


@dataclass(frozen=True)
class _Setter:
    """Sets a part to a value, and with it the parts that repeat it."""

    part: Part
    repeats: list[Part]
    training_rows: np.ndarray

    def __call__(self, rows: np.ndarray, points: list[_Point]) -> np.ndarray:
        """Gives a copy of the rows for each point, one after another."""
        moved = [feature for part in (self.part, *self.repeats) for feature in part.features]
        copies = np.tile(rows, (len(points), 1, 1))
        for copy, point in zip(copies, points, strict=True):
            donors = np.resize(derive(0, "effects").permutation(point.donors), len(rows))
            copy[:, moved] = self.training_rows[donors][:, moved]
            if point.number is not None:
                copy[:, self.part.features] = point.number
        return copies.reshape(-1, rows.shape[1])


def _curves(
    model: DrawnModel, rows: np.ndarray, count: int, setter: _Setter, points: list[_Point]
) -> np.ndarray:
    """Gives each draw's mean prediction, as `[draws, points, outcomes]`, from `count` rows."""

    def predictions(rows: np.ndarray, points: list[_Point], draws: int) -> np.ndarray:
        means = model.means(setter(rows, points), draws)
        return means.reshape(len(means), len(points), len(rows), -1)

    if len(rows) <= count:
        return predictions(rows, points, len(model)).mean(2)
    places = np.unique(np.linspace(0, len(points) - 1, _PILOT_VALUES).round().astype(int))
    pilot = predictions(rows, [points[place] for place in places], _PILOT_DRAWS).mean(0)
    chosen = _representatives(np.nan_to_num(pilot, posinf=0, neginf=0), count)
    return _as_of_all_rows(predictions(rows[chosen], points, len(model)), len(rows))


@np.errstate(all="ignore")  # A curve that all draws share has no spread to be corrected.
def _as_of_all_rows(by_row: np.ndarray, population: int) -> np.ndarray:
    """Averages `[draws, points, rows, outcomes]` over a sample of so many rows.

    Each row's own uncertainty averages out less over a sample than over all rows, which would widen
    the band. So the curves are drawn together by as much as the sampling adds to their variance.
    """
    curves, deviations = by_row.mean(2), by_row - by_row.mean(0)
    added = deviations.var(2, ddof=1).mean(0) * (1 / by_row.shape[2] - 1 / population)
    # Where little would be left, the difference is mostly noise, so the band stays wider.
    kept = np.fmax(1 - added / curves.var(0), _LEAST_KEPT_VARIANCE)
    return curves.mean(0) + np.sqrt(kept) * (curves - curves.mean(0))


def _representatives(pilot: np.ndarray, count: int) -> np.ndarray:
    """Chooses so many rows, whose mean of `pilot[points, rows, outcomes]` is that of all rows.

    The mean of as many rows at random would often be off by more than the width of the band.
    """
    centred = pilot - pilot.mean(1, keepdims=True)
    spreads = centred.std((0, 1))
    by_row = np.hstack(list(centred / np.where(spreads > 0, spreads, 1)))
    # They start evenly spread from low to high predictions, so that they stay of all kinds.
    middles = (2 * np.arange(count) + 1) * len(by_row) // (2 * count)
    chosen = np.argsort(centred[..., 0].mean(0), kind="stable")[middles]
    for place in range(count):
        others = np.delete(chosen, place)
        misses = np.square(by_row[others].sum(0) + by_row).sum(1)
        misses[others] = np.inf
        # A row is replaced only for a real gain, and not by a tie between equal rows.
        if misses.min() < misses[chosen[place]]:
            chosen[place] = misses.argmin()
    return chosen


def _rows_of(
    part: Part,
    repeats: list[Part],
    points: list[_Point],
    curves: np.ndarray,
    outcomes: list[dict[str, str]],
    probability: float,
) -> list[dict[str, Any]]:
    means = curves.mean(0).tolist()
    levels = (1 - probability) / 2, (1 + probability) / 2
    # A single draw has no band.
    band = (
        np.quantile(curves, levels, axis=0)
        if len(curves) > 1
        else np.full((2, *curves[0].shape), "")
    )
    lower, upper = band.tolist()
    moves_with = BETWEEN_COLUMNS.join(dict.fromkeys(other.column.name for other in repeats))
    return [
        {
            "column": part.column.name,
            "value": point.label,
            **outcome,
            "mean": means[place][index],
            "lower": lower[place][index],
            "upper": upper[place][index],
            "kind": part.kind,
            "moves_with": moves_with,
        }
        for index, outcome in enumerate(outcomes)
        for place, point in enumerate(points)
    ]
