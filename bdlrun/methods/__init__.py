"""The inference methods, one a file. They know nothing of run folders, Hydra or the terminal."""

from collections.abc import Iterable
from typing import Any

from bdlrun.methods.base import Method, Problem, Remark
from bdlrun.settings import MethodSettings, method_class


def build_method(problem: Problem, settings: MethodSettings, seed: int) -> Method[Any]:
    return method_class(settings.kind)(problem, settings, seed)


def version_warnings(kind: str, versions: Iterable[int]) -> list[Remark]:
    """For draws of which some were made by these versions of the method."""
    today = method_class(kind).version
    if (oldest := min(versions)) >= today:
        return []
    text = (
        f"Some or all of these draws are from version {oldest} of method={kind}, whose results "
        f"differ from those of today's version {today}. Run afresh before you publish them."
    )
    return [Remark("earlier_version", text)]
