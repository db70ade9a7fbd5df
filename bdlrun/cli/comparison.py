"""Running methods at one budget, over seeds, against one reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from pathlib import Path
from typing import Any

from bdlrun.cli import sweep
from bdlrun.cli.composition import check_overrides, literal
from bdlrun.cli.launch import hand_over
from bdlrun.cli.table import show_comparison
from bdlrun.errors import StoppedError, UsageError
from bdlrun.reporting.tables.summary_formats import summary_rows
from bdlrun.reporting.tables.verdict import verdict
from bdlrun.runs.jobs import sweep_jobs
from bdlrun.runs.result import Result
from bdlrun.runs.search import failures_by_method, list_runs_in
from bdlrun.settings import checks, method_class, method_paths

BUDGET, SEEDS = 1000, 3
_SET_OTHERWISE = {
    "method": "Use --methods.",
    "seed": "Use --seeds.",
    "run_dir": "Each run has a folder of its own. Use output_dir.",
    "continue_from": "Leave it out.",
}


@dataclass(frozen=True)
class Compared:
    """The outcome of a comparison.

    Attributes:
        verdict: One sentence on which method did best.
        summary: The rows of `summary.csv`.
        results: All the runs.
        failures: For each method that lacks some or all of its runs, the reason.
        folder: Where the tables and `report.html` are.
    """

    verdict: str
    summary: list[dict[str, Any]]
    results: list[Result]
    failures: dict[str, str]
    folder: Path


def compare(
    overrides: Sequence[str],
    methods: Sequence[str] | None,
    budget: int,
    seeds: int,
    out: str | Path | None,
    run_here: Callable[..., Result] | None = None,
) -> Compared:
    """As a Hydra sweep, or with `run_here` one run after another in this process."""
    # Methods that cannot fit the budget ask for another by this key.
    for each in (given := [each for each in overrides if each.startswith("method.budget=")]):
        value = each.partition("=")[2]
        checks.require(value.isdecimal(), "method.budget", value, "one whole number")
        budget = int(value)
    overrides = [each for each in overrides if each not in given]
    checks.positive("--budget", budget)
    checks.positive("--seeds", seeds)
    check_overrides(overrides)
    kinds, common = _methods_and_keys(overrides, methods)
    common = ["report.enabled=false", *common, f"+every_method.budget={budget}"]
    if out is not None and Path(out).expanduser().is_file():
        raise UsageError(f"--out {out} is a file. Name a folder.")
    if run_here is None:
        results, failures, folder = _sweep(kinds, seeds, common)
    else:
        results, failures = _one_by_one(kinds, seeds, common, run_here)
        base = results[0].folder.parent if results else Path()
        folder = base / "sweeps" / f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
    if not results:
        reasons = dict.fromkeys(failures.values())
        raise UsageError("\n  ".join(["No method could run:", *reasons]))
    return _conclude(results, failures, budget, Path(out).expanduser() if out else folder)


def _methods_and_keys(
    overrides: Sequence[str], methods: Sequence[str] | None
) -> tuple[list[str], list[str]]:
    keys = {each.lstrip("+~").partition("=")[0] for each in overrides}
    for key in keys & _SET_OTHERWISE.keys():
        raise UsageError(f"compare sets {key} itself. {_SET_OTHERWISE[key]}")
    names = (
        [k for k in method_paths() if k != "custom" or "method.module" in keys]
        if methods is None
        else methods
    )
    names = list(dict.fromkeys(name.strip() for name in names))
    own = [name for name in names if "." in name]
    if len(own) + ("method.module" in keys) > 1:
        raise UsageError(
            "compare takes one method of your own at a time. Give a command for each, and then "
            "use bdlrun table, which shows all the runs."
        )
    kinds = list(dict.fromkeys("custom" if name in own else name for name in names))
    known = {each.name for kind in kinds for each in fields(method_class(kind).Settings)}
    common = [f"+every_method.module={literal(name)}" for name in own]
    for each in overrides:
        group, _, rest = each.lstrip("+").partition(".")
        if group == "method" and (name := rest.partition("=")[0].partition(".")[0]) not in known:
            raise UsageError(f"None of these methods has the key method.{name}. Leave it out.")
        common.append(f"+every_method.{rest}" if group == "method" else each)
    return kinds, common


def _sweep(
    kinds: list[str], seeds: int, common: list[str]
) -> tuple[list[Result], dict[str, str], Path]:
    swept = [f"method={','.join(kinds)}", f"seed={','.join(map(str, range(seeds)))}"]
    outcome = hand_over(["-m", *common, *swept], with_table=False)
    if outcome.exit_status >= 128:
        raise StoppedError("Stopped. The same command resumes.", outcome.exit_status - 128)
    assert outcome.folder is not None
    jobs = sweep_jobs(outcome.folder)
    runs = dict.fromkeys(job.run for job in jobs if job.run)
    return [Result.load(run) for run in runs], failures_by_method(jobs), outcome.folder


def _one_by_one(
    kinds: list[str], seeds: int, common: list[str], run: Callable[..., Result]
) -> tuple[list[Result], dict[str, str]]:
    results, failures = [], dict[str, str]()
    for kind in kinds:
        for seed in range(seeds):
            try:
                results.append(run(*common, f"method={kind}", f"seed={seed}"))
            except StoppedError:
                raise
            except Exception as error:  # as in a sweep, the others go on
                failures.setdefault(kind, sweep.described(error))
    return results, failures


def _conclude(
    results: list[Result], failures: dict[str, str], budget: int, folder: Path
) -> Compared:
    from bdlrun.reporting.report.comparison_page import write_comparison

    reasons = [f"{kind}: {reason}" for kind, reason in failures.items()]
    comparisons, summary = show_comparison(results, folder, reasons, failures, at_one_budget=True)
    list_runs_in(folder, results, failures)
    sentence = verdict(comparisons, summary, budget)
    write_comparison(comparisons, summary, sentence, reasons, folder)
    print(sentence)
    return Compared(sentence, summary_rows(summary), results, failures, folder)
