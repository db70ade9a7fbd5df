"""Dataclasses that check their own fields, with messages that name the config key."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from numbers import Real
from types import ModuleType, UnionType
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from bdlrun.errors import UsageError

# A count that the user may leave out. The built object always holds a number, so type checkers
# are told that it is one.
if TYPE_CHECKING:
    Count = int
else:
    Count = int | None


def setting(default: Any, check: Callable[..., None], *arguments: Any) -> Any:
    """A field whose value must pass `check(key, value, *arguments)`."""
    return field(default=default, metadata={"check": (check, *arguments)})


@dataclass(kw_only=True)
class Checked:
    """A dataclass that converts each field to its declared type, and runs the field's check."""

    # A field's config key is this prefix and the field's name.
    prefix: ClassVar[str] = ""

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Adds a subclass's inherited arguments to its docstring, so that `help` explains all."""
        super().__init_subclass__(**keywords)
        entries: dict[str, str] = {}
        for base in cls.__mro__:
            arguments = inspect.cleandoc(base.__doc__ or "").partition("\nArgs:\n")[2]
            for entry in re.finditer(r"^    (\w+): .*(?:\n        .*)*", arguments, re.MULTILINE):
                entries.setdefault(entry[1], entry[0])
        if cls.__doc__ and entries:
            summary = inspect.cleandoc(cls.__doc__).partition("\nArgs:\n")[0].rstrip()
            cls.__doc__ = "\n".join([summary, "", "Args:", *entries.values()])

    def __post_init__(self) -> None:
        _check_fields(self, self.prefix)


def _check_fields(settings: Any, prefix: str) -> None:
    for declared in fields(settings):
        key = prefix + declared.name
        value = _converted(key, getattr(settings, declared.name), declared.type)
        setattr(settings, declared.name, value)
        if "check" in declared.metadata:
            check, *arguments = declared.metadata["check"]
            check(key, value, *arguments)
        elif is_dataclass(value) and not isinstance(value, Checked):
            # A plain dataclass, such as an optimiser, does not know under which key it stands.
            _check_fields(value, f"{key}.")


def _converted(key: str, value: Any, annotation: Any) -> Any:
    """The value as the field's type, so that 2e4 serves as a budget and a dict as an optimiser."""
    if getattr(value, "shape", None) == ():  # such as the `std()` of an array or a tensor
        value = value.item()
    allowed = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if value is None and type(None) in allowed:
        return None
    main_type: Any = allowed[0]
    if main_type is bool:
        require(value in (True, False), key, value, "true or false")
        return bool(value)
    if main_type is int:
        require(is_number(value) and value % 1 == 0, key, value, "a whole number")
        return int(value)
    if main_type is float:
        require(is_number(value) or str in allowed, key, value, "a number")
        return float(value) if is_number(value) else value
    if isinstance(value, Mapping) and is_dataclass(main_type):
        return main_type(**value)  # type: ignore[operator]
    return value


def require(holds: bool, key: str, value: object, expected: str) -> None:
    """Refuses a key's value unless `holds`. `expected` ends the sentence "it must be ..."."""
    if not holds:
        shown = "null" if value is None else value
        raise UsageError(f"{key}={shown} is not valid: it must be {expected}.")


def positive(key: str, value: float | None) -> None:
    if value is not None:
        require(math.isfinite(value) and value > 0, key, value, "a finite number above 0")


def auto_or_positive(key: str, value: Any) -> None:
    if value != "auto":
        require(is_number(value), key, value, "auto or a number")
        positive(key, value)


def at_least(key: str, value: float | None, lowest: float) -> None:
    if value is not None:
        require(math.isfinite(value) and value >= lowest, key, value, f"at least {lowest}")


def fraction(key: str, value: float) -> None:
    require(0 <= value < 1, key, value, "at least 0 and below 1")


def proper_fraction(key: str, value: float) -> None:
    require(0 < value < 1, key, value, "above 0 and below 1")


def one_of(key: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, key, value, "one of " + ", ".join(choices))


def given(key: str, value: object, expected: str) -> None:
    """Refuses a key that was left out or is empty."""
    require(bool(value), key, "null", expected)


def has_a_variance(key: str, df: float) -> None:
    """Checks the degrees of freedom of Student's t."""
    require(2 < df < 1e6, key, df, "above 2, where the variance is finite, and below a million")


def device_name(key: str, value: str) -> None:
    is_device = re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", value) is not None
    require(is_device, key, value, "auto, cpu, cuda, cuda:N or mps")


def leaves_a_draw(key: str, length: int, skip_key: str, skipped: int, thin: int = 1) -> None:
    """Refuses a chain that has no draw left after its burn-in and its thinning."""
    if length - skipped < thin:
        thinning = f" and method.thin={thin}" if thin > 1 else ""
        lower = " or method.thin" if thin > 1 else ""
        raise UsageError(
            f"{key}={length} leaves no draw after {skip_key}={skipped}{thinning}. "
            f"Raise {key} or lower {skip_key}{lower}."
        )


def enough_budget(budget: int, needed: int, lower: str) -> None:
    """`lower` names the keys that the user could lower, in place of raising the budget."""
    if budget < needed:
        raise UsageError(
            f"method.budget={budget} is too small for a draw from each chain. Use "
            f"method.budget={needed} at least, or lower {lower}."
        )


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested settings, as pairs of a dotted key and its value."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def keys_of(chosen: Any) -> dict[str, Any] | None:
    """Gives a prior's or a likelihood's keys.

    A file never names code to import, so nothing is kept of the user's own but its kind.
    """
    if chosen is None:
        return None
    return {"kind": "custom"} if chosen.kind == "custom" else asdict(chosen)


def from_keys(package: ModuleType, keys: dict[str, Any] | None) -> Any:
    """Builds the package's prior or likelihood with these keys. The user's own gives None."""
    if keys is None or keys["kind"] == "custom":
        return None
    classes = {getattr(package, name).kind: getattr(package, name) for name in package.__all__}
    return classes[keys["kind"]](**{key: value for key, value in keys.items() if key != "kind"})
