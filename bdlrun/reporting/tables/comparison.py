"""Runs side by side: which of them form a row, which settings are shown, and which row is best."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from bdlrun.metrics.resolution import main_distance
from bdlrun.reporting.tables.ranking import BY_TEACHER, ON_TEST_LABELS, Contender, Marks, marks_for
from bdlrun.reporting.tables.settings import (
    Settings,
    assignments,
    grouped,
    setting_text,
    settings_of,
    telling_keys,
    unusual_settings,
    varies,
)
from bdlrun.reporting.titles import data_title
from bdlrun.runs.identity import problem_part
from bdlrun.runs.result import Result
from bdlrun.settings.dataset import OWN_KINDS

# The first that the runs have. The last is a score on test labels, so only `compare` ranks by it.
RANKED_BY = ("teacher_kl", "val_nll", "w1", "total_variation", "nll")
_VALIDATION = ("val_nll", "val_accuracy", "val_rmse")
_ON_REFERENCE = ("agreement", "total_variation", "w1", "w2")
_NAMING_KEYS = ("dataset.name", "dataset.split", "dataset.fold", "dataset.target")


class Row(Contender):
    """Runs that differ in nothing but their seed."""

    def shown(self, key: str) -> str:
        return setting_text(self.settings[key]) if key in self.settings else ""


@dataclass(frozen=True)
class Comparison:
    title: str
    rows: list[Row]
    setting_columns: list[str]
    metric_columns: list[str]
    ranked_by: str | None
    # By score.
    marks: dict[str, Marks]
    # Pairs of a run that is not counted and the run that it repeats.
    repeats: list[tuple[Result, Result]]
    # Whether its rows are different problems on the same data, which no one reference fits.
    spans_problems: bool = False

    @property
    def runs(self) -> list[Result]:
        return [run for row in self.rows for run in row.runs]

    @property
    def best(self) -> dict[str, list[int]]:
        return {name: marks.best for name, marks in self.marks.items() if marks.best}

    @property
    def tied(self) -> dict[str, list[int]]:
        return {name: marks.tied for name, marks in self.marks.items() if marks.tied}

    @property
    def row_names(self) -> list[str]:
        """The method, with the settings that tell two rows of it apart."""

        def name(row: Row) -> str:
            kin = [other.settings for other in self.rows if other.method == row.method]
            keys = [key for key in self.setting_columns if varies(kin, key)]
            return " ".join([row.method, *assignments(row.settings, keys)])

        return [name(row) for row in self.rows]

    @property
    def distance(self) -> str | None:
        return main_distance(self.metric_columns)


def compare(
    results: Sequence[Result], at_one_budget: bool = False, failed: Collection[str] = ()
) -> list[Comparison]:
    """A table for each problem and reference, then the validation rankings across problems.

    Runs `at_one_budget` are ranked by their test NLL if there is nothing else, and the settings in
    which only their methods differ get no column. `failed` names the methods of which a run failed.
    """
    results = sorted(results, key=lambda run: _order(settings_of(run).values()))
    groups = grouped(
        results, lambda run: (_problem_of(run), run.record["identity"].get("reference"))
    )
    titles = _titles([group[0] for group in groups])
    comparisons = [
        _comparison(title, group, failed, at_one_budget=at_one_budget)
        for title, group in zip(titles, groups, strict=True)
    ]
    validated = [run for run in results if "val_nll" in run.metrics]
    for group in grouped(validated, lambda run: run.record["identity"]["data"]):
        if len(grouped(group, _problem_of)) > 1:
            title = f"{group[0].record['dataset']}: all models and priors on the same data"
            comparisons.append(_comparison(title, group, failed, spans_problems=True))
    return comparisons


def _comparison(
    title: str,
    runs: list[Result],
    failed: Collection[str],
    spans_problems: bool = False,
    at_one_budget: bool = False,
) -> Comparison:
    rows, repeats = _rows(runs, failed)
    names = (
        *_VALIDATION,
        *(() if spans_problems else (*BY_TEACHER, *_ON_REFERENCE)),
        *ON_TEST_LABELS,
    )
    scores = [name for name in names if any(name in run.metrics for run in runs)]
    ranked_by = next(
        (name for name in RANKED_BY[: None if at_one_budget else -1] if name in scores), None
    )

    def rank(row: Row) -> tuple[bool, float]:
        if ranked_by and row.flaw is None and ranked_by in row.scores:
            return False, row.estimates[ranked_by].mean
        return row.flaw is not None, math.inf

    rows.sort(key=rank)
    scores.sort(key=lambda name: at_one_budget and name != ranked_by)
    costs = ["passes"] if at_one_budget else ["draws", "passes"]
    costs = [name for name in costs if any(name in run.metrics for run in runs)]
    return Comparison(
        title=title,
        rows=rows,
        setting_columns=_setting_columns(rows, at_one_budget),
        metric_columns=[*scores, *costs, "seconds"],
        ranked_by=ranked_by,
        marks={name: marks_for(rows, name) for name in scores},
        repeats=[] if spans_problems else repeats,
        spans_problems=spans_problems,
    )


def _rows(
    runs: list[Result], failed: Collection[str]
) -> tuple[list[Row], list[tuple[Result, Result]]]:
    rows, repeats = [], []
    for group in grouped(runs, lambda run: (settings_of(run), _members(run))):
        by_seed = grouped(sorted(group, key=lambda run: run.seeds), lambda run: run.seeds)
        rows.append(Row(settings_of(group[0]), [same[0] for same in by_seed]))
        repeats += [(repeat, same[0]) for same in by_seed for repeat in same[1:]]
    most_seeds = max(len(row.runs) for row in rows)
    for row in rows:
        row.has_lost_seeds = row.method in failed and len(row.runs) < most_seeds
    return rows, repeats


def _members(run: Result) -> list[str] | None:
    return run.record["identity"].get("pooled_from")


def _problem_of(run: Result) -> Settings:
    return problem_part(run.record["identity"])


def _titles(firsts: list[Result]) -> list[str]:
    """Each names the settings that tell its problem from the others on the same dataset."""
    problems = [_problem_of(run) for run in firsts]
    titles, follow_the_rows = [], {"data": "", "learned": ""}
    for run, problem in zip(firsts, problems, strict=True):
        same = ["dataset.kind", *["dataset.name"] * (problem["dataset.kind"] == "suite")]
        kin = [other for other in problems if all(other.get(k) == problem[k] for k in same)]
        named = {*_NAMING_KEYS, *telling_keys(problem, kin)} - {*follow_the_rows, "model.kind"}
        keys = [key for key in problem if key in named and key not in same]
        twins = [other for other in kin if other | follow_the_rows == problem | follow_the_rows]
        keys += [key for key in follow_the_rows if varies(twins, key)][:1]
        words = [run.record["dataset"], problem["model.kind"]]
        if run.record["dataset"] in OWN_KINDS and run.record.get("data_files"):
            words[0] += f" {data_title(run.record)}"
        words += assignments(problem, keys)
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
    unusual = {key for row in rows for key in unusual_settings(row.runs[0]) if not at_one_budget}

    def is_shown(key: str) -> bool:
        if any(varies(same, key) for same in by_method):
            return True
        if key.startswith("method."):
            return key in unusual and varies([each for each in everyone if key in each], key)
        return not key.startswith("method_") and varies(everyone, key)

    keys = dict.fromkeys(key for settings in everyone for key in settings)
    return [
        "method.kind",
        *(key for key in keys if key not in ("method.kind", "method.name") and is_shown(key)),
    ]


def _order(values: Iterable[Any]) -> list[tuple[float, str]]:
    """Numbers by size, and anything else by its text."""
    return [(v, "") if isinstance(v, int | float) else (math.inf, str(v)) for v in values]
