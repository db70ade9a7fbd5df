"""A stored run's settings as the defaults of a new command."""

from collections.abc import Collection, Sequence
from pathlib import Path

from bdlrun.cli.composition import overrides_of
from bdlrun.cli.conf_folder import choices
from bdlrun.errors import UsageError
from bdlrun.runs.result import Result
from bdlrun.settings.schemas import GROUPS

# A stored run may come from anyone, so it must never choose what is imported.
_KEYS_THAT_NAME_CODE = ("model.factory", "method.module")


def inherited_overrides(
    folder: str | Path, overrides: Sequence[str], leave: Collection[str] = ()
) -> list[str]:
    """The run's settings, less those in `overrides` and those under the keys in `leave`."""
    given = dict(override.lstrip("+~").partition("=")[::2] for override in overrides)
    config, inherited = Result.load(folder).config, []
    kinds = {group: getattr(config, group).kind for group in GROUPS}
    changed = [group for group, kind in kinds.items() if given.get(group, kind) != kind]
    for override in overrides_of(config):
        key = override.partition("=")[0].lstrip("+")
        if key in given or key.partition(".")[0] in (*changed, *leave):
            continue
        if key in _KEYS_THAT_NAME_CODE:
            raise UsageError(
                f"{folder} was made with {override}, and bdlrun imports no code that a stored run "
                f"names. If you trust that code, give {key}=... on the command line."
            )
        if key in kinds and kinds[key] not in choices(key):
            raise UsageError(
                f"{folder} was made with {override}, which is not built in. "
                f"Give {key}=... on the command line."
            )
        inherited.append(override)
    return inherited
