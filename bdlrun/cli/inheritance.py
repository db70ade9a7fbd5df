"""A stored run's settings as the defaults of a new command."""

from collections.abc import Collection, Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from bdlrun.cli.composition import explained_errors, overrides_of
from bdlrun.cli.text_keys import as_typed
from bdlrun.errors import UsageError
from bdlrun.settings.conf_folder import choices
from bdlrun.settings.config import KEYS_THAT_NAME_CODE
from bdlrun.settings.schemas import GROUPS


def with_continuation(overrides: Sequence[str]) -> list[str]:
    """With continue_from, the earlier run's settings stand in for the defaults."""
    own = [as_typed(each) for each in overrides if each.startswith("continue_from=")]
    with explained_errors(overrides):
        parsed = OverridesParser.create().parse_overrides(own)
    if not parsed or parsed[-1].value() is None:
        return list(overrides)
    if parsed[-1].is_sweep_override():
        raise UsageError("continue_from takes one run. Give a command for each run to continue.")
    return [*inherited_overrides(str(parsed[-1].value()), overrides), *overrides]


def inherited_overrides(
    folder: str | Path, overrides: Sequence[str], leave: Collection[str] = ()
) -> list[str]:
    """The run's settings, less those in `overrides` and those under the keys in `leave`."""
    from bdlrun.runs.result import Result  # needs numpy, which a mistyped key need not wait for

    given = dict(override.lstrip("+~").partition("=")[::2] for override in overrides)
    config, inherited = Result.load(folder).config, []
    kinds = {group: getattr(config, group).kind for group in GROUPS}
    changed = [group for group, kind in kinds.items() if given.get(group, kind) != kind]
    for override in overrides_of(config):
        key = override.partition("=")[0].lstrip("+")
        if key in given or key.partition(".")[0] in (*changed, *leave):
            continue
        if key in KEYS_THAT_NAME_CODE and override != f"{key}=null":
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
