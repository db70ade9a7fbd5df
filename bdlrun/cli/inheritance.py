"""A stored run's settings as the defaults of a new command."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bdlrun.checks import flatten
from bdlrun.errors import UsageError
from bdlrun.settings.conf_folder import choices
from bdlrun.settings.config import KEYS_THAT_NAME_CODE
from bdlrun.settings.schemas import GROUPS

# The other settings say where and how a run is made, and belong to each command.
_INHERITED = (
    *GROUPS,
    "seed",
    "precision",
    "reference",
    "reference_hmc",
    "reference_checked",
    "reference_temperature",
    "ood",
    "shifts",
    "evaluation",
    "posterior",
    "data_dir",
)


def inherited_values(
    folder: str | Path,
    overrides: Sequence[str],
    leave: Collection[str] = (),
    values: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The run's settings by their dotted keys, in the form that `compose_config` takes.

    Those that the new command sets, by `overrides` or `values`, are left out. So are the groups in
    `leave`, and any group for which the command has another choice than the run had.
    """
    from bdlrun.runs.result import Result  # needs numpy, which a mistyped key need not wait for

    typed = dict(override.lstrip("+~").partition("=")[::2] for override in overrides)
    given = {**(values or {}), **typed}
    stored = asdict(Result.load(folder).config)
    kinds = {group: stored[group].pop("kind") for group in GROUPS}
    del stored["reference_hmc"]["kind"]
    changed = [group for group, kind in kinds.items() if given.get(group, kind) != kind]

    inherited = {}
    for key, value in [*kinds.items(), *flatten({name: stored[name] for name in _INHERITED})]:
        if key in given or key.partition(".")[0] in (*changed, *leave):
            continue
        if key in KEYS_THAT_NAME_CODE and value is not None:
            raise UsageError(
                f"{folder} was made with {key}={value!r}, and bdlrun imports no code that a stored "
                f"run names. If you trust that code, give {key}=... on the command line."
            )
        if key in kinds and value not in choices(key):
            raise UsageError(
                f"{folder} was made with {key}={value}, which is not built in. "
                f"Give {key}=... on the command line."
            )
        inherited[key] = value
    return inherited
