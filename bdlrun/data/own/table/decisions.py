"""Gathering all that the user must decide about a table into one refusal."""

import json
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from bdlrun.errors import UsageError
from bdlrun.settings import TableSettings

Result = TypeVar("Result")
# A key of the dataset, and its value or what to add to its list.
Choice = tuple[str, str | int | list[str]]


class UndecidedError(UsageError):
    """A refusal, with the likeliest settings that would get past it."""

    def __init__(self, message: str, *choices: Choice) -> None:
        super().__init__(message)
        self.choices = choices


def for_all(step: Callable[..., Result], *arguments: Iterable[Any]) -> list[Result]:
    """Like `map`, but an undecided column does not hide the ones after it."""
    results, errors = [], []
    for given in zip(*arguments, strict=True):
        try:
            results.append(step(*given))
        except UndecidedError as error:
            errors.append(error)
    if errors:
        choices = (choice for error in errors for choice in error.choices)
        raise UndecidedError("\n".join(map(str, errors)), *choices)
    return results


def decided(read: Callable[[TableSettings], Result], settings: TableSettings) -> Result:
    """After a refusal, reads on with its choices: to find the next, and to see that they work."""
    causes: dict[str, None] = {}
    keys: dict[str, Any] = {}
    while True:
        tried = replace(settings, **keys)
        try:
            result = read(tried)
            break
        except UndecidedError as error:
            causes[str(error)] = None
            for key, value in error.choices:
                earlier = keys.get(key, getattr(settings, key))
                keys[key] = [*dict.fromkeys(earlier + value)] if isinstance(value, list) else value
            if replace(settings, **keys) == tried:
                raise UsageError("\n".join(causes)) from error
        except UsageError as error:
            # After a choice, this may be its doing, as where the column to ignore is the target.
            raise UsageError("\n".join(causes) or str(error)) from error
    if causes:
        command = " ".join(map(override, keys, keys.values()))
        raise UsageError("\n".join([*causes, f"To take the likeliest choices, add: {command}"]))
    return result


def override(key: str, value: Any) -> str:
    """As it is typed into a shell."""
    literal = json.dumps(value, ensure_ascii=False, separators=(",", ":")).strip('"')
    return shlex.quote(f"dataset.{key}={literal}")
