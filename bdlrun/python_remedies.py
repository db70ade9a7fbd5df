"""Turning the config keys in a message into Python, for a caller of `sample` or of an estimator.

The library words each remedy once, by its config key. A caller who hands over objects has no keys,
so `method.budget=400` reaches them as `methods.MCLMC(budget=400)`.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from bdlrun import likelihoods, methods, priors
from bdlrun.core.remarks import Remark
from bdlrun.errors import BdlrunError

_PACKAGES = {"method": methods, "prior": priors, "likelihood": likelihoods}
# This matches `method=hmc`, `prior.variance` and `method.optimizer.lr=0.1`, but no full stop after.
# It also matches a text in quotes, as a whole, since that is the user's own and must stay as it is.
_KEY = re.compile(
    r"""(?<!\w)'[^']*'(?!\w)"""
    r"|(?<![\w.\"])\+?(?P<group>method|prior|likelihood|model|dataset)(?P<path>(?:\.\w+)*)"
    r"(?:=(?P<value>[\w.+-]*\w))?"
)
_NUMBER = re.compile(r"[+-]?\d[\d.]*(e[+-]?\d+)?")
_CONSTANTS = {"true": "True", "false": "False", "null": "None"}


@dataclass(frozen=True)
class PythonRemedies:
    """Knows the objects of one call. A key belongs to the class of the object in its group."""

    method: Any = None
    prior: Any = None
    likelihood: Any = None

    def reworded(self, remarks: Iterable[Remark]) -> list[Remark]:
        return [Remark(code, self._reworded(text)) for code, text in remarks]

    @contextmanager
    def rewording_errors(self) -> Iterator[None]:
        try:
            yield
        except BdlrunError as error:
            error.args = (self._reworded(str(error)),)
            raise

    def _reworded(self, text: str) -> str:
        return _KEY.sub(lambda key: (key["group"] and self._in_python(key)) or key[0], text)

    def _in_python(self, key: re.Match[str]) -> str | None:
        """Returns None for what only looks like a key, such as the word `method` by itself."""
        group, path, value = key["group"], key["path"].split(".")[1:], key["value"]
        if group == "model" and path == ["start"]:
            return f"start={_literal(value)}"
        if (group == "dataset" and path) or (group == "model" and path == ["infer"]):
            # `sample` takes the module and the data as they are, so only a run has these keys.
            return f'bdlrun.fit(..., "{key[0]}{"" if value else "=..."}")'
        if group not in _PACKAGES:
            return None
        package = _PACKAGES[group]
        if not path:
            classes = (getattr(package, name) for name in package.__all__)
            named = [cls for cls in classes if value and getattr(cls, "kind", None) == value]
            return f"{group}={_name_of(named[0])}()" if named else None
        # Without an object that has the key, as for a prior of the user's own, the default has it.
        default = priors.Gaussian if group == "prior" else package.Auto
        return _call(getattr(self, group), path, value) or _call(default(), path, value)


def _call(owner: Any, path: list[str], value: str | None) -> str | None:
    """Writes the call that makes such an object with the argument at `path`, if it has that."""
    name, *inner_path = path
    if not is_dataclass(owner) or name not in (field.name for field in fields(owner) if field.init):
        return None
    argument = _call(getattr(owner, name), inner_path, value) if inner_path else _literal(value)
    return f"{_name_of(type(owner))}({name}={argument or '...'})"


def _name_of(cls: type) -> str:
    """Gives a built-in class its package, since a prior and a likelihood can share a name."""
    for package in _PACKAGES.values():
        if getattr(package, cls.__name__, None) is cls:
            return f"{package.__name__.removeprefix('bdlrun.')}.{cls.__name__}"
    return cls.__name__


def _literal(value: str | None) -> str:
    if value is None:
        return "..."
    return value if _NUMBER.fullmatch(value) else _CONSTANTS.get(value, f'"{value}"')
