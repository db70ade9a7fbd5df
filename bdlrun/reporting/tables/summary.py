"""Datasets by methods, as papers print them: means over folds and seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bdlrun.reporting.tables.comparison import (
    Settings,
    grouped,
    leading,
    setting_text,
    settings_of,
    varies,
)
from bdlrun.reporting.titles import data_title
from bdlrun.runs.identity import problem_part
from bdlrun.runs.result import Result
from bdlrun.settings.dataset import OWN_KINDS, fold_count
from bdlrun.support.estimates import Estimate
from bdlrun.support.wording import NOT_VALID, counted, is_valid_sampler

# A fold is one of the published splits, or a random one.
_FOLD_KEYS = ("dataset.fold", "dataset.seed")
# These follow from the fold's rows.
_DIGESTS = ("data", "model_digest")
_HEADLINES = (
    "val_nll",
    "total_variation",
    "agreement",
    "w1",
    "accuracy",
    "rmse",
    "nll",
    "coverage",
)


@dataclass
class Entry:
    """The runs of one method on one dataset."""

    dataset: str
    method: str
    runs: list[Result]
    expected_folds: int

    @cached_property
    def folds(self) -> list[list[Result]]:
        return grouped(self.runs, _fold_of)

    @property
    def is_whole(self) -> bool:
        return len(self.folds) == self.expected_folds

    @property
    def count(self) -> str:
        if not self.is_whole:
            return f"{len(self.folds)} of {self.expected_folds} folds"
        if len(self.folds) == 1:
            return counted(len(self.runs), "seed")
        has_seeds = len(self.runs) > len(self.folds)
        return f"{len(self.folds)} folds" + f", {len(self.runs)} runs" * has_seeds

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """The seeds of a fold share its rows, so they are averaged first."""
        units = self.folds if len(self.folds) > 1 else [[run] for run in self.runs]
        names = [n for n in self.runs[0].metrics if all(n in run.metrics for run in self.runs)]
        return {
            name: Estimate.of([statistics.fmean(r.metrics[name] for r in unit) for unit in units])
            for name in names
        }


@dataclass(frozen=True)
class Summary:
    entries: list[Entry]

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(entry.method for entry in self.entries))

    @property
    def by_dataset(self) -> list[list[Entry]]:
        return grouped(self.entries, lambda entry: entry.dataset)

    @property
    def metrics(self) -> list[str]:
        return [name for name in _HEADLINES if any(name in e.estimates for e in self.entries)]

    @property
    def has_folds(self) -> bool:
        return any(len(entry.folds) > 1 for entry in self.entries)


def summarise(runs: Sequence[Result]) -> Summary:
    datasets = [part for group in grouped(runs, _dataset_of) for part in _by_network(group)]
    firsts = [_dataset_of(group[0]) for group in datasets]
    titles = [data_title(group[0].record, with_fold=False) for group in datasets]
    names = []
    for title, own in zip(titles, firsts, strict=True):
        kin = [other for other, theirs in zip(firsts, titles, strict=True) if theirs == title]
        names.append(", ".join([title, *_telling_apart(own, kin)]))
    entries = []
    for number, (name, group) in enumerate(zip(names, datasets, strict=True), 1):
        methods, expected = grouped(group, _method_of), _expected_folds(group)
        kinds = grouped((_method_of(same[0]) for same in methods), lambda s: s["method.kind"])
        for same in methods:
            own = _method_of(same[0])
            kin = next(kind for kind in kinds if own in kind)
            words = [own["method.kind"], *_telling_apart(own, kin)]
            words += [] if is_valid_sampler(same[0].metrics) else [f"({NOT_VALID})"]
            title = name if names.count(name) == 1 else f"{name} ({number})"
            entries.append(Entry(title, " ".join(words).replace("method.", ""), same, expected))
    return Summary(entries)


def leading_entries(entries: list[Entry], name: str) -> list[int]:
    """Within a dataset. Means over different folds cannot be ranked."""
    has_validation = any("val_nll" in entry.estimates for entry in entries)
    is_unmarked = name == "coverage" or (has_validation and name in ("accuracy", "rmse", "nll"))
    scored = {
        position: entry
        for position, entry in enumerate(entries)
        if name in entry.estimates and is_valid_sampler(entry.runs[0].metrics)
    }
    folds = {frozenset(_fold_of(run) for run in entry.runs) for entry in scored.values()}
    if is_unmarked or len(folds) > 1:
        return []
    return leading({key: (e.estimates[name], e.runs) for key, e in scored.items()}, name)


def _fold_of(run: Result) -> tuple[Any, ...]:
    return tuple(run.record["identity"].get(key) for key in _FOLD_KEYS)


def _dataset_of(run: Result) -> Settings:
    record = run.record
    problem = problem_part(record["identity"])
    own = {key: value for key, value in problem.items() if key not in (*_FOLD_KEYS, *_DIGESTS)}
    if problem["dataset.kind"] in ("table", "arrays"):
        own["files"] = [file["sha256"][:8] for file in record.get("data_files", [])]
    if problem["dataset.kind"] in OWN_KINDS and not own.get("files"):
        own["data"] = problem["data"]  # nothing else tells two such datasets apart
    return own | {"model_code": record.get("model_code"), "reference": record.get("reference")}


def _by_network(runs: list[Result]) -> list[list[Result]]:
    """Runs of one fold that differ in their data, network or reference do not belong together."""

    def digests(run: Result) -> list[Any]:
        return [run.record["identity"].get(key) for key in (*_DIGESTS, "reference")]

    is_mixed = any(len(grouped(fold, digests)) > 1 for fold in grouped(runs, _fold_of))
    return grouped(runs, digests) if is_mixed else [runs]


def _method_of(run: Result) -> Settings:
    problem = problem_part(run.record["identity"])
    own = settings_of(run).items()
    return {k: v for k, v in own if k not in problem and not k.startswith("shifts.")}


def _telling_apart(own: Settings, kin: list[Settings]) -> list[str]:
    return [f"{key}={setting_text(value)}" for key, value in own.items() if varies(kin, key)]


def _expected_folds(runs: list[Result]) -> int:
    """All that any method has. Several of a benchmark's published splits stand for all of them."""
    identities = [run.record["identity"] for run in runs]
    count, first = len(grouped(runs, _fold_of)), identities[0]
    if first["dataset.kind"] == "uci" and varies(identities, "dataset.fold"):
        return max(count, fold_count(first["dataset.name"], first["dataset.split"]))
    return count
