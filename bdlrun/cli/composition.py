"""From a command's overrides to a checked `Config`.

Hydra merges the files of `conf/` that the command chooses. The command's values are set in the
result, and each key that is still open then takes the default of its class.
"""

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from typing import Any, cast

from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from bdlrun.checks import flatten, require
from bdlrun.cli.hydra_store import choices_in, merged_files, set_values
from bdlrun.cli.inheritance import inherited_values
from bdlrun.cli.overrides import ALL_GROUPS, chosen_by, for_hydra, parse, unknown_choice
from bdlrun.errors import UsageError
from bdlrun.settings import Config
from bdlrun.settings.conf_folder import (
    LIBRARY_GROUPS,
    choices,
    class_defaults,
    default_choice,
    method_class,
    packaged_keys,
)
from bdlrun.settings.schemas import GROUPS, config_from, unknown_key


def compose_config(
    overrides: Sequence[str], values: Mapping[str, Any] | None = None, **objects: Any
) -> Config:
    """The settings that `bdlrun` would run with.

    Args:
        overrides: What the user typed.
        values: Python values by their dotted keys. They win over the files, and the overrides win
            over them. Under the name of a group stands its choice.
        **objects: A method, prior or likelihood, which replaces the group of its name.
    """
    overrides = for_hydra(overrides)
    values = {**continued_values(overrides, values, leave=objects), **(values or {})}
    overrides = [*choices_in(values), *overrides]
    with explained_errors(overrides):
        parsed = parse(overrides)
        for_files = tuple(str(override.input_line) for override in parsed if _is_hydras(override))
        composed = copy.deepcopy(merged_files(for_files))
        set_values(composed, values)
        for override in parsed:
            if not _is_hydras(override):
                _apply(override, composed, overrides)
        return to_config(composed, **objects)


def to_config(composed: DictConfig, **objects: Any) -> Config:
    """Completes Hydra's settings in place, and builds the `Config`. This imports torch."""
    shared = _keys_for_every_method(composed)
    budget = shared.pop("budget", None)
    for name in (*LIBRARY_GROUPS, "reference_hmc"):
        if name in objects:
            composed[name] = {"kind": objects[name].kind}  # for `${method.kind}` in a path
        elif isinstance(given := composed[name], DictConfig):
            group = "method" if name == "reference_hmc" else name
            kind = given.get("kind", default_choice(group))
            composed[name] = OmegaConf.merge(class_defaults(group, kind), given)
    for key, value in shared.items():
        if key.partition(".")[0] in composed.method:
            OmegaConf.update(composed.method, key, value, force_add=key.startswith("options."))

    settings = _resolved(composed)
    del settings["every_method"]
    if budget is not None and "method" not in objects:
        method = settings["method"]
        method |= method_class(method["kind"]).keys_for_budget(method, budget)
    return config_from(settings | objects)


def _keys_for_every_method(composed: DictConfig) -> dict[str, Any]:
    shared = dict(flatten(_resolved(composed.every_method)))
    known = sorted({key for kind in choices("method") for key in packaged_keys("method", kind)})
    for key in shared:
        if key.partition(".")[0] not in known:
            raise unknown_key(f"every_method.{key}", known)
    if (budget := shared.get("budget")) is not None:
        require(isinstance(budget, int) and budget > 0, "budget", budget, "a whole number above 0")
    return shared


def _resolved(node: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(node, resolve=True, throw_on_missing=True))


def _is_hydras(override: Override) -> bool:
    """Whether the override does anything but give one of bdlrun's keys one value."""
    key = override.key_or_group
    chooses_file = key in ALL_GROUPS or "/" in key or override.package is not None
    is_plain = not (override.is_delete() or override.is_sweep_override())
    return chooses_file or override.is_hydra_override() or not is_plain


def _apply(override: Override, composed: DictConfig, overrides: Sequence[str]) -> None:
    key, may_add = override.key_or_group, override.is_add() or override.is_force_add()
    try:
        OmegaConf.update(composed, key, override.value(), force_add=may_add)
    except (ConfigAttributeError, ConfigKeyError) as error:
        raise _unknown_key(key, overrides) from error
    except OmegaConfBaseException as error:
        raise _wrong_type(str(override.input_line), error) from error


