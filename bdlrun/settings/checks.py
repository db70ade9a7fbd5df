"""Settings that check themselves, with messages that name the config key."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, ClassVar

from bdlrun.errors import UsageError


def setting(default: Any, check: Callable[..., None], *arguments: Any) -> Any:
    """A field whose value must pass `check(key, value, *arguments)`."""
    return field(default=default, metadata={"check": (check, *arguments)})


@dataclass(kw_only=True)
class Checked:
    # What stands before a field's name in its config key.
    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        _check_fields(self, self.prefix)


def _check_fields(settings: Any, prefix: str) -> None:
    for each in fields(settings):
        value = getattr(settings, each.name)
        if "check" in each.metadata:
            check, *arguments = each.metadata["check"]
            check(prefix + each.name, value, *arguments)
        elif is_dataclass(value) and not isinstance(value, Checked):
            _check_fields(value, f"{prefix}{each.name}.")


def require(holds: bool, key: str, value: object, expected: str) -> None:
    if not holds:
        raise UsageError(f"{key}={value} is not valid: it must be {expected}.")


def positive(key: str, value: float | None) -> None:
    if value is not None:
        require(math.isfinite(value) and value > 0, key, value, "a finite number above 0")


def at_least(key: str, value: float | None, lowest: float) -> None:
    if value is not None:
        require(math.isfinite(value) and value >= lowest, key, value, f"at least {lowest}")


def share(key: str, value: float) -> None:
    require(0 <= value < 1, key, value, "at least 0 and below 1")


def proper_share(key: str, value: float) -> None:
    require(0 < value < 1, key, value, "above 0 and below 1")


def one_of(key: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, key, value, "one of " + ", ".join(choices))


def given(key: str, value: object, expected: str) -> None:
    require(bool(value), key, "null", expected)


def device_name(key: str, value: str) -> None:
    is_device = re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", value) is not None
    require(is_device, key, value, "auto, cpu, cuda, cuda:N or mps")


def leaves_a_draw(key: str, length: int, skip_key: str, skipped: int, thin: int = 1) -> None:
    if length - skipped < thin:
        thinning = f" and method.thin={thin}" if thin > 1 else ""
        raise UsageError(
            f"{key}={length} leaves no draw after {skip_key}={skipped}{thinning}. "
            f"Raise {key} or lower {skip_key}{' or method.thin' * (thin > 1)}."
        )


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Pairs of a dotted key and its value."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def auto_or_positive(key: str, value: Any) -> None:
    if value != "auto":
        require(is_number(value), key, value, "auto or a number")
        positive(key, value)


def enough_budget(budget: int, needed: int, lower: str) -> None:
    if budget < needed:
        raise UsageError(
            f"method.budget={budget} is too small for a draw from each chain. Use "
            f"method.budget={needed} at least, or lower {lower}."
        )
