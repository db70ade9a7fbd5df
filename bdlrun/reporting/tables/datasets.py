"""Which tables are folds of one dataset, and what that dataset is called."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bdlrun.checks import flatten
from bdlrun.errors import UsageError
from bdlrun.reporting.tables.comparison import Comparison
from bdlrun.reporting.tables.settings import Settings, assignments, grouped, telling_keys, varies
from bdlrun.reporting.titles import data_title
from bdlrun.runs.identity import CIRCUMSTANCES, problem_part
from bdlrun.runs.result import Result
from bdlrun.settings.dataset import OWN_KINDS, fold_count

# A fold is one of the published splits, or a random one.
_FOLD_KEYS = ("dataset.fold", "dataset.seed")
# These follow from the fold's rows.
_DIGESTS = ("data", "model_digest", "learned", "reference")
_NETWORK = "model.network"
_REFERENCE_GROUPS = {"hmc": ("reference_hmc",), "checked": ("reference_hmc", "reference_checked")}


def datasets_of(tables: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    """The folds of each dataset, under a name that tells it from the others."""
    datasets = [part for same in grouped(tables, _dataset_of) for part in _unmixed(same)]
    settings = [_dataset_of(folds[0]) for folds in datasets]
    titles = [data_title(folds[0].runs[0].record, with_fold=False) for folds in datasets]
    names = []
    for title, own in zip(titles, settings, strict=True):
        kin = [other for other, theirs in zip(settings, titles, strict=True) if theirs == title]
        names.append(", ".join([title, *assignments(own, _naming_keys(own, kin))]))
    return {
        name if names.count(name) == 1 else f"{name} ({number})": folds
        for number, (name, folds) in enumerate(zip(names, datasets, strict=True), 1)
    }


def expected_folds(folds: list[Comparison]) -> int:
    """All that any method has. Several of a benchmark's published splits stand for all of them."""
    identities = [_identity(fold) for fold in folds]
    count, first = len({each["data"] for each in identities}), identities[0]
    if first["dataset.kind"] == "uci" and varies(identities, "dataset.fold"):
        return max(count, fold_count(first["dataset.name"], first["dataset.split"]))
    return count


def _identity(table: Comparison) -> Settings:
    return table.runs[0].record["identity"]


def _dataset_of(table: Comparison) -> Settings:
    """All that its folds have in common."""
    run = max(table.runs, key=lambda run: run.record["format_version"])
    record, problem = run.record, problem_part(_identity(table))
    own = {key: value for key, value in problem.items() if key not in (*_FOLD_KEYS, *_DIGESTS)}
    if problem["dataset.kind"] in OWN_KINDS:
        files = [file["sha256"][:8] for file in record.get("data_files", [])]
        own |= (
            {"files": files} if files else {"data": record.get("source_digest") or problem["data"]}
        )
    if network := record.get("network") or record.get("model_code"):  # format 2 has the latter
        own[_NETWORK] = network
    return _outside_the_identity(run) | own | {"reference.kind": record.get("reference")}


def _outside_the_identity(run: Result) -> Settings:
    """Settings that count only through digests, which differ from fold to fold in any case."""
    kind = str(run.record["identity"].get("reference")).partition(":")[0]
    groups = _REFERENCE_GROUPS.get(kind, ())
    found = {"reference_hmc.version": run.record.get("hmc_version")} if groups else {}
    found |= {"reference_temperature": run.record.get("reference_temperature", 1)} if groups else {}
    with suppress(UsageError):  # a table needs no more than the record and the metrics
        found |= flatten({k: v for k, v in run.settings.items() if k in ("dataset", *groups)})
    return {key: value for key, value in found.items() if key not in (*_FOLD_KEYS, *CIRCUMSTANCES)}


def _naming_keys(own: Settings, kin: list[Settings]) -> list[str]:
    """The network's digest is a last resort."""
    keys = telling_keys(own, kin)
    plain = [key for key in keys if key != _NETWORK]
    alike = [other for other in kin if all(other.get(key) == own[key] for key in plain)]
    return keys if len(alike) > 1 else plain


def _unmixed(tables: list[Comparison]) -> list[list[Comparison]]:
    """Tables of one fold differ in their data, network or reference, and so do not go together."""

    def values(keys: Sequence[str], table: Comparison) -> list[Any]:
        return [_identity(table).get(key) for key in keys]

    if len(grouped(tables, lambda table: values(_FOLD_KEYS, table))) == len(tables):
        return [tables]
    return grouped(tables, lambda table: values(_DIGESTS, table))