def continued_values(
    overrides: Sequence[str], values: Mapping[str, Any] | None = None, leave: Collection[str] = ()
) -> dict[str, Any]:
    """With `continue_from`, the earlier run's settings stand in for the defaults."""
    named = parse([override for override in overrides if override.startswith("continue_from=")])
    if not named or named[-1].value() is None:
        return {}
    if named[-1].is_sweep_override():
        raise UsageError("continue_from takes one run. Give a command for each run to continue.")
    return inherited_values(str(named[-1].value()), overrides, leave, values)


@contextmanager
def explained_errors(overrides: Sequence[str]) -> Iterator[None]:
    """Turns an error of Hydra or OmegaConf about these overrides into a `UsageError`."""
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        if group and choices(group):
            raise unknown_choice(group, choice) from error
        raise UsageError(str(error).split("\n\n")[0]) from error
    except (HydraException, OmegaConfBaseException) as error:
        raise _explain(error, overrides) from error


def _explain(error: Exception, overrides: Sequence[str]) -> UsageError:
    message, cause = str(error), error.__cause__ or error.__context__
    if unknown := re.match(r"Could not override '([^']+)'", message):
        return _unknown_key(unknown[1], overrides)
    if ambiguous := re.match(r"Ambiguous value for argument '(.+)'", message):
        return UsageError(
            f"{ambiguous[1]} has several values. Add -m for a sweep, write a list as [1,2], or "
            "put quotes around text with a comma: \"dataset.path='a,b.csv'\"."
        )
    if merging := re.match(r"Error merging override (.+)", message):
        return _wrong_type(merging[1], cause)
    detail = f" {str(cause).splitlines()[0]}" if isinstance(cause, OmegaConfBaseException) else ""
    return UsageError(
        f"The settings do not compose: {message.splitlines()[0]}{detail} See bdlrun --help."
    )


def _wrong_type(override: str, cause: BaseException | None) -> UsageError:
    reason = str(cause).splitlines()[0]
    return UsageError(f"{override} has the wrong type: {reason}. See its default with --cfg job.")


def _unknown_key(key: str, overrides: Sequence[str]) -> UsageError:
    """The message for a key that Hydra refused. In a sweep it names a choice that lacks the key."""
    chosen = {override.partition("=")[0]: chosen_by(override) for override in overrides}
    chosen = {group: names for group, names in chosen.items() if names}
    # A choice from the user's own config folder cannot be composed here.
    with suppress(MissingConfigException):
        for combination in product(*chosen.values()):
            files = merged_files(tuple(map("{}={}".format, chosen, combination)))
            if message := _why_unknown(key, files, chosen.get("method", [])):
                return UsageError(message)
    return UsageError(f"{key} is no config key that takes this value. See the keys with --cfg job.")


def _why_unknown(key: str, composed: DictConfig, methods: list[str]) -> str | None:
    """None if the settings have the key. `methods` are all those that the command names."""
    node: Any = OmegaConf.to_container(composed)
    node |= dict.fromkeys(("experiment", "launcher"))
    parts = key.split(".")
    for depth, name in enumerate(parts):
        if not isinstance(node, dict):
            return f"There is no config key {key}: {parts[depth - 1]} is a single value."
        if name not in node:
            break
        node = node[name]
    else:
        return None

    message = str(unknown_key(".".join(parts[: depth + 1]), list(node)))
    group, _, rest = key.partition(".")
    if group not in GROUPS or "kind" not in node:
        return message
    if group == "method":
        built_in = [kind for kind in methods if kind in choices("method")]
        if any(name in packaged_keys("method", kind) for kind in built_in):
            message += f" For the methods that have it, write +every_method.{rest}=VALUE."
        if node["kind"] == "custom":
            message += f" For a setting of your own, write +method.options.{rest}=VALUE."
    return f"For {group}={node['kind']}: {message}"
