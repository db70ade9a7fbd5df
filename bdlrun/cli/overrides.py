"""Checking the overrides that a user typed, and having Hydra read them as they were meant."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from functools import cache
from typing import Any, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, Override
from hydra.errors import HydraException, OverrideParseException

from bdlrun.cli.hydra_store import register_own_method
from bdlrun.errors import UsageError
from bdlrun.settings import Config
from bdlrun.settings.conf_folder import choices, preset_file
from bdlrun.settings.schemas import GROUPS, SCHEMAS

# Hydra passes over a missing choice in these groups, because most pairings have none.
_PRESET_GROUPS = ("preset", "model_preset")
ALL_GROUPS = (*GROUPS, *_PRESET_GROUPS, "experiment", "launcher")
# The user chooses the names below these keys.
_OPEN_KEYS = re.compile(r"\w+\.options\.|shifts\.|every_method\.|prior\.layers\b")
# These keys take a name or a list of names, which their type cannot say.
_LISTS_OF_NAMES = re.compile(
    r"dataset\.(target|ignore|categories|numbers|exact_labels|missing|measured)|model\.infer"
)
# These keys take text too, but no class in `bdlrun.settings` says so.
_OTHER_TEXT_KEYS = re.compile(
    r"method\.(module|name)|prior\.factory|likelihood\.function|shifts\.\w+|hydra\.(run|sweep)\.dir"
)
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# This matches one of the values between commas.
_VALUE = re.compile(
    rf"""
    \s*(?:{_QUOTED})\s*(?=,|$)                  # A value is one quoted text,
    | (?:                                       # or any run of these, which may hold commas:
        \\.                                     # an escaped character,
        | \[(?:{_QUOTED}|\[[^\]]*\]|[^\]])*+\]  # a list,
        | \((?:{_QUOTED}|[^)])*+\)              # the arguments of a function,
        | \$\{{[^}}]*\}}                        # an interpolation,
        | [^,]                                  # and of all other characters but the comma.
    )*
    """,
    re.VERBOSE,
)


def parse(overrides: Sequence[str]) -> list[Override]:
    try:
        return OverridesParser.create().parse_overrides(list(overrides))
    except OverrideParseException as error:
        raise UsageError(
            f"Cannot parse {error.override!r}. Quote a value that has spaces or signs in it, as "
            "in \"dataset.path='my data (1).npz'\", and write lists as [1,2]."
        ) from error


def for_hydra(overrides: Sequence[str]) -> list[str]:
    """The overrides, checked, in a form that Hydra reads as the user meant them."""
    check_overrides(overrides)
    prepared = []
    for override in map(as_typed, overrides):
        key, equals, value = override.partition("=")
        names = value.split(",")
        if key in _PRESET_GROUPS:
            names = [preset_file(name) for name in names]
        elif key == "method":
            names = [register_own_method(name) if is_own_method(name) else name for name in names]
        override = key + equals + ",".join(names)
        # Hydra first composes a sweep without its swept keys, where the default choice of a group
        # would refuse the keys of the chosen ones. In each job, the later override wins.
        if len(swept := chosen_by(override)) > 1:
            prepared.append(f"{key}={swept[0]}")
        prepared.append(override)
    return prepared


def chosen_by(override: str) -> list[str]:
    """The choice that an override makes for a config group, or the several that it sweeps over."""
    group = override.partition("=")[0]
    if group not in (*GROUPS, "experiment"):
        return []
    value = parse([override])[0].value()
    if isinstance(value, Glob):
        return value.filter(choices(group))
    return [str(choice) for choice in (value.list if isinstance(value, ChoiceSweep) else [value])]


def check_overrides(overrides: Sequence[str]) -> None:
    """Refuses the mistakes that Hydra would let through, or explain in its own terms."""
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals and not key.startswith("~"):
            raise UsageError(f"{override!r} is neither a command nor KEY=VALUE. See bdlrun --help.")
        name = key.lstrip("+~")
        if name.endswith((".kind", "._target_")):
            raise UsageError(f"{name} cannot be set. Use {name.rpartition('.')[0]}={value}.")
        if name in _PRESET_GROUPS and not key.startswith("~"):
            for choice in map(preset_file, value.split(",")):
                if choice not in choices(name):
                    raise unknown_choice(name, choice)
        # Hydra would take a number, a truth value or a dict for the value of a plain key.
        if name in ALL_GROUPS and re.fullmatch(r"[-+.\d]+|true|false|\{.*\}", value):
            raise unknown_choice(name, value)
        if name in ALL_GROUPS and value == "null":
            raise UsageError(f"{name} cannot be null. Choose from {', '.join(choices(name))}.")
        is_open = name.startswith("hydra") or _OPEN_KEYS.match(name)
        if key.startswith(("+", "~")) and "." in name and not is_open:
            raise UsageError(
                f"{override} would add or remove a key, and bdlrun's keys are fixed. "
                f"Write {name}={value or 'VALUE'}."
            )


def is_own_method(choice: str) -> bool:
    """Whether a choice of `method` names a file or a module, as `mine.py` does."""
    return re.fullmatch(r"[^(),]*[.:][^(),]*", choice) is not None


def unknown_choice(group: str, choice: str) -> UsageError:
    close = difflib.get_close_matches(choice, choices(group), n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    return UsageError(
        f"There is no {group} {choice!r}. {hint}Choose from {', '.join(choices(group))}."
    )


def as_typed(override: str) -> str:
    """Quotes the value of a text key, where Hydra would otherwise change it.

    Hydra reads a value before it knows the key's type. So the folder 2024_01 would become the
    number 202401, the column 1.10 would become 1.1, and ~/t.csv would not parse.
    """
    key, equals, value = override.partition("=")
    name = re.sub(r"^(every_method|reference_hmc)\.", "method.", key.lstrip("+"))
    takes_lists = bool(_LISTS_OF_NAMES.fullmatch(name))
    if not (takes_lists or name in _keys_of_type_str() or _OTHER_TEXT_KEYS.fullmatch(name)):
        return override
    return key + equals + _quote_values(value, takes_lists)


def _quote_values(values: str, takes_lists: bool) -> str:
    """`values` is one value, or the several of a sweep."""
    quoted = []
    for value in _between_commas(values):
        if call := re.fullmatch(r"choice\((.*)\)", value):
            quoted.append(f"choice({_quote_values(call[1], takes_lists)})")
        elif takes_lists and value.startswith("[") and value.endswith("]"):
            items = [_quote_text(item) for item in _between_commas(value[1:-1])]
            quoted.append(f"[{','.join(items)}]")
        else:
            quoted.append(value if value == "null" else _quote_text(value))
    return ",".join(quoted)


def _between_commas(text: str) -> Iterator[str]:
    start = 0
    while start <= len(text) and (found := _VALUE.match(text, start)):
        yield found[0].strip()
        start = found.end() + 1


def _quote_text(value: str) -> str:
    """A value needs no quotes if Hydra takes it for text, or for a sweep such as range(1,4)."""
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
        if parsed.is_sweep_override() or isinstance(parsed.value(), str):
            return value
    except HydraException:
        pass
    # Hydra wants a backslash before each quote, and the backslashes before a quote doubled.
    escaped = re.sub(r"(\\*)('|$)", lambda found: 2 * found[1] + ("\\'" if found[2] else ""), value)
    return f"'{escaped}'"


@cache
def _keys_of_type_str() -> set[str]:
    """The keys that are declared as text, under any choice of their group."""
    keys = set(_text_fields(Config, ""))
    for group, schemas in SCHEMAS.items():
        for schema in schemas:
            keys.update(_text_fields(schema, f"{group}."))
    return keys


def _text_fields(schema: Any, prefix: str) -> Iterator[str]:
    for name, annotation in get_type_hints(schema).items():
        if is_dataclass(annotation):
            yield from _text_fields(annotation, f"{prefix}{name}.")
        elif annotation in (str, str | None):
            yield prefix + name
