"""Runs side by side: which of them form a row, which settings are shown, and which row is best."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from bdlrun.errors import UsageError
from bdlrun.reporting.titles import data_title
from bdlrun.runs.identity import problem_part, settings_identity
from bdlrun.runs.result import Result
from bdlrun.settings.checks import flatten
from bdlrun.settings.dataset import OWN_KINDS
from bdlrun.settings.schemas import group_from
from bdlrun.support.estimates import Estimate, leaders
from bdlrun.support.wording import is_valid_sampler

Settings = dict[str, Any]

DISTANCES = ("total_variation", "w1")
# The first that the runs have. The last is a score on test labels, so only `compare` ranks by it.
RANKED_BY = ("val_nll", *DISTANCES, "nll")
_HIGHER_IS_BETTER = ("val_accuracy", "accuracy", "agreement", "ood_auroc")
_VALIDATION = ("val_nll", "val_accuracy", "val_rmse")
_ON_REFERENCE = ("agreement", "total_variation", "w1", "w2")
_ON_TEST_LABELS = ("accuracy", "rmse", "nll", "ece", "coverage", "ood_auroc")
_NAMING_KEYS = ("dataset.name", "dataset.split", "dataset.fold", "dataset.target")
# Seeds are averaged. The others change no score in the table, or are shown in another form.
_NOT_SETTINGS = (
    *("seed", "posterior.max_bytes", "evaluation.chain_lengths"),
    *("reference", "continued_from", "pooled_from"),
)


@dataclass
class Row:
    """Runs that differ in nothing but their seed."""

    settings: Settings
    runs: list[Result] = field(default_factory=list)

    @property
    def method(self) -> str:
        return self.settings["method.kind"]

    def shown(self, key: str) -> str:
        """An identity leaves out the newer settings that are at their defaults."""
        known = self.settings if key in self.settings else self._with_defaults
        return setting_text(known[key]) if key in known else ""

    @cached_property
    def _with_defaults(self) -> Settings:
        with suppress(UsageError):  # a table needs no more than the record and the metrics
            return settings_identity(self.runs[0].config)
        return {}

    @property
    def is_valid(self) -> bool:
        return all(is_valid_sampler(run.metrics) for run in self.runs)

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """A score that was not finite is not stored, and a mean without it would flatter."""
        names = [n for n in self.runs[0].metrics if all(n in run.metrics for run in self.runs)]
        return {name: Estimate.of([run.metrics[name] for run in self.runs]) for name in names}


@dataclass(frozen=True)
class Comparison:
    title: str
    rows: list[Row]
    setting_columns: list[str]
    metric_columns: list[str]
    ranked_by: str | None
    # For each marked metric, the position of its best row, and of any that tie with it.
    leading: dict[str, list[int]]
    # Pairs of a run that is not counted and the run that it repeats.
    repeats: list[tuple[Result, Result]]
    # Whether its rows are different problems on the same data, which no one reference fits.
    spans_problems: bool = False

    @property
    def runs(self) -> list[Result]:
        return [run for row in self.rows for run in row.runs]

    @property
    def best(self) -> dict[str, list[int]]:
        return {name: rows if len(rows) == 1 else [] for name, rows in self.leading.items()}

    @property
    def tied(self) -> dict[str, list[int]]:
        return {name: rows if len(rows) > 1 else [] for name, rows in self.leading.items()}

    @property
    def distance(self) -> str | None:
        return next((name for name in DISTANCES if name in self.metric_columns), None)


def compare(results: Sequence[Result], at_one_budget: bool = False) -> list[Comparison]:
    """A table for each problem and reference, then the validation rankings across problems.

    Runs `at_one_budget` are ranked by their test NLL if there is nothing else, and the settings in
    which only their methods differ get no column.
    """
    results = sorted(results, key=lambda run: _order(settings_of(run).values()))
    groups = grouped(
        results, lambda run: (_problem_of(run), run.record["identity"].get("reference"))
    )
    titles = _titles([group[0] for group in groups])
    comparisons = [
        _comparison(title, group, at_one_budget=at_one_budget)
        for title, group in zip(titles, groups, strict=True)
    ]
    validated = [run for run in results if "val_nll" in run.metrics]
    for group in grouped(validated, lambda run: run.record["identity"]["data"]):
        if len(grouped(group, _problem_of)) > 1:
            title = f"{group[0].record['dataset']}: all models and priors on the same data"
            comparisons.append(_comparison(title, group, spans_problems=True))
    return comparisons


def unusual_settings(row: Row) -> Settings:
    """The method's settings that are not its built-in defaults."""
    try:
        defaults = dict(flatten(asdict(group_from("method", {"kind": row.method})), "method."))
    except UsageError:  # a user's own method has no complete defaults
        defaults = {"method.kind": row.method}
    own = {key: value for key, value in row.settings.items() if key.startswith("method.")}
    return {key: value for key, value in own.items() if value != defaults.get(key)}


