"""The report's tables, with every cell already text."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bdlrun.checks import flatten
from bdlrun.reporting.report import metric_meanings as meanings
from bdlrun.reporting.terminal import number, shown
from bdlrun.runs.identity import settings_identity
from bdlrun.runs.result import Result

_HEADLINE = (
    "teacher_kl",
    "total_variation",
    "agreement",
    "w1",
    "accuracy",
    "rmse",
    "coverage",
    "nll",
)
_BESIDE = {"reference_": "reference", "reference_floor_": "noise floor"}
_DETAILS = {
    "acceptance": "Acceptance by layer",
    "chains": "Chains",
    "chain_length": "Scores by chain length",
}
_DETAIL_COLUMNS_LEFT_OUT = {"note", *meanings.SCORES} - set(_HEADLINE)


@dataclass(frozen=True)
class MetricRow:
    meaning: meanings.Meaning
    value: str
    # By column: the reference's own value, or its floor.
    beside: dict[str, str]


@dataclass(frozen=True)
class MetricTable:
    title: str
    rows: list[MetricRow]

    @property
    def columns(self) -> list[str]:
        return [name for name in _BESIDE.values() if any(name in row.beside for row in self.rows)]


def headline(result: Result) -> list[MetricRow]:
    return _rows(result, (name for name in _HEADLINE if name in result.metrics))


def metric_tables(result: Result) -> dict[str, MetricTable]:
    """Every metric of the run is in one of `distances`, `scores` and `diagnostics`."""
    metrics = result.metrics
    shown_beside = {prefix + name for prefix in _BESIDE for name in metrics}
    known = [*meanings.DISTANCES, *meanings.SCORES, *meanings.DIAGNOSTICS, *meanings.COSTS]
    ordered = list(dict.fromkeys([*(name for name in known if name in metrics), *metrics]))
    ordered.sort(key=lambda name: name in meanings.COSTS)
    names = [name for name in ordered if name not in shown_beside and name != "valid_sampler"]
    names = [name for name in names if not name.endswith("_bound") or name in meanings.SCORES]
    distances = [
        n
        for n in names
        if meanings.distance_in(n.removesuffix("_mcse"))
        and "floor_" not in n
        and "reference_" not in n
    ]
    scores = [
        n
        for n in names
        if meanings.score_in(n, [*result.record.get("target_names", ()), *result.shifts])
    ]
    groups = {
        "distances": (f"Against {result.record['reference']}", distances),
        "scores": ("On the test rows", scores),
        "diagnostics": ("Diagnostics and cost", [n for n in names if n not in distances + scores]),
    }
    return {
        key: MetricTable(title, _rows(result, chosen))
        for key, (title, chosen) in groups.items()
        if chosen
    }


def _rows(result: Result, names: Iterable[str]) -> list[MetricRow]:
    metrics, settings = result.metrics, result.config.evaluation
    return [
        MetricRow(
            meanings.meaning_of(name, settings),
            shown(metrics, name),
            {col: number(metrics[p + name]) for p, col in _BESIDE.items() if p + name in metrics},
        )
        for name in names
    ]


def detail_tables(result: Result) -> dict[str, list[dict[str, str]]]:
    """The numbers behind the method's figures, by title."""
    return {
        title: [
            {
                meanings.inline_title(column): _cell(column, text)
                for column, text in row.items()
                if column not in _DETAIL_COLUMNS_LEFT_OUT
            }
            for row in rows
        ]
        for name, title in _DETAILS.items()
        if (rows := result.table(name))
    }


def _cell(column: str, text: str) -> str:
    if column != "name":
        for kind in (int, float):
            try:
                return number(kind(text))
            except ValueError:
                continue
    return text


def setting_groups(result: Result) -> dict[str, dict[str, str]]:
    """What decides the result. Folders do not, and a page that is passed on should name none."""
    values = settings_identity(result.config) | result.record["identity"]
    kind = str(values.get("reference")).partition(":")[0]
    if kind in ("hmc", "checked"):
        values |= dict(flatten(result.settings["reference_hmc"], "reference_hmc."))
        values["reference_hmc.temperature"] = result.config.temperature_of_reference
    if kind == "checked":
        values |= dict(flatten(result.settings["reference_checked"], "reference_checked."))
        for key in ("iterations", "start"):  # its rounds set these
            del values[f"reference_hmc.{key}"]
    groups: dict[str, dict[str, str]] = {}
    for key, value in values.items():
        group, dot, rest = key.partition(".")
        groups.setdefault(group if dot else "run", {})[rest if dot else key] = _setting(value)
    return groups


def _setting(value: Any) -> str:
    """As it would be typed on the command line."""
    if isinstance(value, list):
        return f"[{', '.join(map(_setting, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)
