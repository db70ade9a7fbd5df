"""Which settings belong to which choice, and settings from plain dictionaries."""

import difflib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from bdlrun.errors import UsageError
from bdlrun.settings.belief import (
    CustomLikelihoodSettings,
    CustomPriorSettings,
    LikelihoodSettings,
    PriorSettings,
    StudentTLikelihoodSettings,
    StudentTPriorSettings,
)
from bdlrun.settings.config import Config
from bdlrun.settings.dataset import (
    ArraysSettings,
    DatasetSettings,
    ImagesSettings,
    TableSettings,
    UciSettings,
)
from bdlrun.settings.method import MethodSettings, method_class, method_paths
from bdlrun.settings.model import (
    CustomModelSettings,
    MlpSettings,
    ModelSettings,
    TorchvisionSettings,
)

# For each config group: the class of the choices with no keys of their own, then the others.
GROUPS: dict[str, tuple[Any, ...]] = {
    "dataset": (DatasetSettings, UciSettings, ArraysSettings, TableSettings, ImagesSettings),
    "model": (ModelSettings, MlpSettings, CustomModelSettings, TorchvisionSettings),
    "prior": (PriorSettings, StudentTPriorSettings, CustomPriorSettings),
    "likelihood": (LikelihoodSettings, StudentTLikelihoodSettings, CustomLikelihoodSettings),
    "method": (MethodSettings, *(method_class(kind).Settings for kind in method_paths())),
}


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


def schema_of(group: str, kind: str | None) -> Any:
    plain, *special = GROUPS[group]
    return next((cls for cls in special if cls.kind == kind), plain)


def group_from(group: str, values: Mapping[str, Any]) -> Any:
    return _build(schema_of(group, values.get("kind")), values, f"{group}.")


def unknown_key(key: str, known: list[str]) -> UsageError:
    close = difflib.get_close_matches(key.rpartition(".")[2], known, n=1)
    hint = f"Did you mean {key[: key.rfind('.') + 1]}{close[0]}? " if close else ""
    choices = ", ".join(name for name in known if name != "kind") or "none"
    return UsageError(f"There is no config key {key}. {hint}The keys beside it are: {choices}.")


def _build(schema: Any, values: Mapping[str, Any], prefix: str) -> Any:
    types, names, arguments = get_type_hints(schema), [each.name for each in fields(schema)], {}
    if schema is Config:
        types["reference_hmc"] = schema_of("method", "hmc")
    for key, value in values.items():
        if key not in names:
            raise unknown_key(f"{prefix}{key}", names)
        if not is_dataclass(types[key]):
            arguments[key] = value
        elif not isinstance(value, Mapping):
            raise UsageError(
                f"{prefix}{key} is a group of settings. Set {prefix}{key}.KEY instead."
            )
        elif schema is Config and key in GROUPS:
            arguments[key] = group_from(key, value)
        else:
            arguments[key] = _build(types[key], value, f"{prefix}{key}.")
    return schema(**arguments)
