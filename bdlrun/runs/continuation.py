"""Lengthening a finished run's chains into a new run."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from bdlrun.errors import DamagedError, UsageError
from bdlrun.methods.base import Keys
from bdlrun.runs.checkpoints import Checkpoints
from bdlrun.runs.driver import Driver, RunState
from bdlrun.runs.identity import Identity, differences
from bdlrun.runs.result import Result
from bdlrun.runs.serialise import shaped_like
from bdlrun.runs.store import PosteriorWriter
from bdlrun.runs.stored_draws import StoredDraws

log = logging.getLogger(__name__)

# These may differ from the earlier run's, since they touch neither the chain nor its sums.
_FREE_KEYS = ("continued_from", "method_version", "posterior.max_bytes", "evaluation.chain_lengths")


def continued_settings(earlier: Result, method: Keys) -> Keys:
    """Keys that would follow from the new length, such as a burn-in, keep their earlier values."""
    theirs = earlier.config.method
    if theirs.kind != method.kind or not method.inherited_keys:
        return method
    kept = {key: getattr(theirs, key) for key in method.inherited_keys}
    for key, value in kept.items():
        if getattr(method, key) != value:
            log.warning("method.%s stays %s, as %s had it.", key, value, earlier.folder)
    return replace(method, **kept)


def check_continuation(earlier: Result, method: Keys, identity: Identity, folder: Path) -> None:
    """Refuses a run that differs from the earlier one in more than a greater length."""
    if folder.resolve() == earlier.folder.resolve():
        raise UsageError("A continued run needs a folder of its own. Choose another run_dir.")
    if earlier.is_pool:
        raise UsageError(f"{earlier.folder} is a pool of runs. Continue those, and pool again.")
    name = method.length_key
    if name is None or None in (getattr(method, name), getattr(earlier.config.method, name, 0)):
        raise UsageError(f"method={method.kind} has no chain to continue. Leave continue_from out.")
    key, theirs = f"method.{name}", earlier.record["identity"]
    fixed = [
        {name: value for name, value in settings.items() if name not in (key, *_FREE_KEYS)}
        for settings in (theirs, identity)
    ]
    if changes := differences(*fixed):
        raise UsageError(
            f"{earlier.folder} cannot be continued with other settings:\n  "
            + "\n  ".join(changes)
            + f"\nChange only {key}."
        )
    if getattr(method, name) <= (length := getattr(earlier.config.method, name)):
        raise UsageError(f"{earlier.folder} already has {key}={length}. Set it higher.")


def final_state(run: Result) -> Any:
    """A finished run's last checkpoint, as plain values."""
    saved = Checkpoints(run.folder).load()
    if saved is None or saved["progress"]["draws"] != run.metrics["draws"]:
        raise DamagedError(
            f"The last checkpoint of {run.folder} is missing or damaged. Restore it from a backup, "
            "or make the run again with restart=true."
        )
    return saved


def continued_state(earlier: Result, driver: Driver) -> RunState:
    """The earlier run's last state, with its sums and draws taken over into the longer run."""
    saved = final_state(earlier)
    draws_before = saved["progress"]["draws"] // driver.plan.chains
    fresh = driver.fresh_state(draws_before, saved["store"]["stride"])
    before = shaped_like(fresh, saved, driver.problem.device)
    fresh.evaluation.take_over(before.evaluation)
    fresh.store.chains = min(fresh.store.chains, before.store.chains)
    writer = PosteriorWriter(driver.folder, fresh.store)
    for draws in StoredDraws(earlier.folder).draws():
        writer.add(draws)
    writer.flush()
    before.progress.continued_at.append(before.progress.work)
    return replace(fresh, method=before.method, progress=before.progress)
