"""From Hydra's overrides to a checked `Config`."""

import copy
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from bdlrun.checks import flatten, require
from bdlrun.cli.text_keys import as_typed, in_quotes
from bdlrun.errors import UsageError
from bdlrun.settings import Config
from bdlrun.settings.conf_folder import CONF, choices, method_class, packaged_keys, preset_file
from bdlrun.settings.schemas import GROUPS, SCHEMAS, config_from, unknown_key

# Hydra passes over a missing choice in these groups, because most pairings have none.
_OPTIONAL_GROUPS = ("preset", "model_preset")
_own_methods: dict[str, str] = {}
# The user chooses the names below these.
_OPEN_KEYS = re.compile(r"\w+\.options\.|shifts\.|every_method\.|prior\.layers\b")

# For the folder of a sweep, which Hydra makes. On import, so that a launcher's workers have it too.
OmegaConf.register_new_resolver(
    "expanduser", lambda path: str(Path(path).expanduser()), replace=True
)
OmegaConf.register_new_resolver("preset_file", preset_file, replace=True)


@dataclass(kw_only=True)
class _Command(Config):
    # Their YAML files fill these in. A default's class would rule out its siblings.
    dataset: Any = MISSING
    model: Any = MISSING
    prior: Any = MISSING
    likelihood: Any = MISSING
    method: Any = MISSING
    reference_hmc: Any = MISSING
    # For a sweep over methods: keys that each takes if it has them, and `budget` in passes for all.
    every_method: dict[str, Any] = field(default_factory=dict)


@cache
def register_schemas() -> None:
    store = ConfigStore.instance()
    store.store(group="schema", name="config", node=_Command)
    for group, (plain, *special) in SCHEMAS.items():
        store.store(group=f"schema/{group}", name="plain", node=plain, package=group)
        for schema in special:
            store.store(group=f"schema/{group}", name=schema.kind, node=schema, package=group)


def is_own_method(choice: str) -> bool:
    return re.fullmatch(r"[^(),]*[.:][^(),]*", choice) is not None


def register_own_method(module: str, options: Mapping[str, Any] | None = None) -> str:
    """Makes the method in this file a choice that a sweep can take, and returns its name."""
    name = re.sub(r"\W", "_", re.split(r"[:/\\]", module.removesuffix(".py"))[-1])
    while name in choices("method") or _own_methods.setdefault(name, module) != module:
        name = f"own_{name}"
    keys = packaged_keys("method", "custom") | {"module": module.replace("${", "\\${")}
    keys["options"] = dict(options or {})
    ConfigStore.instance().store(name, keys, group="method", package="method")
    return name


def compose_config(overrides: Sequence[str], **objects: Any) -> Config:
    """The settings that `bdlrun` would run with. `objects` replace the groups of their names."""
    overrides = for_hydra(overrides)
    with explained_errors(overrides):
        return to_config(_compose(overrides), **objects)


def to_config(composed: DictConfig, **objects: Any) -> Config:
    values, budget = plain_values(composed)
    if budget is not None and "method" not in objects:
        method = values["method"]
        method |= method_class(method["kind"]).keys_for_budget(method, budget)
    return config_from(values | objects)


def plain_values(composed: DictConfig) -> tuple[dict[str, Any], int | None]:
    """The command's settings, and any budget that it gives every method. This needs no torch."""
    composed = copy.deepcopy(composed)
    shared = dict(flatten(_plain(composed.every_method)))
    budget = shared.pop("budget", None)
    known = sorted({key for kind in choices("method") for key in packaged_keys("method", kind)})
    if unknown := [key for key in shared if key.partition(".")[0] not in known]:
        raise unknown_key(f"every_method.{unknown[0]}", known)
    with read_write(composed):
        for key, value in shared.items():
            if key.partition(".")[0] in composed.method:
                OmegaConf.update(composed.method, key, value, force_add=key.startswith("options."))
    values = _plain(composed)
    del values["every_method"]
    if budget is not None:
        require(isinstance(budget, int) and budget > 0, "budget", budget, "a whole number above 0")
    return values, budget


def _plain(node: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(node, resolve=True, throw_on_missing=True))


def for_hydra(overrides: Sequence[str]) -> list[str]:
    """The overrides, checked, in a form that Hydra reads as the user meant them."""
    check_overrides(overrides)
    prepared = []
    for override in map(as_typed, overrides):
        key, equals, names = override.partition("=")
        if key in _OPTIONAL_GROUPS:
            override = key + equals + ",".join(map(preset_file, names.split(",")))
        elif key == "method":
            chosen = (register_own_method(n) if is_own_method(n) else n for n in names.split(","))
            override = key + equals + ",".join(chosen)
        # Hydra first composes a sweep without its swept keys, where the default choice of a group
        # would refuse the keys of the chosen ones. In each job, the later override wins.
        group, swept = _group_choices(override)
        prepared += [f"{group}={swept[0]}", override] if len(swept) > 1 else [override]
    return prepared


