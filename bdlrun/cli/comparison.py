"""From a comparison's arguments to the overrides of its runs."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bdlrun import checks
from bdlrun.cli.hydra_store import register_own_method
from bdlrun.cli.launch import hand_over
from bdlrun.cli.overrides import check_overrides, is_own_method
from bdlrun.cli.resume import values_of
from bdlrun.errors import StoppedError, UsageError
from bdlrun.runs.jobs import sweep_jobs
from bdlrun.runs.result import Result
from bdlrun.runs.search import failures_by_method
from bdlrun.settings.conf_folder import choices, method_class, packaged_keys

if TYPE_CHECKING:
    from bdlrun.experiment.comparison import Compared

BUDGET, SEEDS = 1000, 3
_OPTIONS = "method.options."
_SET_OTHERWISE = {
    "method": "Use --methods.",
    "seed": "Use --seeds.",
    "run_dir": "Each run has a folder of its own. Use output_dir.",
    "continue_from": "Leave it out.",
}


def compare(
    overrides: Sequence[str],
    methods: Sequence[Any] | None,
    budget: int,
    seeds: int,
    out: str | Path | None,
    run_here: Callable[..., Result] | None = None,
    is_suite: bool = False,
) -> "Compared":
    """As a Hydra sweep, or with `run_here` one run after another in this process.

    `methods` are names, files, or with `run_here` objects.
    """
    # Methods that cannot fit the budget ask for another by this key.
    for each in (given := [each for each in overrides if each.startswith("method.budget=")]):
        value = each.partition("=")[2]
        checks.require(value.isdecimal(), "method.budget", value, "one whole number")
        budget = int(value)
    overrides = [each for each in overrides if each not in given]
    checks.positive("--budget", budget)
    checks.positive("--seeds", seeds)
    check_overrides(overrides)
    names, common = _names_and_keys(overrides, methods)
    common = ["report.enabled=false", *common, f"+every_method.budget={budget}"]
    if "dataset.labels=teacher" in overrides:  # each seed has its own, unless one is named
        common.insert(0, "dataset.seed=${seed}")
    if out is not None and Path(out).expanduser().is_file():
        raise UsageError(f"--out {out} is a file. Name a folder.")

    from bdlrun.experiment.comparison import conclude, one_by_one  # after the quick checks

    if run_here is None:
        results, failures, folder = _sweep(names, seeds, common)
    else:

        def run_object(method: Any, *keys: str) -> Result:
            return run_here(*keys, method=method.with_budget(budget))

        runs = [(name, partial(run_here, f"method={name}")) for name in names]
        for method in (each for each in methods or () if not isinstance(each, str)):
            name = type(method).__name__ if method.kind == "custom" else method.kind
            runs.append((name, partial(run_object, method)))
        results, failures = one_by_one(
            (name, partial(run, *common, f"seed={seed}"))
            for name, run in runs
            for seed in range(seeds)
        )
        base = results[0].folder.parent if results else Path()
        folder = base / "sweeps" / f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
    return conclude(results, failures, budget, Path(out).expanduser() if out else folder, is_suite)


def _names_and_keys(
    overrides: Sequence[str], methods: Sequence[Any] | None
) -> tuple[list[str], list[str]]:
    """Hydra's choices for the methods that are named, and the overrides for all of them."""
    keys = {each.lstrip("+~").partition("=")[0] for each in overrides}
    for key in keys & _SET_OTHERWISE.keys():
        raise UsageError(f"compare sets {key} itself. {_SET_OTHERWISE[key]}")
    if methods is None:
        left_out = ("auto",) if "method.module" in keys else ("auto", "custom")
        methods = [kind for kind in choices("method") if kind not in left_out]
    named = list(dict.fromkeys(each.strip() for each in methods if isinstance(each, str)))
    own = [name for name in named if is_own_method(name)]
    if own and "method.module" in keys:
        raise UsageError("Name your own methods in --methods, and leave method.module out.")
    known = {
        key for name in named for key in packaged_keys("method", "custom" if name in own else name)
    }
    options = [each for each in overrides if own and each.lstrip("+").startswith(_OPTIONS)]
    common = []
    for each in (each for each in overrides if each not in options):
        group, _, rest = each.lstrip("+").partition(".")
        if group == "method" and (name := rest.partition("=")[0].partition(".")[0]) not in known:
            raise UsageError(f"None of these methods has the key method.{name}. Leave it out.")
        common.append(f"+every_method.{rest}" if group == "method" else each)
        if re.fullmatch(r"method\.temperature=[\d.]*[1-9][\d.]*", each):
            common.insert(0, f"reference_temperature={rest.partition('=')[2]}")  # for `map` too
    shares = _shared_out(own, values_of(options))
    return [register_own_method(n, shares.get(n)) if n in own else n for n in named], common


def _shared_out(modules: list[str], options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each of the user's methods gets those of the options that it has."""
    shares: dict[str, dict[str, Any]] = {module: {} for module in modules}
    for key, value in options.items():
        name = key.removeprefix(_OPTIONS)
        for module in modules:
            names = method_class("custom")(module=module).option_names()
            if names is None or name in names:
                shares[module][name] = value
        if not any(name in share for share in shares.values()):
            raise UsageError(f"None of your methods has the option {name}. Leave it out.")
    return shares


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
