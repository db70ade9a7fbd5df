"""The scale on which a network that was given gets its inputs and targets."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import nn

from bdlrun.bayes.likelihoods import Likelihood
from bdlrun.data import Dataset, Scaling
from bdlrun.data.deep_pictures import white_level
from bdlrun.errors import UsageError
from bdlrun.experiment import given_weights
from bdlrun.experiment.given_weights import PLAINLY

# Weights above this misfit say nothing of their scale.
_BETTER_THAN_A_CONSTANT = 0.9
# Outputs with so many times the misfit are in other units, however badly they fit in their own.
_OTHER_UNITS = 5


class Standardised(NamedTuple):
    inputs: bool
    targets: bool

    @property
    def setting(self) -> bool | str:
        """As `dataset.standardize` has it."""
        if self.inputs == self.targets:
            return self.inputs
        return "inputs" if self.inputs else "targets"


def as_given(dataset: Dataset) -> Dataset:
    """A folder's pictures run from 0 to 1."""
    white = white_level(dataset.train.inputs.max()) if dataset.framing else 1.0
    return replace(dataset, input_scaling=Scaling(std=np.array(white)))


def columns_in(mask: np.ndarray, dataset: Dataset) -> list[int]:
    """From a mask over one row to the features or channels, which have a scale each."""
    if not (axes := dataset.input_scaling.mean.ndim):
        return []
    return np.unique(np.nonzero(mask)[mask.ndim - axes]).tolist()


def with_unscaled(dataset: Dataset, columns: Sequence[int]) -> Dataset:
    if not (columns and dataset.input_scaling.mean.ndim):
        return dataset
    mean, std = dataset.input_scaling.mean.copy(), dataset.input_scaling.std.copy()
    if max(columns) >= len(mean):
        raise UsageError(
            f"model.unscaled_columns has {max(columns)}, and the inputs have {len(mean)} columns. "
            f"Count them from 0 to {len(mean) - 1}."
        )
    mean[columns], std[columns] = 0, as_given(dataset).input_scaling.std
    return replace(dataset, input_scaling=Scaling(mean, std))


@dataclass
class Scales:
    """How the given weights fit the training rows on each scale that the run may use."""

    module: nn.Module
    likelihood: Likelihood
    # With all that may be standardised standardised.
    dataset: Dataset
    allowed: Collection[Standardised]

    def on(self, which: Standardised) -> Dataset:
        dataset = self.dataset if which.inputs else as_given(self.dataset)
        return dataset if which.targets else replace(dataset, target_scaling=Scaling())

    @cached_property
    def misfits(self) -> dict[Standardised, float]:
        return {
            which: given_weights.misfit(self.module, self.on(which), self.likelihood)
            for which in self.allowed
        }

    @property
    def best(self) -> Standardised:
        return min(self.allowed, key=self.misfits.__getitem__)

    @cached_property
    def weights_fit(self) -> bool:
        return self.misfits[self.best] < PLAINLY and given_weights.beats_chance(
            self.module, self.on(self.best), self.likelihood
        )

    def choose(self, last: list[str], keeps_body: bool, keeps_head: bool | None) -> Standardised:
        """Kept weights get the scale on which they fit, or else the values as they were given.

        `keeps_head` is None for a last layer that is kept with its body, but may be new.
        """
        has_units = len({which.targets for which in self.allowed}) > 1
        usual = Standardised(not keeps_body, not (keeps_head and has_units))
        misfits, best = self.misfits, self.best
        if keeps_body or keeps_head:
            limit = min(_BETTER_THAN_A_CONSTANT, PLAINLY * misfits[usual])
            if misfits[best] < limit or self.weights_fit:
                return Standardised(
                    best.inputs or usual.inputs, best.targets or keeps_head is False
                )
        given, standardised = (usual._replace(inputs=each) for each in (False, True))
        if misfits[standardised] == math.inf > misfits[given]:  # as under a square root
            usual = given
        elif keeps_body and given_weights.features_suit_better(
            self.module, last, self.on(standardised), self.on(given)
        ):
            usual = standardised
        raw = usual._replace(targets=False)
        is_raw = keeps_head is None and has_units and _OTHER_UNITS * misfits[raw] < misfits[usual]
        return raw if is_raw else usual
