"""The scale on which a network that was given gets its inputs and targets."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from torch import nn

from bdlrun import given_weights
from bdlrun.core.network.differentiating import differentiates
from bdlrun.core.remarks import Remark
from bdlrun.data import Dataset
from bdlrun.data.deep_pictures import white_level
from bdlrun.given_weights import PLAINLY
from bdlrun.likelihoods import Likelihood
from bdlrun.models.input_use import InputUse
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.settings import DatasetSettings, OwnDataSettings, ProblemSettings

# Weights above this misfit say nothing of their scale.
_BETTER_THAN_A_CONSTANT = 0.9
# Outputs with so many times the misfit are in other units, however badly they fit in their own.
_OTHER_UNITS = 5
# A last layer that is kept only because its body is may have been trained, or may be new.
Head = Literal["kept", "fresh", "unknown"]


class Standardised(NamedTuple):
    inputs: bool
    targets: bool

    @property
    def setting(self) -> bool | str:
        """As `dataset.standardize` has it."""
        if self.inputs == self.targets:
            return self.inputs
        return "inputs" if self.inputs else "targets"


def is_open(settings: DatasetSettings) -> bool:
    return isinstance(settings, OwnDataSettings) and settings.standardize == "auto"


def allowed_scales(
    settings: DatasetSettings, dataset: Dataset, likelihood: Likelihood
) -> list[Standardised]:
    if not is_open(settings):
        return [Standardised(True, True)]
    targets = (True, False) if likelihood.is_unbounded and not dataset.class_names else (True,)
    return [Standardised(inputs, each) for inputs in (False, True) for each in targets]


def as_given(dataset: Dataset) -> Dataset:
    """A folder's pictures run from 0 to 1."""
    white = white_level(dataset.train.inputs.max()) if dataset.preprocessor.framing else 1.0
    return dataset.with_preprocessor(input_scaling=Scaling(std=np.array(white)))


@dataclass
class Scales:
    """How the given weights fit the training rows on each scale that the run may use."""

    module: nn.Module
    likelihood: Likelihood
    # With all that may be standardised standardised.
    dataset: Dataset
    allowed: Collection[Standardised]

    def on(self, which: Standardised) -> given_weights.SomeRows:
        dataset = self.dataset if which.inputs else as_given(self.dataset)
        dataset = dataset if which.targets else dataset.with_preprocessor(target_scaling=Scaling())
        return given_weights.some_rows(dataset.training_rows(), len(dataset.class_names))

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
        return given_weights.beats_chance(self.module, self.on(self.best), self.likelihood)

    def choose(self, last: list[str], has_body: bool, head: Head) -> Standardised:
        """Kept weights get the scale on which they fit, or else the values as they were given."""
        may_be_raw = Standardised(False, False) in self.allowed
        usual = Standardised(inputs=not has_body, targets=not (head == "kept" and may_be_raw))
        misfits, best = self.misfits, self.best
        limit = min(_BETTER_THAN_A_CONSTANT, PLAINLY * misfits[usual])
        if has_body and (misfits[best] < limit or self.weights_fit):
            return best._replace(targets=True) if head == "fresh" else best
        given, standardised = usual._replace(inputs=False), usual._replace(inputs=True)
        if misfits[standardised] == math.inf > misfits[given]:  # as under a square root
            usual = given
        elif has_body and given_weights.features_suit_better(
            self.module, last, self.on(standardised), self.on(given)
        ):
            usual = standardised
        raw = usual._replace(targets=False)
        if head == "unknown" and may_be_raw and _OTHER_UNITS * misfits[raw] < misfits[usual]:
            return raw
        return usual


def keeps_body(module: nn.Module, config: ProblemSettings, start: str) -> bool:
    has_frozen_matrix = any(p.ndim > 1 and not p.requires_grad for p in module.parameters())
    return start == "weights" or config.prior.mean == "weights" or has_frozen_matrix


def standardize_setting(
    scales: Scales, config: ProblemSettings, start: str, last: list[str], use: InputUse | None
) -> bool | str:
    """The value of `dataset.standardize`."""
    module, dataset = scales.module, scales.dataset
    # Separate scales would break the tie between a function and its slopes.
    if differentiates(module):
        return "targets" if dataset.class_names else False
    is_frozen = any(p.ndim > 1 and not p.requires_grad for p in map(module.get_parameter, last))
    is_asked = getattr(config.model, "start", None) == "weights" or config.prior.mean == "weights"
    head: Head = "kept" if is_asked or is_frozen else "unknown" if start == "weights" else "fresh"
    has_body = keeps_body(module, config, start) or bool(use and use.has_fixed_layer)
    which = scales.choose(last, has_body, head)
    return which._replace(
        inputs=which.inputs or not dataset.preprocessor.are_inputs_scalable
    ).setting


def unscaled_note(which: bool | str) -> Remark:
    left = {"inputs": "targets", "targets": "inputs"}.get(str(which), "inputs and targets")
    text = (
        f"The {left} are not standardised, because the model expects them as they were given. "
        "dataset.standardize=true overrides this."
    )
    return Remark("unscaled", text)
