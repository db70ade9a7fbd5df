"""From a command's overrides to a checked `Config`.

Hydra merges the files of `conf/` that the command chooses. The command's values are set in the
result, and each key that is still open then takes the default of its class.
"""

import copy
import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from bdlrun.checks import flatten, require
from bdlrun.cli.inheritance import inherited_values
from bdlrun.cli.text_keys import as_typed
from bdlrun.errors import UsageError
from bdlrun.settings import Config
from bdlrun.settings.conf_folder import (
    CONF,
    LIBRARY_GROUPS,
    choices,
    class_defaults,
    default_choice,
    method_class,
    packaged_keys,
    preset_file,
)
from bdlrun.settings.schemas import GROUPS, SCHEMAS, config_from, unknown_key

# Hydra passes over a missing choice in these groups, because most pairings have none.
_PRESET_GROUPS = ("preset", "model_preset")
_ALL_GROUPS = (*GROUPS, *_PRESET_GROUPS, "experiment", "launcher")
# The user chooses the names below these keys.
_OPEN_KEYS = re.compile(r"\w+\.options\.|shifts\.|every_method\.|prior\.layers\b")
# The files of the user's own methods, by the names under which they are choices of `method`.
_own_methods: dict[str, str] = {}

# The resolvers are registered on import, so that a launcher's workers have them too.
OmegaConf.register_new_resolver(
    "expanduser", lambda path: str(Path(path).expanduser()), replace=True
)
OmegaConf.register_new_resolver("preset_file", preset_file, replace=True)


@dataclass(kw_only=True)
class _Command(Config):
    """The schema that Hydra checks a command against."""

    # The chosen files fill these in. The class of a default would rule out its siblings.
    dataset: Any = MISSING
    model: Any = MISSING
    prior: Any = MISSING
    likelihood: Any = MISSING
    method: Any = MISSING
    reference_hmc: Any = MISSING
    # In a sweep over methods, each takes those of these keys that it has. `budget` is for all.
    every_method: dict[str, Any] = field(default_factory=dict)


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
    overrides = [*_choices_in(values), *overrides]
    with explained_errors(overrides):
        parsed = parse(overrides)
        for_files = tuple(str(override.input_line) for override in parsed if _is_hydras(override))
        composed = copy.deepcopy(_merged_files(for_files))
        _set_values(composed, values)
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
    chooses_file = key in _ALL_GROUPS or "/" in key or override.package is not None
    is_plain = not (override.is_delete() or override.is_sweep_override())
    return chooses_file or override.is_hydra_override() or not is_plain


@cache
def _merged_files(overrides: tuple[str, ...]) -> DictConfig:
    """This is cached, because it takes far longer than all else that composing does."""
    register_schemas()
    # Hydra serves one application at a time, and the caller's program may be one.
    global_hydra = GlobalHydra.instance()
    callers, global_hydra.hydra = global_hydra.hydra, None
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            return compose("config", list(overrides))
    finally:
        GlobalHydra.instance().hydra = callers


def _apply(override: Override, composed: DictConfig, overrides: Sequence[str]) -> None:
    key, may_add = override.key_or_group, override.is_add() or override.is_force_add()
    try:
        OmegaConf.update(composed, key, override.value(), force_add=may_add)
    except (ConfigAttributeError, ConfigKeyError) as error:
        raise _unknown_key(key, overrides) from error
    except OmegaConfBaseException as error:
        raise _wrong_type(str(override.input_line), error) from error


def _choices_in(values: Mapping[str, Any]) -> list[str]:
    return [f"{group}={values[group]}" for group in GROUPS if group in values]


