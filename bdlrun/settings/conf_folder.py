"""Where the YAML files are: inside the package when installed, beside it in a checkout."""

from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml

from bdlrun.errors import UsageError

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


@cache
def packaged_keys(group: str, kind: str) -> dict[str, Any]:
    """The YAML file of a method, prior or likelihood: its class, and its keys' defaults."""
    if kind not in choices(group):
        raise UsageError(f"There is no {group} {kind!r}. Choose from {', '.join(choices(group))}.")
    return yaml.safe_load((CONF / group / f"{kind}.yaml").read_bytes())


def named_class(group: str, kind: str) -> Any:
    """This imports torch. The path comes from the packaged YAML, and never from a stored run."""
    return resolve_name(packaged_keys(group, kind)["_target_"])


def method_class(kind: str) -> Any:
    return named_class("method", kind)


@cache
def _same_presets() -> dict[str, str]:
    shared = yaml.safe_load((CONF / "same_presets.yaml").read_bytes())
    return {name: preset for preset, names in shared.items() for name in names}


def preset_file(pairing: str) -> str:
    """The name of the file that holds the preset of `DATASET_METHOD` or `DATASET_MODEL`."""
    return _same_presets().get(pairing, pairing)
