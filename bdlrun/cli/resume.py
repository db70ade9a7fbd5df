"""`bdlrun resume`: going on with a stopped run."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bdlrun.cli.overrides import for_hydra, parse
from bdlrun.errors import UsageError
from bdlrun.runs.finished import has_finished
from bdlrun.runs.result import Result

# These keys are checked here. All others that a resumed run takes are text, such as paths.
_TYPES: dict[str, Any] = {
    "threads": int | None,
    "checkpoint_seconds": int | float,
    "report.enabled": bool,
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="bdlrun resume",
        description="Go on with a stopped run of any release, in its folder and with its settings.",
        epilog="Example: bdlrun resume outputs/RUN device=cpu dataset.path=moved/houses.csv",
    )
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the run's folder")
    add(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="keys for the device, or for files that have moved",
    )
    add("--trust-code", action="store_true", help="import and run the code that the run names")
    add("--same-code", action="store_true", help="confirm that your changed code computes the same")
    options = parser.parse_intermixed_args(arguments)
    folder, changes = options.run.expanduser(), values_of(options.overrides)

    from bdlrun.reporting.terminal import print_result

    if has_finished(folder):
        print_result(Result.load(folder))
        return 0

    from bdlrun.experiment.resumption import resume, stored_config

    config = stored_config(folder, changes, options.trust_code)
    print_result(resume(folder, config, options.same_code))
    return 0


def values_of(overrides: Sequence[str]) -> dict[str, Any]:
    """Returns the value of each KEY=VALUE, by its key."""
    overrides = for_hydra(overrides)
    values = {}
    for typed, override in zip(overrides, parse(overrides), strict=True):
        key, value = override.key_or_group, override.value()
        if override.is_sweep_override() or not isinstance(value, _TYPES.get(key, object)):
            raise UsageError(f"{typed} has the wrong type. See bdlrun --cfg job for its default.")
        values[key] = value
    return values
