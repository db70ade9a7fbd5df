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
def class_paths(group: str) -> dict[str, str]:
    """The class that each of conf/GROUP/*.yaml names. Nothing else registers one."""
    contents = {kind: (CONF / group / f"{kind}.yaml").read_bytes() for kind in choices(group)}
    return {
        kind: yaml.safe_load(content)["defaults"][0][f"/schema/{group}@_here_"]
        for kind, content in contents.items()
    }


@cache
def named_class(group: str, kind: str) -> Any:
    if kind not in (paths := class_paths(group)):
        raise UsageError(f"There is no {group} {kind!r}. Choose from {', '.join(paths)}.")
    return resolve_name(paths[kind])
