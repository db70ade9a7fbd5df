"""How close does an affordable method get to a network's true posterior, and at what cost?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bdlrun.version import __version__

if TYPE_CHECKING:
    from bdlrun import errors, likelihoods, methods, metrics, priors, sklearn
    from bdlrun.api import compare, fit, load, resume, run
    from bdlrun.experiment.comparison import Compared
    from bdlrun.posterior import Posterior
    from bdlrun.runs.posterior import RunPosterior
    from bdlrun.runs.result import Result
    from bdlrun.sampling import Progress, sample

__all__ = [
    "Compared",
    "Posterior",
    "Progress",
    "Result",
    "RunPosterior",
    "__version__",
    "compare",
    "errors",
    "fit",
    "likelihoods",
    "load",
    "methods",
    "metrics",
    "priors",
    "resume",
    "run",
    "sample",
    "sklearn",
]

# The module that defines each name that is not itself a module.
_HOMES = {
    "Compared": "experiment.comparison",
    "Posterior": "posterior",
    "Progress": "sampling",
    "Result": "runs.result",
    "RunPosterior": "runs.posterior",
    "compare": "api",
    "fit": "api",
    "load": "api",
    "resume": "api",
    "run": "api",
    "sample": "sampling",
}


def __getattr__(name: str) -> Any:
    """Each name is imported when it is first used, so that `bdlrun --help` needs no torch."""
    if name not in __all__:
        raise AttributeError(f"module 'bdlrun' has no attribute {name!r}")
    if name in _HOMES:
        return getattr(import_module(f"bdlrun.{_HOMES[name]}"), name)
    return import_module(f"bdlrun.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
