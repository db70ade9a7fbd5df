"""All that scoring has to know of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from bdlrun.metrics.predictions import Predictions
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.settings import EvaluationSettings

Metrics = dict[str, float]
Arrays = dict[str, np.ndarray]
# The outputs of all stored draws for some rows, a few draws at a time.
OutputsOf = Callable[[Any], Iterable[Tensor]]


@dataclass(frozen=True)
class Scorer(ABC):
    """Outputs are `[draws, rows, outputs]`. Values are what `predictions.npz` and files hold."""

    likelihood: Any
    scaling: Scaling
    class_names: tuple[str, ...]
    # Whether a quantity's distances are between samples even where the mixtures are known.
    by_samples: bool = field(default=False, kw_only=True)

    # The names of the values, of the distance to judge by, and of the three uncertainties.
    values_name: ClassVar[str]
    distance: ClassVar[str]
    # What a checked reference's error must be under, unless the user says otherwise.
    tolerance: ClassVar[float]
    # How many rows the chains' own predictions are compared on.
    compared_rows: ClassVar[int]
    uncertainty_names: ClassVar[tuple[str, str, str]]

    @abstractmethod
    def terms(self, outputs: Tensor, targets: Tensor | None) -> dict[str, Tensor]:
        """What each draw adds to the running sums. `components` is kept of some draws instead."""

    @abstractmethod
    def predictions(
        self, means: Arrays, components: Any, draws: int, rng: np.random.Generator
    ) -> Predictions:
        """From the means of the terms."""

    @abstractmethod
    def from_values(self, values: np.ndarray) -> Predictions: ...

    @abstractmethod
    def against_targets(
        self, predictions: Any, targets: np.ndarray, settings: EvaluationSettings
    ) -> Metrics: ...

    @abstractmethod
    def distances(self, ours: np.ndarray, theirs: np.ndarray) -> Metrics:
        """Between the `values` of two predictions, or between their `cdfs`."""

    @abstractmethod
    def pooled(self, parts: Sequence[np.ndarray], size: int = 0) -> np.ndarray:
        """The same of an even mixture. Samples are cut down to `size` quantiles, if given."""

    @abstractmethod
    def quality(self, values: np.ndarray, targets: np.ndarray) -> tuple[Metrics, bool]:
        """A reference's own score, and whether that is better than a constant's."""

    @abstractmethod
    def arrays(self, predictions: Any) -> Arrays:
        """For `predictions.npz`."""

    @abstractmethod
    def columns(self, rows: Tensor, outputs_of: OutputsOf, draws: int, interval: float) -> Arrays:
        """For `bdlrun predict`."""

    @abstractmethod
    def diagnosed(self, traces: np.ndarray) -> np.ndarray:
        """For each row of `[chains, draws, rows, outputs]`, the output that R-hat is taken of."""

    @abstractmethod
    def unit_of(self, column: str) -> str | None:
        """Of one of the `columns`."""

    def with_distances(self, form: str) -> Self:
        """`form` is `evaluation.distances`."""
        return replace(self, by_samples=form == "samples")

    def blank_targets(self, rows: int) -> Tensor:
        return torch.zeros(rows, dtype=torch.int64 if self.class_names else torch.float64)

    def traced(self, outputs: Tensor) -> Tensor:
        return outputs

    def standardised(self, values: np.ndarray) -> np.ndarray:
        return values

    def stored(self, predictions: Any) -> Arrays:
        """The `arrays`, with the two parts of the uncertainty."""
        parts = {"data": predictions.data_uncertainty, "model": predictions.model_uncertainty}
        unit = float(self.scaling.std) ** 2
        found = {f"{name}_uncertainty": p * unit for name, p in parts.items() if p is not None}
        return self.arrays(predictions) | found

    def uncertainties(self, predictions: Any) -> Metrics:
        """Means over rows of the whole uncertainty, the data's part and the model's."""
        parts = predictions.uncertainty, predictions.data_uncertainty, predictions.model_uncertainty
        named, unit = zip(self.uncertainty_names, parts, strict=True), float(self.scaling.std) ** 2
        return {name: unit * float(part.mean()) for name, part in named if part is not None}
