"""What Hydra composes from: the files of `conf/`, and the schemas and choices in its store."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import MISSING, DictConfig, OmegaConf

from bdlrun.settings import Config
from bdlrun.settings.conf_folder import (
    CONF,
    LIBRARY_GROUPS,
    choices,
    class_defaults,
    packaged_keys,
    preset_file,
)
from bdlrun.settings.schemas import GROUPS, SCHEMAS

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


@cache
def merged_files(overrides: tuple[str, ...]) -> DictConfig:
    """Hydra's composition for these overrides. Copy it before you change it.

    It is cached, because it takes far longer than all else on the way to a `Config`.
    """
    register_schemas()
    # Hydra serves one application at a time, and the caller's program may be one.
    global_hydra = GlobalHydra.instance()
    callers_hydra, global_hydra.hydra = global_hydra.hydra, None
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            return compose("config", list(overrides))
    finally:
        GlobalHydra.instance().hydra = callers_hydra


@cache
def register_schemas() -> None:
    """Stores the classes of `bdlrun.settings`, and the keys of the library's, without torch."""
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
    set_values(node := OmegaConf.create(), values)
    ConfigStore.instance().store("run", node, group="inherited", package="_global_")
    return [*choices_in(values), "+inherited=run"]


def register_own_method(module: str, options: Mapping[str, Any] | None = None) -> str:
    """Makes the method in this file a choice that a sweep can take, and returns its name."""
    name = re.sub(r"\W", "_", re.split(r"[:/\\]", module.removesuffix(".py"))[-1])
    while name in choices("method") or _own_methods.setdefault(name, module) != module:
        name = f"own_{name}"
    keys = {"defaults": ["custom", "_self_"], "module": _escaped(module), "options": options or {}}
    ConfigStore.instance().store(name, keys, group="method")
    merged_files.cache_clear()  # the name may have had other options
    return name


def choices_in(values: Mapping[str, Any]) -> list[str]:
    """The overrides that choose the files for the groups that `values` names."""
    return [f"{group}={values[group]}" for group in GROUPS if group in values]


def set_values(node: DictConfig, values: Mapping[str, Any]) -> None:
    """Sets Python values at their dotted keys. The choices among them are passed over."""
    for key, value in values.items():
        if key not in GROUPS:
            OmegaConf.update(node, key, _escaped(value), force_add=True)


def _escaped(value: Any) -> Any:
    """Keeps OmegaConf from reading a `${` in a text as an interpolation."""
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value
