"""How close does an affordable method get to a network's true posterior, and at what cost?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bdlrun.version import __version__

if TYPE_CHECKING:
    from bdlrun.api import compare, fit, load, resume, run

__all__ = ["__version__", "compare", "fit", "load", "resume", "run"]


def __getattr__(name: str) -> Any:
    """The API imports torch, which `bdlrun --help` should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'bdlrun' has no attribute {name!r}")
    return getattr(import_module("bdlrun.api"), name)
