"""Several runs of one problem and one method as one posterior. Every draw weighs the same."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from fractions import Fraction
from itertools import accumulate, combinations, pairwise
from pathlib import Path
from typing import Any

import torch

from bdlrun.core.remarks import Remark, filed
from bdlrun.core.wording import is_valid_sampler
from bdlrun.data import Dataset
from bdlrun.data.new_rows.labelled import with_shifts
from bdlrun.errors import UsageError
from bdlrun.methods.base import Draws, Report
from bdlrun.reporting.report.page import write_report
from bdlrun.runs.assessment import Assessment
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.continuation import final_state
from bdlrun.runs.driver import Progress, RunState
from bdlrun.runs.evaluator import Evaluation
from bdlrun.runs.folder import RunFolder
from bdlrun.runs.formats import FORMAT_VERSION
from bdlrun.runs.identity import Identity, differences, digest, rows_digest
from bdlrun.runs.outputs import write_outputs
from bdlrun.runs.preparation import read_preparation, write_preparation
from bdlrun.runs.rebuilding import stored_scorer
from bdlrun.runs.record import describe_attempt, version_warnings
from bdlrun.runs.result import Result
from bdlrun.runs.store import PosteriorWriter, StoreState, finish_posterior, stored_preprocessor
from bdlrun.runs.stored_draws import StoredDraws
from bdlrun.settings import Config
from bdlrun.settings.conf_folder import method_class

# The members may differ in these keys of the identity, for which the pool has its own values.
_KEYS_OF_THE_POOL = (
    "seed",
    "method_version",
    "continued_from",
    "pooled_from",
    "posterior.max_bytes",
    "evaluation.chain_lengths",
)


def pool(
    runs: Sequence[Result], config: Config, out_folder: Path, trust_code: bool = False
) -> Result:
    """Joins the runs in `out_folder`. `config` is the first run's, with the pool's own choices."""
    _check_members(runs)
    if (factory := getattr(config.dataset, "factory", None)) and not trust_code:
        raise UsageError(
            f"The runs get their data by importing and running {factory}. If you trust that code, "
            "add --trust-code."
        )
    if config.dataset.labels == "teacher":
        raise UsageError("A teacher's runs cannot be pooled. Make one run with more chains.")
    dataset = _dataset_of(runs[0], config)
    if out_folder.resolve() in (run.folder.resolve() for run in runs):
        raise UsageError(f"{out_folder} is one of the runs to pool. Choose another --out.")
    runs = sorted(runs, key=lambda run: run.seeds)
    folder = RunFolder(out_folder, _record(runs, config), "--out", "--restart")
    if config.restart or not folder.is_finished():
        _join(runs, config, dataset, folder, trust_code)
    result = Result.load(out_folder)
    if config.report.enabled and not (out_folder / "report.html").exists():
        write_report(result, dataset, config.report)
    return result


def _dataset_of(run: Result, config: Config) -> Dataset:
    """Reads the run's data, with its own split and scaling. The model is not needed for that."""
    stored = read_preparation(run.folder)
    dataset = stored.read_dataset(config)
    if dataset.fingerprint not in (stored.checksum, run.record["identity"]["data"]):
        raise UsageError(
            f"The data is not what {run.folder} was made from. Restore it, or say where it is "
            "now with --path, --test-path or --data-dir."
        )
    return dataset


