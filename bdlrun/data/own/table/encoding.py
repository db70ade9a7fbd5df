"""From a table's values to a network's inputs, as fitted to the training rows."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bdlrun.data.own.table.cells import commonest_spellings
from bdlrun.data.own.table.kinds import Kind
from bdlrun.data.own.table.values import Values


@dataclass(frozen=True)
class NumberInput:
    name: str
    unit: str = ""
    # The training median. None where the run had no table, so that nothing may be missing.
    fill: float | None = None

    @property
    def kind(self) -> Kind:
        return Kind(self.name, True, self.unit)

    @property
    def feature_names(self) -> list[str]:
        return [self.name]

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The features, and which rows were filled in."""
        missing = np.isnan(values)
        return np.where(missing, np.nan if self.fill is None else self.fill, values), missing


@dataclass(frozen=True)
class CategoryInput:
    name: str
    # "" stands for a missing label, which is a category of its own if training rows have it.
    categories: list[str]
    # Of the training rows. They stand in for a label that no training row has.
    shares: list[float]
    # The repr is in the fingerprints of stored runs, so later fields stay out of it.
    is_exact: bool = field(default=False, repr=False)

    @property
    def kind(self) -> Kind:
        return Kind(self.name, False, is_exact=self.is_exact)

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}={category or '(missing)'}" for category in self.categories]

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fold = self.kind.fold
        places = {fold(category): place for place, category in enumerate(self.categories)}
        codes = np.array([places.get(fold(label), -1) for label in values], np.int64)
        return np.vstack([np.eye(len(places)), self.shares])[codes], codes < 0


@dataclass(frozen=True)
class TableEncoding:
    inputs: tuple[NumberInput | CategoryInput, ...]
    # The user's own spellings of a missing value.
    missing: tuple[str, ...] = ()
    # Where the training file had no header: the lists of its columns that new rows may have.
    layouts: tuple[tuple[str, ...], ...] = field(default=(), repr=False)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "TableEncoding":
        """The inverse of `dataclasses.asdict`."""
        inputs = (
            CategoryInput(**entry) if "categories" in entry else NumberInput(**entry)
            for entry in stored["inputs"]
        )
        layouts = tuple(map(tuple, stored.get("layouts", ())))
        return cls(tuple(inputs), tuple(stored["missing"]), layouts)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(name for column in self.inputs for name in column.feature_names)

    def encode(self, values: Values) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """`[rows, features]` before scaling, and for each column the rows that were filled in."""
        encoded = {column.name: column.encode(values[column.name]) for column in self.inputs}
        features = np.column_stack([features for features, _ in encoded.values()])
        return features, {name: filled for name, (_, filled) in encoded.items()}


def fit_input(kind: Kind, values: np.ndarray) -> NumberInput | CategoryInput:
    if kind.is_number:
        return NumberInput(kind.name, kind.unit, float(np.nanmedian(values)))
    spellings, counts = commonest_spellings(values, kind.fold), Counter(map(kind.fold, values))
    shares = [counts[label] / len(values) for label in spellings]
    return CategoryInput(kind.name, list(spellings.values()), shares, kind.is_exact)
