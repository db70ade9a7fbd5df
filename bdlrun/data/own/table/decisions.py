"""Gathers all that the user must decide about a table into one refusal."""

import json
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import pandas as pd

from bdlrun.data.own.table.cells import Cell
from bdlrun.errors import UsageError
from bdlrun.preprocessing.columns import label_key
from bdlrun.settings import TableSettings

Result = TypeVar("Result")
# A key of the dataset's settings, with its value or with what to add to its list.
Choice = tuple[str, str | int | list[str]]
# Up to this many odd words in a column may be spellings of a missing value.
FEW_WORDS = 3
# A value beyond a limit: <0.01, >LOQ, 100+, or a laboratory's word for too little to measure.
_BOUND = re.compile(
    r"[<>≤≥].+|\d[\d.,]* ?\+|(?:below|above|under|over|less than|more than) .+"
    r"|n\.?d\.?|not detected|non-?detect|bdl|b[lq]{2}|l?lo[dq]|traces?"
)


class UndecidedError(UsageError):
    """A refusal, with the likeliest settings that would get past it, if any does no harm.

    `odd_cells` are the cells that do not belong in their column, if those are the cause.
    """

    def __init__(self, message: str, *choices: Choice, odd_cells: pd.Series | None = None) -> None:
        super().__init__(message)
        self.choices = choices
        self.odd_cells = odd_cells


def is_bound(cell: Cell) -> bool:
    """Whether a cell says that its value is beyond a limit, which a missing value does not say."""
    return _BOUND.fullmatch(label_key(cell)) is not None


def missing_or_ignored(name: str, words: list[str]) -> Choice:
    """Returns the likeliest way past some words that do not belong in the named column."""
    if len(words) > FEW_WORDS:
        return "ignore", [name]
    return "missing", [f"{name}:{word}" for word in words]


def map_columns(function: Callable[..., Result], *arguments: Iterable[Any]) -> list[Result]:
    """Works like `map`, but goes on after an undecided column, and then raises for all of them."""
    results, errors = [], []
    for column_arguments in zip(*arguments, strict=True):
        try:
            results.append(function(*column_arguments))
        except UndecidedError as error:
            errors.append(error)
    if errors:
        choices = (choice for error in errors for choice in error.choices)
        raise UndecidedError("\n".join(map(str, errors)), *choices)
    return results


def ask_once(read: Callable[[TableSettings], Result], settings: TableSettings) -> Result:
    """Returns `read(settings)`, or raises one error with every question about the table.

    After a refusal it reads again with the likeliest choices. That finds the next question, and
    shows that the keys which the message offers do work.
    """
    causes: list[str] = []
    chosen: dict[str, Any] = {}
    while True:
        tried = replace(settings, **chosen)
        try:
            result = read(tried)
            break
        except UndecidedError as error:
            causes = list(dict.fromkeys([*causes, *str(error).splitlines()]))
            for key, value in error.choices:
                if isinstance(value, list):
                    value = list(dict.fromkeys(chosen.get(key, getattr(settings, key)) + value))
                chosen[key] = value
            if replace(settings, **chosen) == tried:
                raise UsageError("\n".join(causes)) from error
        except UsageError as error:
            # A choice may have caused this error, as when the column to ignore is the target.
            raise UsageError("\n".join(causes) or str(error)) from error
    if causes:
        overrides = " ".join(override(key, value) for key, value in chosen.items())
        raise UsageError("\n".join([*causes, f"To take the likeliest choices, add: {overrides}"]))
    return result


def override(key: str, value: Any) -> str:
    """Writes a setting of the dataset so that it can be pasted into a shell."""
    literal = json.dumps(value, ensure_ascii=False, separators=(",", ":")).strip('"')
    return shlex.quote(f"dataset.{key}={literal}")