def setting_text(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    is_digest = len(value) == 64 and set(value) <= set("0123456789abcdef")
    return value[:8] if is_digest else value


def _comparison(
    title: str, runs: list[Result], spans_problems: bool = False, at_one_budget: bool = False
) -> Comparison:
    rows, repeats = _rows(runs)
    names = (*_VALIDATION, *(() if spans_problems else _ON_REFERENCE), *_ON_TEST_LABELS)
    scores = [name for name in names if any(name in run.metrics for run in runs)]
    ranked_by = next(
        (name for name in RANKED_BY[: None if at_one_budget else -1] if name in scores), None
    )

    def rank(row: Row) -> tuple[bool, float]:
        estimate = row.estimates.get(ranked_by or "")
        return not row.is_valid, estimate.mean if estimate else math.inf

    rows.sort(key=rank)
    scores.sort(key=lambda name: at_one_budget and name != ranked_by)
    # Marking test scores beside validation scores would invite choosing by them.
    marked = [name for name in scores if ranked_by != "val_nll" or name not in _ON_TEST_LABELS]
    return Comparison(
        title=title,
        rows=rows,
        setting_columns=_setting_columns(rows, at_one_budget),
        metric_columns=[
            *scores,
            *["draws"] * (not at_one_budget),
            *["passes"] * any("passes" in r.metrics for r in runs),
            "seconds",
        ],
        ranked_by=ranked_by,
        leading={name: _leading_rows(rows, name) for name in marked if name != "coverage"},
        repeats=[] if spans_problems else repeats,
        spans_problems=spans_problems,
    )


def _rows(runs: list[Result]) -> tuple[list[Row], list[tuple[Result, Result]]]:
    rows, repeats = [], []
    for group in grouped(runs, lambda run: (settings_of(run), _members(run))):
        by_seed = grouped(sorted(group, key=lambda run: run.seeds), lambda run: run.seeds)
        rows.append(Row(settings_of(group[0]), [same[0] for same in by_seed]))
        repeats += [(repeat, same[0]) for same in by_seed for repeat in same[1:]]
    return rows, repeats


def settings_of(run: Result) -> Settings:
    settings = {k: v for k, v in run.record["identity"].items() if k not in _NOT_SETTINGS}
    if run.is_pool:
        settings["pool of seeds"] = run.seeds
    if run.record.get("continued_at"):
        settings["continued at"] = run.record["continued_at"]
    return settings


def _members(run: Result) -> list[str] | None:
    return run.record["identity"].get("pooled_from")


def _problem_of(run: Result) -> Settings:
    return problem_part(run.record["identity"])


def _titles(firsts: list[Result]) -> list[str]:
    """Each names the settings that tell its problem from the others on the same dataset."""
    problems = [_problem_of(run) for run in firsts]
    titles = []
    for run, problem in zip(firsts, problems, strict=True):
        kin = [other for other in problems if other["dataset.kind"] == problem["dataset.kind"]]
        keys = [k for k in problem if k in _NAMING_KEYS or varies(kin, k)]
        keys = [key for key in keys if key not in ("data", "model.kind")]
        twins = [other for other in kin if other | {"data": ""} == problem | {"data": ""}]
        keys += ["data"] if varies(twins, "data") else []
        words = [run.record["dataset"], problem["model.kind"]]
        if run.record["dataset"] in OWN_KINDS and run.record.get("data_files"):
            words[0] += f" {data_title(run.record)}"
        words += [f"{key}={setting_text(problem[key])}" for key in keys]
        reference = run.record.get("reference")
        titles.append(", ".join([*words, f"against {reference}" if reference else "no reference"]))
    return [
        f"{title} ({run.record['identity']['reference'].rpartition(':')[2][:8]})"
        if titles.count(title) > 1 and run.record.get("reference")
        else title
        for title, run in zip(titles, firsts, strict=True)
    ]


def _setting_columns(rows: list[Row], at_one_budget: bool) -> list[str]:
    """Not those in which methods differ merely by their defaults or by having other keys."""
    everyone = [row.settings for row in rows]
    by_method = [[row.settings for row in same] for same in grouped(rows, lambda row: row.method)]
    unusual = {key for row in rows for key in unusual_settings(row) if not at_one_budget}

    def is_shown(key: str) -> bool:
        if any(varies(same, key) for same in by_method):
            return True
        if key.startswith("method."):
            return key in unusual and varies([each for each in everyone if key in each], key)
        return not key.startswith("method_") and varies(everyone, key)

    keys = dict.fromkeys(key for settings in everyone for key in settings)
    return ["method.kind", *(key for key in keys if key != "method.kind" and is_shown(key))]


def leading(estimates: Mapping[int, tuple[Estimate, Sequence[Result]]], name: str) -> list[int]:
    """Those that are not clearly behind the best, given the errors of seeds and reference."""
    sign = -1 if name in _HIGHER_IS_BETTER else 1
    losses = {key: sign * estimate.mean for key, (estimate, _) in estimates.items()}
    errors = {
        key: math.hypot(estimate.standard_error or 0, _error_from_reference(runs, name))
        for key, (estimate, runs) in estimates.items()
    }
    return leaders(losses, errors) if len(estimates) > 1 else []


def _error_from_reference(runs: Sequence[Result], name: str) -> float:
    """All seeds share it. A reference that failed its checks may be off by its whole error."""

    def of(metrics: dict[str, float]) -> float:
        is_doubted = name in DISTANCES and metrics.get("reference_trusted") == 0
        return max(metrics.get(f"{name}_mcse", 0), metrics["reference_error"] if is_doubted else 0)

    return statistics.fmean(of(run.metrics) for run in runs)


def _leading_rows(rows: list[Row], name: str) -> list[int]:
    valid = {i: row for i, row in enumerate(rows) if row.is_valid and name in row.estimates}
    found = leading({i: (row.estimates[name], row.runs) for i, row in valid.items()}, name)
    return found or list(valid) * (len(rows) > 1)


def varies(group: list[Settings], key: str) -> bool:
    return any(settings.get(key) != group[0].get(key) for settings in group)


def grouped(items: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[json.dumps(key(item), sort_keys=True)].append(item)
    return list(groups.values())


def _order(values: Iterable[Any]) -> list[tuple[float, str]]:
    """Numbers by size, and anything else by its text."""
    return [(v, "") if isinstance(v, int | float) else (math.inf, str(v)) for v in values]
