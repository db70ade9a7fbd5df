"""Measures whether the rows of one label are more alike than the rows of different labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bdlrun.data.own.table.cells import factorized
from bdlrun.data.own.table.numbers import plain_numbers

# A sample of this many rows still holds a hundred pairs of a table of ten million rows in pairs.
_MOST_ROWS = 50_000
# This many pairs of rows measure a correlation to about 0.03.
_MOST_PAIRS = 2_000
# Each pair is compared with this many rows of other labels, which makes small tables less noisy.
_COMPARISONS = 4
# A correlation must be this many standard errors above 0, since a table offers many to test.
_STANDARD_ERRORS = 4
# A column with one value in this fraction of its rows is constant within most labels by chance.
_FRACTION_OF_A_COMMON_VALUE = 0.9
# Numbers count up if they fill this fraction of their range.
_DENSITY_OF_SERIAL_NUMBERS = 0.8


class Clustering(NamedTuple):
    """How a set of labels bears on each column of a `Sample`."""

    # The intraclass correlation, or 0 where chance could explain it.
    correlations: np.ndarray
    # Whether the column varies, but has a single value for each label.
    is_constant: np.ndarray
    # Whether each label has a value that no other label has, which makes it a second name.
    is_alias: np.ndarray


class Sample:
    """Some rows of some columns, in which numbers are replaced by ranks and words by codes."""

    def __init__(self, columns: Sequence[pd.Series]) -> None:
        size = len(columns[0])
        # The seeds are fixed, because the kind of split must not depend on dataset.seed.
        self.rows = np.sort(np.random.default_rng(0).permutation(size)[:_MOST_ROWS])
        self.values = np.empty((len(self.rows), len(columns)), np.float32)
        self.is_number = np.zeros(len(columns), bool)
        self.is_fractional = np.zeros(len(columns), bool)
        self.may_be_classes = np.ones(len(columns), bool)
        for position, column in enumerate(columns):
            cells = column.iloc[self.rows]
            numbers = plain_numbers(cells)
            if 2 * np.isnan(numbers).sum() < len(numbers):
                self.is_number[position] = True
                self.is_fractional[position] = (numbers > np.floor(numbers)).any()
                self.may_be_classes[position] = are_serial(np.unique(numbers[~np.isnan(numbers)]))
                self.values[:, position] = pd.Series(numbers).rank(na_option="top")
            else:
                self.values[:, position] = factorized(cells)[0]
        commonest = [np.unique(values, return_counts=True)[1].max() for values in self.values.T]
        self._varies = np.array(commonest) < _FRACTION_OF_A_COMMON_VALUE * len(self.rows)

    def clustering(self, codes: np.ndarray) -> Clustering:
        """Compares pairs of rows of one label with pairs from neighbouring labels.

        `codes` number the labels of all rows in their natural order, with -1 for none. Neighbours
        are the comparison because a quantity also explains other columns: people of one age are
        alike, but hardly more so than people one year apart. Patient 17 is no more like patient 18
        than like anyone else.
        """
        random = np.random.default_rng(0)
        codes = codes[self.rows]
        rows = random.permutation(np.flatnonzero(codes >= 0))
        rows = rows[np.argsort(codes[rows], kind="stable")]
        _, starts, labels, sizes = np.unique(
            codes[rows], return_index=True, return_inverse=True, return_counts=True
        )
        values = self.values[rows]
        pairs = random.permutation(np.flatnonzero(np.diff(labels) == 0))[:_MOST_PAIRS]
        if len(pairs) < 2 or len(sizes) < 2:
            nothing = np.zeros(values.shape[1], bool)
            return Clustering(nothing.astype(float), nothing, nothing)

        def distances(partners: np.ndarray) -> np.ndarray:
            differences = values[partners] - values[pairs]
            return np.where(self.is_number, differences**2, differences != 0).mean(0, float)

        shape = (_COMPARISONS, len(pairs))
        neighbours = labels[pairs] + random.choice([-1, 1], shape)
        neighbours = np.where(neighbours == len(sizes), len(sizes) - 2, np.abs(neighbours))
        within = distances(pairs[None] + 1)
        to_neighbours = distances(starts[neighbours] + random.integers(sizes[neighbours]))
        to_any = distances(random.integers(len(rows), size=shape))
        # A rare label next to a common one can be further from it than two random rows are.
        gains = np.where(to_neighbours.mean(0) < to_any.mean(0), to_neighbours, to_any) - within
        is_significant = gains.mean(0) > _STANDARD_ERRORS * gains.std(0) / np.sqrt(len(pairs))
        correlations = np.zeros(values.shape[1])
        np.divide(gains.mean(0), to_any.mean(0), out=correlations, where=is_significant)

        is_constant = ~within.any(axis=0) & self._varies
        are_distinct = np.diff(np.sort(values[starts], axis=0), axis=0).all(axis=0)
        # Measurements differ for all labels too, but they are not whole numbers.
        return Clustering(
            correlations, is_constant, is_constant & are_distinct & ~self.is_fractional
        )


def are_serial(numbers: np.ndarray) -> bool:
    """Whether distinct, sorted numbers count up with few gaps, from 0, 1 or the like of 101."""
    is_dense = len(numbers) >= _DENSITY_OF_SERIAL_NUMBERS * (numbers[-1] - numbers[0] + 1)
    return bool(is_dense and numbers[0] >= 0 and numbers[0] % 100 <= 1 and not (numbers % 1).any())