def _set_values(node: DictConfig, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if key not in GROUPS:
            OmegaConf.update(node, key, _escaped(value), force_add=True)


def _escaped(value: Any) -> Any:
    """Keeps OmegaConf from reading a `${` in a text as an interpolation."""
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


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


# What Hydra finds in its store, beside the files.


@cache
def register_schemas() -> None:
    store = ConfigStore.instance()
    store.store(group="schema", name="config", node=_Command)
    for group, (plain, *special) in SCHEMAS.items():
        store.store(group=f"schema/{group}", name="plain", node=plain, package=group)
        for schema in special:
            store.store(group=f"schema/{group}", name=schema.kind, node=schema, package=group)
    _register_library(_open_keys)


def register_defaults() -> None:
    """Gives Hydra the defaults of the library's classes, so that it can print them."""
    register_schemas()
    _register_library(class_defaults)


def _register_library(keys_of: Callable[[str, str], dict[str, Any]]) -> None:
    for group in LIBRARY_GROUPS:
        for kind in choices(group):
            ConfigStore.instance().store(kind, {"kind": kind} | keys_of(group, kind), group=group)


def _open_keys(group: str, kind: str) -> dict[str, Any]:
    """The keys of a method, prior or likelihood, each with OmegaConf's mark for no value yet."""
    return {
        name: MISSING if below is None else dict.fromkeys(below, MISSING)
        for name, below in packaged_keys(group, kind).items()
    }


def register_values(values: Mapping[str, Any]) -> list[str]:
    """Stores values as `compose_config` takes them, and returns the overrides that select them."""
    if not values:
        return []
    _set_values(node := OmegaConf.create(), values)
    ConfigStore.instance().store("run", node, group="inherited", package="_global_")
    return [*_choices_in(values), "+inherited=run"]


def is_own_method(choice: str) -> bool:
    """Whether a choice of `method` names a file or a module, as `mine.py` does."""
    return re.fullmatch(r"[^(),]*[.:][^(),]*", choice) is not None


def register_own_method(module: str, options: Mapping[str, Any] | None = None) -> str:
    """Makes the method in this file a choice that a sweep can take, and returns its name."""
    name = re.sub(r"\W", "_", re.split(r"[:/\\]", module.removesuffix(".py"))[-1])
    while name in choices("method") or _own_methods.setdefault(name, module) != module:
        name = f"own_{name}"
    keys = {"defaults": ["custom", "_self_"], "module": _escaped(module), "options": options or {}}
    ConfigStore.instance().store(name, keys, group="method")
    _merged_files.cache_clear()  # the name may have had other options
    return name


# Reading the overrides.


def parse(overrides: Sequence[str]) -> list[Override]:
    with explained_errors([]):
        return OverridesParser.create().parse_overrides(list(overrides))


def for_hydra(overrides: Sequence[str]) -> list[str]:
    """The overrides, checked, in a form that Hydra reads as the user meant them."""
    check_overrides(overrides)
    prepared = []
    for override in map(as_typed, overrides):
        key, equals, value = override.partition("=")
        names = value.split(",")
        if key in _PRESET_GROUPS:
            names = [preset_file(name) for name in names]
        elif key == "method":
            names = [register_own_method(name) if is_own_method(name) else name for name in names]
        override = key + equals + ",".join(names)
        # Hydra first composes a sweep without its swept keys, where the default choice of a group
        # would refuse the keys of the chosen ones. In each job, the later override wins.
        if len(swept := _chosen_by(override)) > 1:
            prepared.append(f"{key}={swept[0]}")
        prepared.append(override)
    return prepared


def _chosen_by(override: str) -> list[str]:
    """The choice that an override makes for a config group, or the several that it sweeps over."""
    group = override.partition("=")[0]
    if group not in (*GROUPS, "experiment"):
        return []
    value = parse([override])[0].value()
    if isinstance(value, Glob):
        return value.filter(choices(group))
    return [str(choice) for choice in (value.list if isinstance(value, ChoiceSweep) else [value])]


def check_overrides(overrides: Sequence[str]) -> None:
    """Refuses the mistakes that Hydra would let through, or explain in its own terms."""
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals and not key.startswith("~"):
            raise UsageError(f"{override!r} is neither a command nor KEY=VALUE. See bdlrun --help.")
        name = key.lstrip("+~")
        if name.endswith((".kind", "._target_")):
            raise UsageError(f"{name} cannot be set. Use {name.rpartition('.')[0]}={value}.")
        if name in _PRESET_GROUPS and not key.startswith("~"):
            for choice in map(preset_file, value.split(",")):
                if choice not in choices(name):
                    raise _unknown_choice(name, choice)
        # Hydra would take a number, a truth value or a dict for the value of a plain key.
        if name in _ALL_GROUPS and re.fullmatch(r"[-+.\d]+|true|false|\{.*\}", value):
            raise _unknown_choice(name, value)
        if name in _ALL_GROUPS and value == "null":
            raise UsageError(f"{name} cannot be null. Choose from {', '.join(choices(name))}.")
        is_open = name.startswith("hydra") or _OPEN_KEYS.match(name)
        if key.startswith(("+", "~")) and "." in name and not is_open:
            raise UsageError(
                f"{override} would add or remove a key, and bdlrun's keys are fixed. "
                f"Write {name}={value or 'VALUE'}."
            )


# Hydra's errors, in bdlrun's terms.


@contextmanager
def explained_errors(overrides: Sequence[str]) -> Iterator[None]:
    """Turns an error of Hydra or OmegaConf about these overrides into a `UsageError`."""
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        if group and choices(group):
            raise _unknown_choice(group, choice) from error
        raise UsageError(str(error).split("\n\n")[0]) from error
    except OverrideParseException as error:
        raise UsageError(
            f"Cannot parse {error.override!r}. Quote a value that has spaces or signs in it, as "
            "in \"dataset.path='my data (1).npz'\", and write lists as [1,2]."
        ) from error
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


def _unknown_choice(group: str, choice: str) -> UsageError:
    close = difflib.get_close_matches(choice, choices(group), n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    return UsageError(
        f"There is no {group} {choice!r}. {hint}Choose from {', '.join(choices(group))}."
    )


def _unknown_key(key: str, overrides: Sequence[str]) -> UsageError:
    """The message for a key that Hydra refused. In a sweep it names a choice that lacks the key."""
    chosen = {override.partition("=")[0]: _chosen_by(override) for override in overrides}
    chosen = {group: names for group, names in chosen.items() if names}
    # A choice from the user's own config folder cannot be composed here.
    with suppress(MissingConfigException):
        for combination in product(*chosen.values()):
            files = _merged_files(tuple(map("{}={}".format, chosen, combination)))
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