def _group_choices(override: str) -> tuple[str, list[str]]:
    """The config group that an override sets, and its choice or those that it sweeps over."""
    group = override.partition("=")[0]
    if group not in (*GROUPS, "experiment"):
        return group, []
    with explained_errors([]):
        value = OverridesParser.create().parse_override(override).value()
    if isinstance(value, Glob):
        return group, value.filter(choices(group))
    return group, list(map(str, value.list if isinstance(value, ChoiceSweep) else [value]))


def check_overrides(overrides: Sequence[str]) -> None:
    """The mistakes that Hydra would let through, or explain in its own terms."""
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals and not key.startswith("~"):
            raise UsageError(f"{override!r} is neither a command nor KEY=VALUE. See bdlrun --help.")
        name = key.lstrip("+~")
        if name.endswith((".kind", "._target_")):
            raise UsageError(f"{name} cannot be set. Use {name.rpartition('.')[0]}={value}.")
        if name in _OPTIONAL_GROUPS and not key.startswith("~"):
            for choice in set(map(preset_file, value.split(","))) - set(choices(name)):
                raise _unknown_choice(name, choice)
        if choices(name) and re.fullmatch(r"[-+.\d]+|true|false|\{.*\}", value):
            raise _unknown_choice(name, value)
        if value == "null" and choices(name):
            raise UsageError(f"{name} cannot be null. Choose from {', '.join(choices(name))}.")
        is_open = name.startswith("hydra") or _OPEN_KEYS.match(name)
        if key.startswith(("+", "~")) and "." in name and not is_open:
            raise UsageError(
                f"{override} would add or remove a key, and bdlrun's keys are fixed. "
                f"Write {name}={value or 'VALUE'}."
            )


@contextmanager
def explained_errors(overrides: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        raise (
            _unknown_choice(group, choice)
            if choices(group)
            else UsageError(str(error).split("\n\n")[0])
        ) from error
    except OverrideParseException as error:
        raise UsageError(
            f"Cannot parse {error.override!r}. Quote a value that has spaces or signs in it, as "
            "in \"dataset.path='my data (1).npz'\", and write lists as [1,2]."
        ) from error
    except (HydraException, OmegaConfBaseException) as error:
        raise _explain(error, overrides) from error


def overrides_of(config: Config) -> list[str]:
    """Overrides that compose to these settings, less those of where and how a run is made."""
    values = asdict(config)
    names = (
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
    leaves = flatten({name: values[name] for name in names})
    groups = [f"{group}={values[group]['kind']}" for group in GROUPS]
    return groups + [
        f"{'+' if _OPEN_KEYS.match(key) else ''}{key}={literal(value)}"
        for key, value in leaves
        if not key.endswith(".kind")
    ]


def literal(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ",".join(map(literal, value)) + "]"
    if isinstance(value, str):
        return in_quotes(value).replace("${", "\\${")
    return "null" if value is None else str(value)


def _compose(overrides: Sequence[str]) -> DictConfig:
    register_schemas()
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return compose("config", list(overrides))


def _unknown_choice(group: str, choice: str) -> UsageError:
    close = difflib.get_close_matches(choice, choices(group), n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    return UsageError(
        f"There is no {group} {choice!r}. {hint}Choose from {', '.join(choices(group))}."
    )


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
        return UsageError(
            f"{merging[1]} has the wrong type: {str(cause).splitlines()[0]}. "
            "See its default with --cfg job."
        )
    detail = f" {str(cause).splitlines()[0]}" if isinstance(cause, OmegaConfBaseException) else ""
    return UsageError(
        f"The settings do not compose: {message.splitlines()[0]}{detail} See bdlrun --help."
    )


def _unknown_key(key: str, overrides: Sequence[str]) -> UsageError:
    """About the first of a sweep's choices that lacks the key."""
    groups = {group: own for group, own in map(_group_choices, overrides) if own}
    for chosen in product(*groups.values()):
        node: Any = OmegaConf.to_container(_compose([*map("{}={}".format, groups, chosen)]))
        node |= dict.fromkeys(("experiment", "launcher"))
        parts = key.split(".")
        while len(parts) > 1 and isinstance(node.get(parts[0]), dict):
            node = node[parts.pop(0)]
        if len(parts) > 1 or parts[0] not in node:
            break
    if parts[0] in node:
        return UsageError(f"There is no config key {key}: {parts[0]} is a single value.")
    error = unknown_key(key.removesuffix("".join(f".{part}" for part in parts[1:])), list(node))
    group, _, rest = key.partition(".")
    if group not in GROUPS or "kind" not in node:
        return error
    kinds = groups.get(group, []) if group == "method" else []
    is_shared = any(
        parts[0] in packaged_keys(group, kind) for kind in kinds if kind in choices(group)
    )
    remedy = (
        f" For the methods that have it, write +every_method.{rest}=VALUE." if is_shared else ""
    )
    if node["kind"] == "custom" and group == "method":
        remedy += f" For a setting of your own, write +method.options.{rest}=VALUE."
    return UsageError(f"For {group}={node['kind']}: {error}{remedy}")
