"""Datasets by methods, as papers print them: means over folds and seeds."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from bdlrun.checks import flatten
from bdlrun.core.wording import counted
from bdlrun.errors import UsageError
from bdlrun.reporting.tables.comparison import Comparison, Row
from bdlrun.reporting.tables.datasets import datasets_of, expected_folds
from bdlrun.reporting.tables.ranking import Contender
from bdlrun.reporting.tables.settings import (
    Settings,
    assignments,
    grouped,
    is_further_set,
    method_name,
    setting_text,
    varies,
    varying_keys,
)
from bdlrun.runs.identity import problem_part

_HEADLINES = (
    "teacher_kl",
    "joint_kl",
    "val_nll",
    "total_variation",
    "agreement",
    "w1",
    "accuracy",
    "rmse",
    "nll",
    "coverage",
)


@dataclass(kw_only=True)
class Entry(Contender):
    """The runs of one method on one dataset. Its settings leave out the problem's."""

    dataset: str
    # The heading of its column.
    name: str
    expected_folds: int

    @property
    def count(self) -> str:
        folds, runs = len(self.folds), len(self.distinct_runs)
        if folds < self.expected_folds:
            return f"{folds} of {self.expected_folds} folds"
        if folds == 1:
            return "pooled" if self.runs[0].is_pool else counted(runs, "seed")
        return f"{folds} folds, {runs} runs" if runs > folds else f"{folds} folds"


@dataclass(frozen=True)
class Summary:
    entries: list[Entry]

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(entry.name for entry in self.entries))

    @property
    def by_dataset(self) -> list[list[Entry]]:
        return grouped(self.entries, lambda entry: entry.dataset)

    @property
    def metrics(self) -> list[str]:
        return [name for name in _HEADLINES if any(name in e.estimates for e in self.entries)]

    @property
    def has_folds(self) -> bool:
        return any(len(entry.folds) > 1 for entry in self.entries)


def summarise(comparisons: Sequence[Comparison]) -> Summary:
    datasets = datasets_of([each for each in comparisons if not each.spans_problems])
    lines = [list(_contenders(folds)) for folds in datasets.values()]
    keys = _naming_keys([[each.settings for each in line] for line in lines])
    return Summary(
        [
            Entry(
                each.settings,
                each.runs,
                each.has_lost_seeds,
                dataset=dataset,
                name=" ".join([each.method, *assignments(each.settings, keys[each.method])]),
                expected_folds=expected_folds(folds),
            )
            for (dataset, folds), line in zip(datasets.items(), lines, strict=True)
            for each in line
        ]
    )


def _contenders(folds: list[Comparison]) -> Iterator[Contender]:
    """Further test sets change no draws, so they part runs only where a name stands for two."""
    for rows in grouped((row for fold in folds for row in fold.rows), _method_of):
        scored = list(zip(rows, _further_sets(rows), strict=True))
        is_mixed = bool(_clashing_keys([sets for _, sets in scored]))
        for part in grouped(scored, lambda pair: pair[1]) if is_mixed else [scored]:
            yield Contender(
                _method_of(rows[0]) | {key: name for _, sets in part for key, name in sets.items()},
                [run for row, _ in part for run in row.runs],
                any(row.has_lost_seeds for row, _ in part),
            )


def _method_of(row: Row) -> Settings:
    problem = problem_part(row.settings)
    return {k: v for k, v in row.settings.items() if k not in problem and not is_further_set(k)}


def _further_sets(rows: list[Row]) -> list[Settings]:
    """Each row's, by their paths, since a set is prepared anew for each fold.

    A file that changed between two runs of one fold goes by its digest.
    """
    found = [
        (number, key, _path_of(row, key), row.settings["data"], digest)
        for number, row in enumerate(rows)
        for key, digest in row.settings.items()
        if is_further_set(key) and digest
    ]
    changed = {
        same[0][2]
        for same in grouped(found, lambda each: each[1:4])
        if len({digest for *_, digest in same}) > 1
    }
    sets: list[Settings] = [{} for _ in rows]
    for number, key, path, _, digest in found:
        sets[number][key] = setting_text(digest) if path is None or path in changed else path
    return sets


def _path_of(row: Row, key: str) -> Any:
    with suppress(UsageError):  # a table needs no more than the record and the metrics
        return dict(flatten(row.runs[0].settings)).get(key)
    return None


def _clashing_keys(group: Sequence[Settings]) -> list[str]:
    """Those with two values, as against those that some merely lack."""
    return [k for k in varying_keys(group) if varies([each for each in group if k in each], k)]


def _naming_keys(lines: list[list[Settings]]) -> dict[str, list[str]]:
    """For each method, the keys in its columns' headings. They are the same for all datasets."""
    keys = {}
    for kin in grouped((each for line in lines for each in line), method_name):
        kind = method_name(kin[0])
        named = {key for key in ("method.module", "method_version") if varies(kin, key)}
        for line in lines:
            named |= set(varying_keys([each for each in line if method_name(each) == kind]))
            named |= {key for key in _clashing_keys(line) if not key.startswith("method")}
            named |= {key for key in ("pool of seeds", "continued at") if varies(line, key)}
        named.discard("method_code")
        files = grouped(kin, lambda each: each.get("method.module"))
        if any(varies(same, "method_code") for same in files):
            named.add("method_code")
        keys[kind] = [key for key in dict.fromkeys(k for each in kin for k in each) if key in named]
    return keys
