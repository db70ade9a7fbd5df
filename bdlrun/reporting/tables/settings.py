"""The settings by which runs are grouped and told apart."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from bdlrun.runs.result import Result
from bdlrun.settings.conf_folder import choices

Settings = dict[str, Any]
Item = TypeVar("Item")

# Seeds are averaged. The others change no score in the table, or are shown in another form.
_NOT_SETTINGS = (
    *("seed", "posterior.max_bytes", "evaluation.chain_lengths"),
    *("reference", "continued_from", "pooled_from"),
)


def settings_of(run: Result) -> Settings:
    settings = {k: v for k, v in run.record["identity"].items() if k not in _NOT_SETTINGS}
    if run.is_pool:
        settings["pool of seeds"] = run.seeds
    if run.record.get("continued_at"):
        settings["continued at"] = run.record["continued_at"]
    return settings


def method_name(settings: Settings) -> str:
    """A user's own method goes by its own name, unless a built-in one has that."""
    kind, name = settings["method.kind"], settings.get("method.name")
    return f"own {name}" if name in choices("method") else name or kind


def is_further_set(key: str) -> bool:
    """Whether it names rows that are scored beside the test rows."""
    return key == "ood" or key.startswith("shifts.")


def deciding_draws(settings: Settings) -> Settings:
    """Without those that only say how the draws are scored."""
    return {
        key: value
        for key, value in settings.items()
        if not (is_further_set(key) or key.startswith("evaluation."))
    }


def unusual_settings(run: Result) -> list[str]:
    """The method's keys that did not have their general defaults."""
    return run.record["unusual_keys"]


def setting_text(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    is_digest = len(value) == 64 and set(value) <= set("0123456789abcdef")
    return value[:8] if is_digest else value


def assignments(settings: Settings, keys: Iterable[str]) -> list[str]:
    """`key=value` for those of the keys that it has."""
    return [
        f"{key.removeprefix('method.').removesuffix('.kind')}={setting_text(settings[key])}"
        for key in keys
        if key in settings
    ]


def varies(group: Sequence[Settings], key: str) -> bool:
    return any(settings.get(key) != group[0].get(key) for settings in group)


def varying_keys(group: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in group for key in settings)
    return [key for key in keys if varies(group, key)]


def telling_keys(own: Settings, others: Sequence[Settings]) -> list[str]:
    """Those that tell one problem from the others. Another kind of model needs no more words."""

    def tells(key: str) -> bool:
        group = re.split("[._]", key)[0]
        kind = f"{group}.kind"
        kin = [other for other in others if key == kind or other.get(kind) == own.get(kind)]
        return varies(kin, key)

    return [key for key in own if tells(key)]


def grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[json.dumps(key(item), sort_keys=True)].append(item)
    return list(groups.values())