def _join(
    runs: Sequence[Result], config: Config, dataset: Dataset, folder: RunFolder, trust_code: bool
) -> None:
    """Writes the pool's folder, as if it were one run with the chains of all the members."""
    reference = _with_best_reference(runs).reference()
    description = StoredDraws(runs[0].folder).description
    scorer = stored_scorer(runs[0].folder, description, None, trust_code)
    dataset = with_shifts(
        dataset, config.shifts, stored_preprocessor(description), scorer.likelihood
    )
    for name, rows in dataset.shifts.items():
        if rows_digest(rows) != runs[0].record["identity"][f"shifts.{name}"]:
            raise UsageError(f"{config.shifts[name]} has changed since the runs. Restore it.")
    assessment = Assessment(
        scorer, dataset, reference, config.evaluation, runs[0].seeds[0], folder.path
    )
    parts = [Evaluation.from_saved(final_state(run)["evaluation"]) for run in runs]
    progress = Progress(
        draws=sum(int(run.metrics["draws"]) for run in runs),
        seconds=sum(run.metrics["seconds"] for run in runs),
        passes=sum(run.metrics.get("passes", math.nan) for run in runs),
    )
    attempt = describe_attempt(torch.device("cpu"), "pooling")
    with folder.claimed():
        if config.restart:
            for run in runs:  # Nothing is deleted until the members' draws have been read.
                deque(StoredDraws(run.folder).draws(), maxlen=0)
            folder.clear()
        with folder.recording(attempt):
            write_preparation(folder.path, read_preparation(runs[0].folder))
            folder.write_settings(asdict(config))
            store = _store_draws(runs, config.posterior.max_bytes, folder.path)
            evaluation = Evaluation.joined(parts, Checkpoints(folder.path).folder)
            state = RunState(None, evaluation, store, progress)
            Checkpoints(folder.path).save(state)  # This lets the pool be pooled in turn.
            why_none = [] if reference else runs[0].remarks("note", "reference")
            remarks = filed("note", "reference", why_none)
            remarks += [note for note in runs[0].record["remarks"] if note["source"] == "model"]
            write_outputs(folder, state, assessment, _report(runs, config.method.kind), {}, remarks)


def _check_members(runs: Sequence[Result]) -> None:
    if len(runs) < 2:
        raise UsageError("A pool takes two runs or more. Name their folders.")
    for first, second in combinations(runs, 2):
        identities = [_what_must_agree(first), _what_must_agree(second)]
        if not all(identity["reference"] for identity in identities):
            identities = [identity | {"reference": None} for identity in identities]
        if changes := differences(*identities):
            raise UsageError(
                f"{first.folder} (there) and {second.folder} (here) do not belong together:\n  "
                + "\n  ".join(changes)
                + "\nPool runs that differ only in their seed, length and number of chains, or "
                "compare these with bdlrun table."
            )
        if shared := set(first.seeds) & set(second.seeds):
            raise UsageError(
                f"{first.folder} and {second.folder} both hold the draws of seed {min(shared)}, "
                "which would count twice. Leave one of them out."
            )


def _what_must_agree(run: Result) -> Identity:
    """Returns the part of a run's identity that it must share with the other members."""
    identity = run.record["identity"]
    free_keys = (*_amount_keys(identity), *_KEYS_OF_THE_POOL)
    shared = {key: value for key, value in identity.items() if key not in free_keys}
    if run.has_own_reference:  # Its length may differ, since the pool takes the best one.
        shared["reference"] = f"our own HMC at temperature {run.config.temperature_of_reference:g}"
    return shared


def _amount_keys(identity: Identity) -> list[str]:
    """Returns the method's keys that say how much it does, and not what it targets."""
    # Whether the warm start takes extra passes follows from the length, so it may differ too.
    names = (*method_class(identity["method.kind"]).amount_keys, "arrival")
    return [f"method.{name}" for name in names]


def _with_best_reference(runs: Sequence[Result]) -> Result:
    """Returns the member whose reference the pool is scored against."""
    return max(
        runs,
        key=lambda run: (
            bool(run.record["reference"]),
            run.metrics.get("reference_mended", 0),
            not run.is_scored_by_samples,
            run.metrics.get("reference_passes", 0),
        ),
    )


def _record(runs: Sequence[Result], config: Config) -> dict[str, Any]:
    """Returns the first member's record, with the pool's own identity."""
    members = [run.record["identity"] for run in runs]
    identity = members[0] | {
        "seed": sorted(seed for run in runs for seed in run.seeds),
        "posterior.max_bytes": config.posterior.max_bytes,
        "evaluation.chain_lengths": [],
        "reference": _with_best_reference(runs).record["identity"]["reference"],
        "continued_from": None,
        "method_version": min(member["method_version"] for member in members),
        "pooled_from": sorted(run.record["id"] for run in runs),
    }
    for key in _amount_keys(identity):
        if any(key in member for member in members):
            identity[key] = _distinct([member.get(key) for member in members])
    return runs[0].record | {
        "format_version": FORMAT_VERSION,
        "status": "running",
        "id": digest(identity),
        "identity": identity,
        "attempts": [],
    }


