"""From a table's values to a network's inputs, as fitted to the training rows."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bdlrun.data.own.table.cells import key, tidy

# By column: float64 numbers, NaN if missing, or labels, empty if missing.
Values = dict[str, np.ndarray]
_DAYS_IN = {"day": 1.0, "week": 7.0, "year": 365.2425}


@dataclass(frozen=True)
class NumberInput:
    name: str
    unit: str = ""
    # The training median. None where the run had no table, so that nothing may be missing.
    fill: float | None = None

    @property
    def feature_names(self) -> list[str]:
        return [self.name]

    def fit(self, values: np.ndarray) -> "NumberInput":
        return replace(self, fill=float(np.nanmedian(values)))

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The features, and which rows were filled in."""
        missing = np.isnan(values)
        return np.where(missing, np.nan if self.fill is None else self.fill, values), missing


@dataclass(frozen=True)
class DateInput(NumberInput):
    """Its values are days since 1970. Each cycle adds the sine and cosine of the place in it."""

    # How the training file writes 01/02/2024, where that is known.
    order: str = ""
    cycles: list[str] = field(default_factory=lambda: list(_DAYS_IN))

    @property
    def feature_names(self) -> list[str]:
        waves = (f"{wave} of {cycle}" for cycle in self.cycles for wave in ("sine", "cosine"))
        return [self.name, *(f"{self.name} ({wave})" for wave in waves)]

    def fit(self, values: np.ndarray) -> "DateInput":
        """It keeps the cycles that the training rows go through twice, in steps that show them."""
        days = np.unique(values[~np.isnan(values)])
        step = np.median(np.diff(days)) if len(days) > 1 else np.inf
        cycles = [name for name in self.cycles if 3 * step < _DAYS_IN[name] <= np.ptp(days) / 2]
        return replace(self, fill=float(np.nanmedian(values)), cycles=cycles)

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        days, missing = super().encode(values)
        angles = [2 * np.pi * (values / _DAYS_IN[name] % 1) for name in self.cycles]
        # Rounded, because the last bits of a sine differ between machines.
        waves = [wave(angle).round(6) + 0.0 for angle in angles for wave in (np.sin, np.cos)]
        return np.column_stack([days, *map(np.nan_to_num, waves)]), missing


@dataclass(frozen=True)
class CategoryInput:
    name: str
    # "" stands for a missing label, which is a category of its own if training rows have it.
    categories: list[str] = field(default_factory=list)
    # Of the training rows. They stand in for a label that no training row has.
    shares: list[float] = field(default_factory=list)
    # Whether labels are different unless they are written alike. The repr is in the fingerprints
    # of stored runs, so later fields stay out of it.
    is_exact: bool = field(default=False, repr=False)

    @property
    def fold(self) -> Callable[[str], str]:
        return tidy if self.is_exact else key

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}={category or '(missing)'}" for category in self.categories]

    def fit(self, labels: np.ndarray) -> "CategoryInput":
        """Each under its commonest spelling. Whole numbers come first, in order of size."""
        counts = Counter(map(self.fold, labels))
        ranked = sorted(Counter(labels).items(), key=lambda pair: (-pair[1], pair[0]))
        spellings = {self.fold(label): label for label, _ in reversed(ranked)}
        order = sorted(counts, key=lambda text: (len(text) if text.isdecimal() else 1000, text))
        shares = [counts[label] / len(labels) for label in order]
        return replace(self, categories=[spellings[label] for label in order], shares=shares)

    def codes(self, labels: np.ndarray) -> np.ndarray:
        """Each label's place among the categories, or -1."""
        places = {self.fold(category): place for place, category in enumerate(self.categories)}
        return np.array([places.get(label, -1) for label in map(self.fold, labels)], np.int64)

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        codes = self.codes(values)
        return np.vstack([np.eye(len(self.shares)), self.shares])[codes], codes < 0


# How to read a column's cells and, once it is fitted, how to encode them.
Kind = NumberInput | CategoryInput


def _stored_kind(entry: Mapping[str, Any]) -> Kind:
    if "categories" in entry:
        return CategoryInput(**entry)
    return DateInput(**entry) if "cycles" in entry else NumberInput(**entry)


@dataclass(frozen=True)
class TableEncoding:
    inputs: tuple[Kind, ...]
    # The user's own spellings of a missing value.
    missing: tuple[str, ...] = ()
    # Where the training file had no header: the lists of its columns that new rows may have.
    layouts: tuple[tuple[str, ...], ...] = field(default=(), repr=False)
    # How the target columns are read, and the classes of each.
    targets: tuple[Kind, ...] = field(default=(), repr=False)
    target_classes: tuple[tuple[str, ...], ...] = field(default=(), repr=False)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "TableEncoding":
        """The inverse of `dataclasses.asdict`."""
        inputs, targets = (
            tuple(map(_stored_kind, stored.get(name, ()))) for name in ("inputs", "targets")
        )
        layouts, classes = (
            tuple(map(tuple, stored.get(n, ()))) for n in ("layouts", "target_classes")
        )
        return cls(inputs, tuple(stored["missing"]), layouts, targets, classes)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(name for column in self.inputs for name in column.feature_names)

    def encode(self, values: Values) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """`[rows, features]` before scaling, and for each column the rows that were filled in."""
        encoded = {column.name: column.encode(values[column.name]) for column in self.inputs}
        features = np.column_stack([features for features, _ in encoded.values()])
        return features, {name: filled for name, (_, filled) in encoded.items()}
