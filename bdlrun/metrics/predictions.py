"""A predictive distribution for each row. What a source cannot tell is None."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr

from bdlrun.core.large_arrays import OnDisk, by_rows
from bdlrun.preprocessing.scaling import Scaling


class Components(NamedTuple):
    """The distributions of some draws, to take samples from."""

    number: int
    # For some rows: `[draws, numbers of the distribution, rows]`.
    of_rows: Callable[[slice], np.ndarray]
    folder: Path | None
    # If not, samples are taken only where the coverage needs them.
    are_wanted: bool = True


class _Parts:
    uncertainty: Any
    data_uncertainty: np.ndarray | None

    @property
    def model_uncertainty(self) -> np.ndarray | None:
        """What comes from the draws' disagreement: for classes, the mutual information."""
        if self.data_uncertainty is None:
            return None
        return np.maximum(self.uncertainty - self.data_uncertainty, 0)


@dataclass(frozen=True)
class ClassPredictions(_Parts):
    probs: np.ndarray
    # The mean, over draws, of each draw's own entropy.
    data_uncertainty: np.ndarray | None = None
    samples_suffice, cdfs = True, None
    unit = "probability; uncertainties are in nats"

    @property
    def values(self) -> np.ndarray:
        return self.probs

    @property
    def uncertainty(self) -> np.ndarray:
        """The predictive entropy, in nats."""
        return entr(self.probs).sum(1)


@dataclass(frozen=True)
class ValuePredictions(_Parts):
    """In the `unit` that the network sees, `(target - scaling.mean) / scaling.std`.

    Uncertainties are variances, in the square of that unit.
    """

    mean: np.ndarray
    uncertainty: np.ndarray
    samples: np.ndarray
    data_uncertainty: np.ndarray | None = None
    # The log-density and the distribution function at each row's target. For a count, that is
    # the value nearest to a half within its step.
    log_density: np.ndarray | None = None
    cdf: np.ndarray | None = None
    # False for a short stretch of a long run, of which thinning kept too few draws to sample from.
    samples_suffice: bool = True
    scaling: Scaling = field(default_factory=Scaling, repr=False)
    unit: str = "standardised"
    # Makes the `cdfs`, if the mixture's components and their distribution function are known.
    tabulate: Callable[[], np.ndarray] | None = field(default=None, repr=False)

    @cached_property
    def cdfs(self) -> np.ndarray | None:
        """Each row's distribution function, as a table of `metrics.mixtures`."""
        return self.tabulate() if self.tabulate else None

    def in_target_units(self) -> "ValuePredictions":
        scaling, square = self.scaling, self.scaling.std**2
        return replace(
            self,
            mean=scaling.undo(self.mean),
            uncertainty=self.uncertainty * square,
            samples=scaling.undo(self.samples),
            data_uncertainty=None
            if self.data_uncertainty is None
            else self.data_uncertainty * square,
            log_density=None
            if self.log_density is None
            else self.log_density - np.log(scaling.std),
            scaling=Scaling(),
            unit="the target's unit",
            tabulate=None,
        )

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> "ValuePredictions":
        return cls(samples.mean(1), samples.var(1), samples)

    @property
    def values(self) -> np.ndarray:
        return self.samples


@dataclass(frozen=True)
class SeveralPredictions:
    """For several targets, by name. As arrays they have a second dimension of targets."""

    by_target: dict[str, Any]
    # Of all of a row's targets together.
    log_density: np.ndarray | None = None

    def __getattr__(self, name: str) -> Any:
        """`mean`, `samples` or `probs`."""
        if name not in ("mean", "samples", "probs"):
            raise AttributeError(name)
        return stacked([getattr(each, name) for each in self.by_target.values()])

    @cached_property
    def values(self) -> np.ndarray:
        return stacked([each.values for each in self.by_target.values()])

    @cached_property
    def cdfs(self) -> np.ndarray | None:
        tables = [each.cdfs for each in self.by_target.values()]
        return None if tables[0] is None else stacked(tables)

    @property
    def unit(self) -> str:
        return next(iter(self.by_target.values())).unit

    def in_target_units(self) -> "SeveralPredictions":
        return SeveralPredictions({n: each.in_target_units() for n, each in self.by_target.items()})

    @property
    def samples_suffice(self) -> bool:
        return all(each.samples_suffice for each in self.by_target.values())

    @property
    def uncertainty(self) -> np.ndarray:
        """This and the model's part are sums over the targets."""
        return np.sum([each.uncertainty for each in self.by_target.values()], 0)

    @property
    def model_uncertainty(self) -> np.ndarray:
        return np.sum([each.model_uncertainty for each in self.by_target.values()], 0)


def stacked(arrays: list[Any]) -> Any:
    folder = arrays[0].path.parent if isinstance(arrays[0], OnDisk) else None
    return by_rows(len(arrays[0]), lambda rows: np.stack([a[rows] for a in arrays], 1), folder)


Predictions = ClassPredictions | ValuePredictions | SeveralPredictions


def compared(predictions: Predictions) -> np.ndarray:
    """What distances are best taken between."""
    return predictions.values if predictions.cdfs is None else predictions.cdfs
