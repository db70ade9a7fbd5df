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
from bdlrun.data import Dataset, load_dataset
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
from bdlrun.runs.identity import LATER_DIGESTS, Identity, differences, digest, rows_digest
from bdlrun.runs.outputs import write_outputs
from bdlrun.runs.posterior import RunPosterior
from bdlrun.runs.rebuilding import stored_scorer
from bdlrun.runs.record import describe_attempt
from bdlrun.runs.result import Result
from bdlrun.runs.store import PosteriorWriter, StoreState, finish_posterior, stored_preprocessor
from bdlrun.runs.stored_draws import StoredDraws
from bdlrun.runs.versions import version_warnings
from bdlrun.settings import Config, data_folder
from bdlrun.settings.conf_folder import method_class

# The pool has its own.
_OWN_KEYS = (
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
    """`config` is the first run's, with the user's choices for the pool."""
    _check_members(runs, trust_code)
    if (factory := getattr(config.dataset, "factory", None)) and not trust_code:
        raise UsageError(
            f"The runs get their data by importing and running {factory}. If you trust that code, "
            "add --trust-code."
        )
    dataset = load_dataset(config.dataset, data_folder(config.data_dir))
    if config.dataset.labels == "teacher":
        raise UsageError("A teacher's runs cannot be pooled. Make one run with more chains.")
    if dataset.fingerprint != runs[0].record["identity"]["data"]:
        raise UsageError(
            f"The data is not what {runs[0].folder} was made from. Restore it, or say where it is "
            "now with --path, --test-path or --data-dir."
        )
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


def _join(
    runs: Sequence[Result], config: Config, dataset: Dataset, folder: RunFolder, trust_code: bool
) -> None:
    reference = _scored(runs).reference()
    about = StoredDraws(runs[0].folder).description
    scorer = stored_scorer(runs[0].folder, about, None, trust_code)
    dataset = with_shifts(dataset, config.shifts, stored_preprocessor(about), scorer.likelihood)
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
            for run in runs:  # nothing is deleted until the members' draws have been read
                deque(StoredDraws(run.folder).draws(), maxlen=0)
            folder.clear()
        with folder.recording(asdict(config), attempt):
            store = _store_draws(runs, config.posterior.max_bytes, folder.path)
            evaluation = Evaluation.joined(parts, Checkpoints(folder.path).folder)
            state = RunState(None, evaluation, store, progress)
            Checkpoints(folder.path).save(state)  # so that the pool can be pooled in turn
            why_none = [] if reference else runs[0].remarks("note", "reference")
            remarks = filed("note", "reference", why_none)
            remarks += [each for each in runs[0].record["remarks"] if each["source"] == "model"]
            write_outputs(folder, state, assessment, _report(runs, config.method.kind), {}, remarks)


def _check_members(runs: Sequence[Result], trust_code: bool) -> None:
    if len(runs) < 2:
        raise UsageError("A pool takes two runs or more. Name their folders.")
    for first, second in combinations(runs, 2):
        targets = [_target(first), _target(second)]
        if not all(target["reference"] for target in targets):
            targets = [target | {"reference": None} for target in targets]
        if ("model_code" in targets[0]) != ("model_code" in targets[1]):
            targets = [target | {"model_code": None, "model_digest": None} for target in targets]
        for key in LATER_DIGESTS:
            if not all(key in target for target in targets):
                targets = [target | {key: None} for target in targets]
        if changes := differences(*targets):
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
    if len({"model_code" in run.record["identity"] for run in runs}) > 1:
        # Format 1 has another kind of digest, so each run is checked against the network itself.
        for run in runs:
            _ = RunPosterior(run.folder, trust_code=trust_code).network


def _amounts(identity: Identity) -> list[str]:
    # Whether arrival takes extra passes follows from the length, so it may differ as that does.
    names = (*method_class(identity["method.kind"]).amount_keys, "arrival")
    return [f"method.{name}" for name in names]


def _target(run: Result) -> Identity:
    identity = run.record["identity"]
    target = {k: v for k, v in identity.items() if k not in (*_amounts(identity), *_OWN_KEYS)}
    # Our own HMC differs by release and length. The pool is scored against the best of them.
    if str(identity["reference"]).startswith(("hmc:", "checked:")):
        target["reference"] = f"our own HMC at temperature {run.config.temperature_of_reference:g}"
    return target


def _scored(runs: Sequence[Result]) -> Result:
    """The member whose reference the pool is scored against: the newest, and the longest."""
    return max(
        runs,
        key=lambda run: (
            bool(run.record["reference"]),
            run.record["hmc_version"],
            run.metrics.get("reference_passes", 0),
        ),
    )


def _record(runs: Sequence[Result], config: Config) -> dict[str, Any]:
    identities = [run.record["identity"] for run in runs]
    identity = identities[0] | {
        "seed": sorted(seed for run in runs for seed in run.seeds),
        "posterior.max_bytes": config.posterior.max_bytes,
        "evaluation.chain_lengths": [],
        "reference": _scored(runs).record["identity"]["reference"],
        "continued_from": None,
        "method_version": min(each["method_version"] for each in identities),
        "pooled_from": sorted(run.record["id"] for run in runs),
    }
    for key in _amounts(identity):
        if any(key in each for each in identities):
            identity[key] = _distinct([each.get(key) for each in identities])
    own = {"format_version": FORMAT_VERSION, "id": digest(identity), "identity": identity}
    own["hmc_version"] = _scored(runs).record["hmc_version"]
    return runs[0].record | own | {"status": "running", "attempts": []}


def _distinct(values: list[Any]) -> Any:
    """The common value, or a list of them. A member that is a pool may bring a list."""
    lists = (value if isinstance(value, list) else [value] for value in values)
    distinct = list(dict.fromkeys(item for items in lists for item in items))
    return distinct if len(distinct) > 1 else distinct[0]


def _store_draws(runs: Sequence[Result], max_bytes: int, folder: Path) -> StoreState:
    """The same share of every run's draws, so that the runs weigh as they do in the metrics."""
    made = [int(run.metrics["draws"]) for run in runs]
    method = method_class(runs[0].record["identity"]["method.kind"])
    room = max_bytes // (
        4 * runs[0].record["parameters"] * (2 if getattr(method, "is_linearised", False) else 1)
    )
    shares = [
        Fraction(int(run.metrics["stored_draws"]), n) for run, n in zip(runs, made, strict=True)
    ]
    share = min(Fraction(room, sum(made)), *shares)
    # Rounding the running total keeps the sum within the room.
    ends = [0, *(math.floor(share * total) for total in accumulate(made))]
    state = StoreState(stride=1, chains=sum(run.record["chains"] for run in runs))
    writer, first_chain = PosteriorWriter(folder, state), 0
    for run, (start, end) in zip(runs, pairwise(ends), strict=True):
        for draws in _evenly_spread(StoredDraws(run.folder), end - start):
            writer.add(replace(draws, chains=[first_chain + chain for chain in draws.chains]))
        first_chain += run.record["chains"]
    writer.flush()
    finish_posterior(folder, state, StoredDraws(runs[0].folder).description, sum(made))
    return state


