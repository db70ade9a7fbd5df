"""Dataclasses that check their own fields, with messages that name the config key."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from numbers import Real
from types import UnionType
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from bdlrun.errors import UsageError

# A count that may be left out. Once the object is built, it holds a number.
if TYPE_CHECKING:
    Count = int
else:
    Count = int | None


def setting(default: Any, check: Callable[..., None], *arguments: Any) -> Any:
    """A field whose value must pass `check(key, value, *arguments)`."""
    return field(default=default, metadata={"check": (check, *arguments)})


@dataclass(kw_only=True)
class Checked:
    # What stands before a field's name in its config key.
    prefix: ClassVar[str] = ""

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Adds the arguments that it inherits to its docstring, so that `help` explains all."""
        super().__init_subclass__(**keywords)
        entries: dict[str, str] = {}
        for each in cls.__mro__:
            arguments = inspect.cleandoc(each.__doc__ or "").partition("\nArgs:\n")[2]
            for entry in re.finditer(r"^    (\w+): .*(?:\n        .*)*", arguments, re.MULTILINE):
                entries.setdefault(entry[1], entry[0])
        if cls.__doc__ and entries:
            summary = inspect.cleandoc(cls.__doc__).partition("\nArgs:\n")[0].rstrip()
            cls.__doc__ = "\n".join([summary, "", "Args:", *entries.values()])

    def __post_init__(self) -> None:
        _check_fields(self, self.prefix)


def _check_fields(settings: Any, prefix: str) -> None:
    for each in fields(settings):
        key = prefix + each.name
        value = _converted(key, getattr(settings, each.name), each.type)
        setattr(settings, each.name, value)
        if "check" in each.metadata:
            check, *arguments = each.metadata["check"]
            check(key, value, *arguments)
        elif is_dataclass(value) and not isinstance(value, Checked):
            _check_fields(value, f"{key}.")


def _converted(key: str, value: Any, annotation: Any) -> Any:
    """The value as the field's type, so that 2e4 serves as a budget and a dict as an optimiser."""
    if getattr(value, "shape", None) == ():  # such as the `std()` of an array or a tensor
        value = value.item()
    allowed = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if value is None and type(None) in allowed:
        return None
    if allowed[0] is bool:
        require(value in (True, False), key, value, "true or false")
    elif allowed[0] is int:
        require(is_number(value) and value % 1 == 0, key, value, "a whole number")
    elif allowed[0] is float and str not in allowed:
        require(is_number(value), key, value, "a number")
    elif is_dataclass(allowed[0]) and isinstance(value, Mapping):
        return allowed[0](**value)  # type: ignore[operator]
    else:
        return float(value) if allowed[0] is float and is_number(value) else value
    return allowed[0](value)


def require(holds: bool, key: str, value: object, expected: str) -> None:
    if not holds:
        shown = "null" if value is None else value
        raise UsageError(f"{key}={shown} is not valid: it must be {expected}.")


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


def has_a_variance(key: str, df: float) -> None:
    require(2 < df < 1e6, key, df, "above 2, where the variance is finite, and below a million")


def device_name(key: str, value: str) -> None:
    is_device = re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", value) is not None
    require(is_device, key, value, "auto, cpu, cuda, cuda:N or mps")


def leaves_a_draw(key: str, length: int, skip_key: str, skipped: int, thin: int = 1) -> None:
    if length - skipped < thin:
        thinning, lower = (f" and method.thin={thin}", " or method.thin") if thin > 1 else ("", "")
        raise UsageError(
            f"{key}={length} leaves no draw after {skip_key}={skipped}{thinning}. "
            f"Raise {key} or lower {skip_key}{lower}."
        )


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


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
