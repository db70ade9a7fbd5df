"""Keeping the value of a text key as it was typed.

Hydra reads a value before it knows the key's type. So the folder 2024_01 would become the number
202401, the column 1.10 would become 1.1, and ~/t.csv would not parse. Such values get quotes here.
"""

import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache
from typing import Any, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from bdlrun.settings import Config
from bdlrun.settings.schemas import SCHEMAS

# These take a name or a list of names, which their type cannot say.
_LISTS_OF_NAMES = re.compile(
    r"dataset\.(target|ignore|categories|numbers|exact_labels|missing|measured)|model\.infer"
)
_OTHER_TEXT_KEYS = re.compile(
    r"method\.(module|name)|prior\.factory|likelihood\.function|shifts\.\w+|hydra\.(run|sweep)\.dir"
)
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# One of the values between commas. A comma in quotes or brackets, or after a backslash, is its own.
_VALUE = re.compile(
    rf"\s*(?:{_QUOTED})\s*(?=,|$)"
    rf"|(?:\\.|\[(?:{_QUOTED}|\[[^\]]*\]|[^\]])*+\]|\((?:{_QUOTED}|[^)])*+\)|\$\{{[^}}]*\}}|[^,])*"
)


def as_typed(override: str) -> str:
    key, equals, value = override.partition("=")
    name = re.sub(r"^(every_method|reference_hmc)\.", "method.", key.lstrip("+"))
    takes_lists = bool(_LISTS_OF_NAMES.fullmatch(name))
    if not (takes_lists or name in _keys_of_type_str() or _OTHER_TEXT_KEYS.fullmatch(name)):
        return override
    return key + equals + _swept(value, takes_lists)


def in_quotes(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + ("\\'" if m[2] else ""), text) + "'"


def _swept(values: str, takes_lists: bool) -> str:
    """One value, or the several of a sweep."""

    def kept(value: str) -> str:
        if choices := re.fullmatch(r"choice\((.*)\)", value):
            return f"choice({_swept(choices[1], takes_lists)})"
        if takes_lists and value.startswith("[") and value.endswith("]"):
            return f"[{','.join(map(_text, _between_commas(value[1:-1])))}]"
        return value if value == "null" else _text(value)

    return ",".join(map(kept, _between_commas(values)))


def _between_commas(text: str) -> Iterator[str]:
    start = 0
    while start <= len(text) and (found := _VALUE.match(text, start)):
        yield found[0].strip()
        start = found.end() + 1


def _text(value: str) -> str:
    """As it is, if Hydra takes it for text or for a sweep such as range(1,4)."""
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
        if parsed.is_sweep_override() or isinstance(parsed.value(), str):
            return value
    except HydraException:
        pass
    return in_quotes(value)


@cache
def _keys_of_type_str() -> set[str]:
    """Under any choice of their group."""

    def keys(schema: Any, prefix: str) -> Iterator[str]:
        for name, kind in get_type_hints(schema).items():
            if is_dataclass(kind):
                yield from keys(kind, f"{prefix}{name}.")
            elif kind in (str, str | None):
                yield prefix + name

    schemas = [(each, f"{group}.") for group, own in SCHEMAS.items() for each in own]
    return {key for schema in [(Config, ""), *schemas] for key in keys(*schema)}