def _evenly_spread(posterior: StoredDraws, count: int) -> Iterator[Draws]:
    """`count` of the stored draws, evenly over the chains and along each."""
    if not count:
        return
    labels = sorted(label for draws in posterior.draws() for label in _labels(draws))
    chosen = {labels[(2 * i + 1) * len(labels) // (2 * count)] for i in range(count)}
    for draws in posterior.draws():
        yield draws.take([i for i, label in enumerate(_labels(draws)) if label in chosen])


def _labels(draws: Draws) -> Iterator[tuple[int, int]]:
    return zip(draws.chains, draws.indices, strict=True)


def _report(runs: Sequence[Result], kind: str) -> Report:
    metrics = {
        name: sum(run.metrics[name] for run in runs)
        for name in method_class(kind).summed_metrics
        if all(name in run.metrics for run in runs)
    }
    if not all(is_valid_sampler(run.metrics) for run in runs):
        metrics["valid_sampler"] = 0
    notes, warnings = (
        [each for run in runs for each in run.remarks(level, "method")]
        for level in ("note", "warning")
    )
    rows = [row for run in runs for row in run.table("chains")]
    tables, chains = {}, [row | {"chain": chain} for chain, row in enumerate(rows)]
    if own := method_class(kind).report_of_chains(chains):
        metrics |= own.metrics
        tables, notes, warnings = own.tables, [*own.notes], [*own.warnings]
        warnings += [w for run in runs for w in run.remarks("warning") if w.code == "not_arrived"]
    if arrivals := [run.metrics["arrived"] for run in runs if "arrived" in run.metrics]:
        metrics["arrived"] = min(arrivals)
    versions = (run.record["identity"]["method_version"] for run in runs)
    about = "This is a pool of runs. Every draw weighs the same, and the cost is their sum."
    return Report(
        metrics=metrics,
        tables=tables,
        notes=[Remark("pool", about), *notes],
        warnings=warnings + version_warnings(kind, versions),
    )
