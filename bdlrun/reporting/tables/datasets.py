"""Which comparisons are folds of one dataset, and what that dataset is called."""

from collections.abc import Sequence
from typing import Any

from bdlrun.reporting.tables.comparison import Comparison
from bdlrun.reporting.tables.settings import (
    Settings,
    assignments,
    data_title,
    grouped,
    stored_settings,
    telling_keys,
    varies,
)
from bdlrun.runs.identity import CIRCUMSTANCES, problem_part
from bdlrun.runs.result import Result
from bdlrun.settings.dataset import OWN_KINDS, fold_count

# A fold is one of the published splits, or a random one.
_FOLD_KEYS = ("dataset.fold", "dataset.seed")
# These digests follow from the fold's rows, so they differ from fold to fold.
_DIGESTS = ("data", "model_digest", "learned", "reference")
# This digest of a user's network does not depend on the rows.
_NETWORK = "model.network"
# The groups of settings that make each kind of our own reference.
_REFERENCE_GROUPS = {"hmc": ("reference_hmc",), "checked": ("reference_hmc", "reference_checked")}


def datasets_of(comparisons: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    """Gives the folds of each dataset, under a name that tells it from the others."""
    described = [(_shared_by_folds(comparison), comparison) for comparison in comparisons]
    datasets = [
        (data_title(folds[0].runs[0].record, with_fold=False), group[0][0], folds)
        for group in grouped(described, lambda pair: pair[0])
        for folds in _unmixed([comparison for _, comparison in group])
    ]
    names = []
    for title, settings, _ in datasets:
        namesakes = [other for other_title, other, _ in datasets if other_title == title]
        names.append(", ".join([title, *assignments(settings, _naming_keys(settings, namesakes))]))
    return {
        name if names.count(name) == 1 else f"{name} ({number})": folds
        for number, (name, (_, _, folds)) in enumerate(zip(names, datasets, strict=True), 1)
    }


def expected_folds(folds: list[Comparison]) -> int:
    """Counts the folds that any method has. Some published splits of a UCI set stand for all."""
    identities = [_identity(fold) for fold in folds]
    count, first = len({identity["data"] for identity in identities}), identities[0]
    if first["dataset.kind"] == "uci" and varies(identities, "dataset.fold"):
        return max(count, fold_count(first["dataset.name"], first["dataset.split"]))
    return count


def _identity(comparison: Comparison) -> Settings:
    return comparison.runs[0].record["identity"]


def _shared_by_folds(comparison: Comparison) -> Settings:
    """Gives all that two comparisons must have in common to be folds of one dataset."""
    run = max(comparison.runs, key=lambda run: run.record["format_version"])
    record, problem = run.record, problem_part(_identity(comparison))
    shared = {key: value for key, value in problem.items() if key not in _FOLD_KEYS + _DIGESTS}
    if problem["dataset.kind"] in OWN_KINDS:
        if files := record.get("data_files"):
            shared["files"] = [file["sha256"][:8] for file in files]
        else:
            shared["data"] = record.get("source_digest") or problem["data"]
    if network := record.get("network"):
        shared[_NETWORK] = network
    shared["reference.kind"] = record.get("reference")
    if any(run.is_scored_by_samples for run in comparison.runs):
        shared["distances"] = "samples"
    return _outside_the_identity(run) | shared


def _outside_the_identity(run: Result) -> Settings:
    """Gives the settings that count only through digests, which differ between folds anyway."""
    kind = str(run.record["identity"].get("reference")).partition(":")[0]
    groups = _REFERENCE_GROUPS.get(kind, ())
    settings = {
        key: value
        for key, value in stored_settings(run).items()
        if key.partition(".")[0] in ("dataset", *groups) and key not in _FOLD_KEYS + CIRCUMSTANCES
    }
    if groups:
        return {"reference_temperature": run.record.get("reference_temperature")} | settings
    return settings


def _naming_keys(settings: Settings, namesakes: list[Settings]) -> list[str]:
    """Lists the keys that tell a dataset from its namesakes. The network's digest comes last."""
    keys = telling_keys(settings, namesakes)
    plain = [key for key in keys if key != _NETWORK]
    alike = [other for other in namesakes if all(other.get(key) == settings[key] for key in plain)]
    return keys if len(alike) > 1 else plain


def _unmixed(comparisons: list[Comparison]) -> list[list[Comparison]]:
    """Splits a dataset in which a fold occurs twice: its data, network or reference has changed."""

    def values(keys: Sequence[str], comparison: Comparison) -> list[Any]:
        return [_identity(comparison).get(key) for key in keys]

    if len(grouped(comparisons, lambda fold: values(_FOLD_KEYS, fold))) == len(comparisons):
        return [comparisons]
    return grouped(comparisons, lambda fold: values(_DIGESTS, fold))
