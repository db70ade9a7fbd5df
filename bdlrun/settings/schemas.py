"""Which settings belong to which choice, and settings from plain dictionaries."""

import difflib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from bdlrun.errors import UsageError
from bdlrun.settings.conf_folder import LIBRARY_GROUPS, default_choice, named_class
from bdlrun.settings.config import Config
from bdlrun.settings.dataset import (
    ArraysSettings,
    CustomDataSettings,
    DatasetSettings,
    ImagesSettings,
    SuiteSettings,
    TableSettings,
    UciSettings,
)
from bdlrun.settings.model import (
    CustomModelSettings,
    MlpSettings,
    ModelSettings,
    TorchvisionSettings,
    TransformersSettings,
)

# The settings classes of each group. The first serves every choice that has no keys of its own.
SCHEMAS: dict[str, tuple[Any, ...]] = {
    "dataset": (
        DatasetSettings,
        UciSettings,
        SuiteSettings,
        ArraysSettings,
        TableSettings,
        ImagesSettings,
        CustomDataSettings,
    ),
    "model": (
        ModelSettings,
        MlpSettings,
        CustomModelSettings,
        TorchvisionSettings,
        TransformersSettings,
    ),
}
GROUPS = (*SCHEMAS, *LIBRARY_GROUPS)
# These are no keys to a user. A file in their own config folder may have Hydra's `_target_`.
_NAMING_THE_CLASS = ("kind", "_target_")


def config_from(values: Mapping[str, Any]) -> Config:
    """The inverse of `dataclasses.asdict`. A missing key takes its default."""
    return _build(Config, values, "")


def with_values(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of nested settings, with these values at their dotted keys."""
    settings = dict(settings)
    for key, value in values.items():
        name, _, rest = key.partition(".")
        group = settings.get(name)
        if rest and not isinstance(group, Mapping):
            raise UsageError(f"There is no config key {key}: {name} is no group of settings.")
        settings[name] = with_values(settings[name], {rest: value}) if rest else value
    return settings


def group_from(group: str, values: Mapping[str, Any], key: str | None = None) -> Any:
    """The dataset's or model's settings, or the method, prior or likelihood, of these values.

    `key` is where the values stand in the settings, if not under the group's name.
    """
    if group in SCHEMAS:
        plain, *special = SCHEMAS[group]
        schema = next((cls for cls in special if cls.kind == values.get("kind")), plain)
    else:
        schema = named_class(group, values.get("kind", default_choice(group)))
        values = {name: value for name, value in values.items() if name not in _NAMING_THE_CLASS}
    return _build(schema, values, f"{key or group}.")


def unknown_key(key: str, known: list[str]) -> UsageError:
    """The error for a dotted key whose last part is not among the `known` names beside it."""
    parent, dot, name = key.rpartition(".")
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {parent}{dot}{close[0]}? " if close else ""
    beside = ", ".join(other for other in known if other not in _NAMING_THE_CLASS) or "none"
    return UsageError(f"There is no config key {key}. {hint}The keys beside it are: {beside}.")


def _build(schema: Any, values: Mapping[str, Any], prefix: str) -> Any:
    """An object of a dataclass, with the nested dictionaries among its values built in turn."""
    types = get_type_hints(schema)
    names = [field.name for field in fields(schema)]
    arguments = {}
    for key, value in values.items():
        if key not in names:
            raise unknown_key(f"{prefix}{key}", names)
        is_group = schema is Config and key in (*GROUPS, "reference_hmc")
        needs_building = (is_group or is_dataclass(types[key])) and not is_dataclass(value)
        if not needs_building:
            arguments[key] = value
        elif not isinstance(value, Mapping):
            raise UsageError(
                f"{prefix}{key} is a group of settings. Set {prefix}{key}.KEY instead."
            )
        elif key == "reference_hmc":
            arguments[key] = group_from("method", {**value, "kind": "hmc"}, key)
        elif is_group:
            arguments[key] = group_from(key, value)
        else:
            arguments[key] = _build(types[key], value, f"{prefix}{key}.")
    return schema(**arguments)
