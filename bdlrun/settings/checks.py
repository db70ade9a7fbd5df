"""Range checks whose messages name the config key."""

import math
from collections.abc import Collection

from bdlrun.errors import UsageError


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


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
