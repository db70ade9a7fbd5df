"""The inference methods. They know nothing of files, Hydra or the terminal."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from bdlrun.bayes.problem import Problem
from bdlrun.errors import UsageError
from bdlrun.methods.base import Method
from bdlrun.settings import MethodSettings


@dataclass(frozen=True)
class Entry:
    module: str
    name: str
    # Raise this with any change to the method's results, so that old runs are not reused.
    version: int
    # The setting that `continue_from` may raise.
    length_key: str | None = None


METHODS = {
    "map": Entry("baselines", "MaximumAPosteriori", version=1),
    "deep_ensemble": Entry("baselines", "DeepEnsemble", version=1, length_key="budget"),
    "ae": Entry("ae", "AnchoredEnsemble", version=1, length_key="budget"),
    "sae": Entry("sae", "SequentialAnchoredEnsemble", version=1, length_key="budget"),
    "gibbs": Entry("gibbs.sampler", "Gibbs", version=1, length_key="sweeps"),
    "hmc": Entry("hmc", "Hmc", version=1, length_key="iterations"),
    "sghmc": Entry("sghmc", "Sghmc", version=1, length_key="budget"),
    "custom": Entry("custom", "CustomMethod", version=1, length_key="steps"),
}


def entry_for(settings: MethodSettings) -> Entry:
    if settings.kind not in METHODS:
        raise UsageError(f"There is no method {settings.kind!r}. Choose from {', '.join(METHODS)}.")
    return METHODS[settings.kind]


def build_method(problem: Problem, settings: MethodSettings, seed: int) -> Method[Any]:
    entry = entry_for(settings)
    return getattr(import_module(f"{__name__}.{entry.module}"), entry.name)(problem, settings, seed)