def _distinct(values: list[Any]) -> Any:
    """Returns the common value, or a list of the values. A member that is a pool may have lists."""
    lists = (value if isinstance(value, list) else [value] for value in values)
    distinct = list(dict.fromkeys(item for items in lists for item in items))
    return distinct if len(distinct) > 1 else distinct[0]


def _store_draws(runs: Sequence[Result], max_bytes: int, folder: Path) -> StoreState:
    """Stores the same fraction of every run's draws, so that they weigh as in the metrics."""
    made = [int(run.metrics["draws"]) for run in runs]
    method = method_class(runs[0].record["identity"]["method.kind"])
    # A draw is a vector of float32. A linearised one is stored with its centre.
    vectors = 2 if getattr(method, "is_linearised", False) else 1
    room = max_bytes // (4 * runs[0].record["parameters"] * vectors)
    stored_fractions = [
        Fraction(int(run.metrics["stored_draws"]), int(run.metrics["draws"])) for run in runs
    ]
    fraction = min(Fraction(room, sum(made)), *stored_fractions)
    # Rounding the running total keeps the sum within the room.
    ends = [0, *(math.floor(fraction * total) for total in accumulate(made))]
    state = StoreState(stride=1, chains=sum(run.record["chains"] for run in runs))
    writer, first_chain = PosteriorWriter(folder, state), 0
    for run, (start, end) in zip(runs, pairwise(ends), strict=True):
        for draws in _evenly_spread(StoredDraws(run.folder), end - start):
            writer.add(replace(draws, chains=[first_chain + chain for chain in draws.chains]))
        first_chain += run.record["chains"]
    writer.flush()
    finish_posterior(folder, state, StoredDraws(runs[0].folder).description, sum(made))
    return state


def _evenly_spread(stored: StoredDraws, count: int) -> Iterator[Draws]:
    """Yields `count` of the stored draws, evenly spread over the chains and along each."""
    if not count:
        return
    places = sorted(place for draws in stored.draws() for place in _places(draws))
    chosen = {places[(2 * i + 1) * len(places) // (2 * count)] for i in range(count)}
    for draws in stored.draws():
        yield draws.take([i for i, place in enumerate(_places(draws)) if place in chosen])


def _places(draws: Draws) -> Iterator[tuple[int, int]]:
    """Yields each draw's chain, and its index in that chain."""
    return zip(draws.chains, draws.indices, strict=True)


def _report(runs: Sequence[Result], kind: str) -> Report:
    """Joins what the method reported of each member."""
    method = method_class(kind)
    metrics = {
        name: sum(run.metrics[name] for run in runs)
        for name in method.summed_metrics
        if all(name in run.metrics for run in runs)
    }
    if not all(is_valid_sampler(run.metrics) for run in runs):
        metrics["valid_sampler"] = 0
    if arrivals := [run.metrics["arrived"] for run in runs if "arrived" in run.metrics]:
        metrics["arrived"] = min(arrivals)
    notes = [note for run in runs for note in run.remarks("note", "method")]
    warnings = [warning for run in runs for warning in run.remarks("warning", "method")]
    tables = {}
    rows = [row for run in runs for row in run.table("chains")]
    chains = [row | {"chain": number} for number, row in enumerate(rows)]
    if joint := method.report_of_chains(chains):
        # The method has judged all the chains together, which replaces its remarks on each run.
        metrics |= joint.metrics
        tables, notes = joint.tables, [*joint.notes]
        warnings = [*joint.warnings, *(w for w in warnings if w.code == "not_arrived")]
    versions = (run.record["identity"]["method_version"] for run in runs)
    about = "This is a pool of runs. Every draw weighs the same, and the cost is their sum."
    return Report(
        metrics=metrics,
        tables=tables,
        notes=[Remark("pool", about), *notes],
        warnings=warnings + version_warnings(kind, versions),
    )
