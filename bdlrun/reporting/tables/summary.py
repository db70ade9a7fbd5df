"""Datasets by methods, as papers print them: means over folds and seeds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bdlrun.reporting.known_metrics import HEADLINE_SCORES
from bdlrun.reporting.tables.comparison import Comparison
from bdlrun.reporting.tables.datasets import datasets_of, expected_folds
from bdlrun.reporting.tables.ranking import Contender, Ranking, add_scores
from bdlrun.reporting.tables.settings import (
    Settings,
    all_keys,
    assignments,
    clashes,
    grouped,
    is_further_set,
    method_name,
    setting_text,
    stored_settings,
    varies,
)
from bdlrun.runs.identity import problem_part


@dataclass
class DatasetRanking(Ranking):
    """The methods on one dataset, over its folds. Their settings leave out the problem's."""

    expected_folds: int


Summary = list[DatasetRanking]


def summarise(comparisons: Sequence[Comparison]) -> Summary:
    datasets = datasets_of([table for table in comparisons if not table.spans_problems])
    lines = {dataset: list(_entries(folds)) for dataset, folds in datasets.items()}
    entries = [entry for line in lines.values() for entry in line]
    add_scores(entries)
    keys = _naming_keys([[entry.settings for entry in line] for line in lines.values()])
    for entry in entries:
        entry.name = " ".join([entry.method, *assignments(entry.settings, keys[entry.method])])
    metrics = [name for name in HEADLINE_SCORES if any(name in entry.scores for entry in entries)]
    return [
        DatasetRanking(dataset, lines[dataset], metrics, expected_folds(folds))
        for dataset, folds in datasets.items()
    ]


def entries_of(summary: Summary) -> list[Contender]:
    return [entry for dataset in summary for entry in dataset.contenders]


def method_names(summary: Summary) -> list[str]:
    return list(dict.fromkeys(entry.name for entry in entries_of(summary)))


def _entries(folds: list[Comparison]) -> Iterator[Contender]:
    """Joins each method's rows of all the folds.

    Further test sets change no draws, so they split a method only if one name stands for two sets.
    """
    for rows in grouped((row for fold in folds for row in fold.contenders), _method_of):
        sets_of = _further_sets(rows)
        all_sets = list(sets_of.values())
        is_mixed = any(clashes(all_sets, key) for key in all_keys(all_sets))
        for part in grouped(rows, sets_of.__getitem__) if is_mixed else [rows]:
            sets = {key: name for row in part for key, name in sets_of[row].items()}
            runs = [run for row in part for run in row.runs]
            yield Contender(_method_of(rows[0]) | sets, runs, any(r.has_lost_seeds for r in part))


def _method_of(row: Contender) -> Settings:
    problem = problem_part(row.settings)
    return {
        key: value
        for key, value in row.settings.items()
        if key not in problem and not is_further_set(key)
    }


def _further_sets(rows: list[Contender]) -> dict[Contender, Settings]:
    """Names each row's further sets by their paths, since their digests differ between folds.

    A file that changed between two runs of one fold goes by its digest.
    """
    paths, digests = {}, defaultdict(set)
    for row in rows:
        for key, digest in row.settings.items():
            if is_further_set(key) and digest:
                paths[row, key] = path = stored_settings(row.runs[0]).get(key)
                digests[key, path, row.settings["data"]].add(digest)
    changed = {path for (_, path, _), found in digests.items() if len(found) > 1}
    sets: dict[Contender, Settings] = {row: {} for row in rows}
    for (row, key), path in paths.items():
        is_named_by_path = path is not None and path not in changed
        sets[row][key] = path if is_named_by_path else setting_text(row.settings[key])
    return sets


def _naming_keys(lines: list[list[Settings]]) -> dict[str, list[str]]:
    """Chooses the keys in each method's headings. `lines` has the entries of each dataset.

    They are the same for all datasets, so that a column is one method throughout.
    """
    keys_of = {}
    for variants in grouped((settings for line in lines for settings in line), method_name):
        method = method_name(variants[0])
        named = {key for key in ("method.module", "method_version") if varies(variants, key)}
        for line in lines:
            on_dataset = [settings for settings in line if method_name(settings) == method]
            named |= {key for key in all_keys(on_dataset) if varies(on_dataset, key)}
            general = [key for key in all_keys(line) if not key.startswith("method")]
            named |= {key for key in general if clashes(line, key)}
            named |= {key for key in ("pool of seeds", "continued at") if varies(line, key)}
        # The digest of a user's method is needed only where one file has had two contents.
        by_file = grouped(variants, lambda settings: settings.get("method.module"))
        named.discard("method_code")
        if any(varies(versions, "method_code") for versions in by_file):
            named.add("method_code")
        keys_of[method] = [key for key in all_keys(variants) if key in named]
    return keys_of
