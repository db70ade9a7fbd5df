"""Fitting the data to a network that was given: its layout, its scale, and the weights it keeps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun.bayes.likelihoods import Likelihood
from bdlrun.data import Dataset, Scaling
from bdlrun.errors import UsageError
from bdlrun.experiment import for_torchvision
from bdlrun.experiment import given_weights as evidence
from bdlrun.models import adoption, build_model, weights
from bdlrun.models.definition import holds_constants
from bdlrun.settings import (
    ArraysSettings,
    DatasetSettings,
    GivenModelSettings,
    LikelihoodSettings,
    OwnDataSettings,
    ProblemSettings,
    TorchvisionSettings,
)
from bdlrun.support.remarks import Remark
from bdlrun.support.wording import listed

Load = Callable[[DatasetSettings], Dataset]
LikelihoodOf = Callable[..., Likelihood]
_STANDARDIZE: dict[tuple[bool, bool], bool | str] = {
    (True, True): True,
    (True, False): "inputs",
    (False, True): "targets",
}
_MAY_EXPECT_RAW = Remark(
    "may_expect_raw_inputs",
    "The model holds fixed tensors, and gets standardised inputs. If they expect the raw ones, as "
    "a normalisation of its own would, use dataset.standardize=targets.",
)
_RANDOM_BODY = Remark(
    "random_body",
    "What is not inferred keeps random values. For trained ones, use model.weights=DEFAULT.",
)
_BUILT_IN_SCALE = Remark(
    "built_in_scale",
    "The kept weights are given the inputs on this dataset's own scale. If they were trained on "
    "another, rescale the inputs in the model, or use dataset=arrays.",
)
_DISCARDED = Remark(
    "discarded_weights",
    "The given weights have plainly been trained, and those that are inferred are thrown away for "
    "a fresh initialisation. To start from them, use model.start=weights.",
)


@dataclass(frozen=True)
class Pairing:
    """`settings` have no `auto` left in them, and `fingerprint` is of the data that they load."""

    settings: DatasetSettings
    dataset: Dataset
    fingerprint: str
    module: nn.Module
    likelihood: Likelihood
    # The inferred parameters that start from their given values.
    kept: frozenset[str] = frozenset()
    expects_own_inputs: bool = False
    notes: Sequence[Remark] = ()
    warnings: Sequence[Remark] = ()


def as_built_in(settings: Any) -> Any:
    """What `auto` means for a model that brings no weights and takes any layout."""
    if isinstance(settings, ArraysSettings) and settings.layout == "auto":
        settings = replace(settings, layout="images")
    is_open = isinstance(settings, OwnDataSettings) and settings.standardize == "auto"
    return replace(settings, standardize=True) if is_open else settings


def pair(
    config: ProblemSettings, load: Load, module: nn.Module | None, likelihood_of: LikelihoodOf
) -> Pairing:
    """A module that takes the rows as they were given gets them so. Another gets images."""
    settings, is_torchvision = config.dataset, isinstance(config.model, TorchvisionSettings)
    if is_torchvision or not (isinstance(settings, ArraysSettings) and settings.layout == "auto"):
        return _pair(config, load, module, likelihood_of)
    found, errors = [], []
    loaded: dict[str, Dataset] = {}

    def once(each: DatasetSettings) -> Dataset:
        return loaded.get(repr(each)) or loaded.setdefault(repr(each), load(each))

    for layout in ("given", "images"):
        own = replace(config, dataset=replace(settings, layout=layout))
        if not once(as_built_in(own.dataset)).as_given and layout == "given":
            return _pair(own, once, module, likelihood_of)
        try:
            found.append(_pair(own, once, module, likelihood_of))
        except UsageError as error:
            errors.append(error)
        if found and (found[0].expects_own_inputs or not _are_pictures(found[0])):
            break
    if not found:
        raise min(errors, key=lambda error: isinstance(error, adoption.ShapeError))
    return found[-1]


def _are_pictures(given: Pairing) -> bool:
    """Then they have one scale for all pixels, if the module also takes them as images."""
    has_filters = any(tensor.dim() == 4 for tensor in given.module.parameters())
    return has_filters or given.dataset.train.inputs.dtype == np.uint8


def _pair(
    config: ProblemSettings, load: Load, given: nn.Module | None, likelihood_of: LikelihoodOf
) -> Pairing:
    model, settings = config.model, for_torchvision.dataset_settings(config)
    assert isinstance(model, GivenModelSettings)
    dataset = load(as_built_in(settings))
    classes = len(dataset.class_names)
    outputs = likelihood_of(dataset).model_outputs
    if given is None:
        module = build_model(model, dataset.input_shape, outputs, dataset.vocabulary_size)
    else:
        module = adoption.own_copy(given)
    # Before the first pass, since a network may not even run on another scale than its own.
    is_asked = model.start == "weights" or model.infer != "all" or config.prior.mean == "weights"
    keeps = is_asked or evidence.has_frozen_matrix(module) or evidence.has_statistics(module)
    is_open = isinstance(settings, OwnDataSettings) and settings.standardize == "auto"
    rows = _some_rows(evidence.unscaled(dataset) if is_open and keeps else dataset)
    may_be_one = (
        config.likelihood.kind == "auto"
        and (classes, outputs) == (2, 2)
        and not dataset.target_names
    )
    allowed, remedy = (
        (outputs, 1) if may_be_one else (outputs,),
        _outputs_remedy(config.likelihood, dataset),
    )
    outputs = adoption.count_outputs(module, rows, allowed, remedy)
    last, notes = _choose_inferred(module, model, rows)
    keeps |= evidence.has_frozen_matrix(module)
    fresh_layer = f"{getattr(module, 'fresh_layer', '')}."
    names = [name for name in weights.inferred(module) if not name.startswith(fresh_layer)]
    kept, warnings = frozenset(names if model.start == "weights" else ()), list[Remark]()

    if is_open:
        if not is_asked and holds_constants(module):
            keeps, warnings = _expects_raw_inputs(module, last, dataset, keeps)
        matrices = [name for name in last if module.get_parameter(name).ndim > 1]
        is_fresh = all(name in weights.inferred(module).keys() - kept for name in matrices)
        is_fresh &= config.prior.mean == "zero" or bool(fresh_layer[:-1])
        which = _STANDARDIZE.get((not keeps, is_fresh or bool(classes)), False)
        settings = replace(settings, standardize=which)  # type: ignore[call-arg]
        if which is not True:
            dataset = load(as_built_in(settings))
            notes.append(_unscaled_note(which))
    fingerprint = dataset.fingerprint
    if isinstance(model, TorchvisionSettings):
        dataset = replace(
            dataset, input_scaling=Scaling(std=np.array(for_torchvision.white(dataset)))
        )
        notes.insert(0, for_torchvision.note(model, module))
        warnings += [_RANDOM_BODY] * (not model.weights and model.infer != "all")
    elif keeps and not isinstance(settings, OwnDataSettings):
        notes.append(_BUILT_IN_SCALE)
    trials = adoption.trial_outputs(module, _some_rows(dataset))
    likelihood = likelihood_of(dataset, outputs)
    if config.likelihood.kind != "custom":
        _check_range(module, trials, dataset)
    has_body = any(name not in last and module.get_parameter(name).ndim > 1 for name in names)
    if (
        names
        and not kept
        and (
            (has_body and evidence.has_statistics(module))
            or evidence.outputs_fit(module, dataset, likelihood)
            or evidence.features_fit(module, last, dataset)
        )
    ):
        warnings.append(_DISCARDED)
    found = dataset, fingerprint, module, likelihood, kept, keeps
    return Pairing(as_built_in(settings), *found, notes, warnings)


def _outputs_remedy(settings: LikelihoodSettings, dataset: Dataset) -> Callable[[int], str]:
    """For a module with so many outputs: the keys that suit it, if there are any."""
    targets, classes = dataset.target_count, len(dataset.class_names)
    has_noise = not classes and settings.kind in ("auto", "gaussian", "student_t")

    def remedy(found: int) -> str:
        if has_noise and found == targets:
            return "For means alone, use likelihood.noise_std=shared, or likelihood.noise_std=0.1."
        if has_noise and found == 2 * targets:
            return "For means and deviations, use likelihood.noise_std=null."
        if classes == 2 and targets == 1 and found <= 2 and settings.kind != "custom":
            return "To have one logit as well as two accepted, use likelihood=auto."
        if settings.kind == "custom" and found % targets == 0:
            return f"Use likelihood.outputs={found // targets}, if your likelihood takes those."
        return "Change the size of its last layer."

    return remedy


def _choose_inferred(
    module: nn.Module, model: GivenModelSettings, rows: Tensor
) -> tuple[list[str], list[Remark]]:
    """Returns the parameters of the last layer, and a note if the choice is not the module's."""
    last, before = weights.last_layer(module, rows), list(weights.inferred(module))
    if model.infer == "all":
        weights.infer_only(module, set(before) - set(weights.cut_off_by_no_grad(module, rows)))
    else:
        is_last = model.infer == "last_layer"
        weights.infer_only(module, last if is_last else weights.matching(module, model.infer))
    after = list(weights.inferred(module))
    note = Remark("inferred", f"Only these parameters are inferred: {listed(after)}.")
    return last, [note] * (after != before)


def _expects_raw_inputs(
    module: nn.Module, last: list[str], dataset: Dataset, presumably: bool
) -> tuple[bool, list[Remark]]:
    """Fixed tensors may be trained weights, or random features. The training rows may tell."""
    raw, scaled = (
        evidence.feature_error(module, last, each) for each in (evidence.unscaled(dataset), dataset)
    )
    if min(raw, scaled) < evidence.PLAINLY * max(raw, scaled) < math.inf:
        return raw < scaled, []
    mean, std = dataset.input_scaling.mean, dataset.input_scaling.std
    is_far = (np.abs(mean) > std).any() or (np.abs(np.log(std)) > 1).any()
    return presumably, [_MAY_EXPECT_RAW] * bool(is_far and not presumably)


def _some_rows(dataset: Dataset) -> Tensor:
    """Three, spread over the training rows, which may be sorted."""
    inputs = dataset.train.inputs[:: max(1, len(dataset.train) // 3)][:3]
    return torch.from_numpy(dataset.network_inputs(inputs))


def _unscaled_note(which: bool | str) -> Remark:
    left = {"inputs": "targets", "targets": "inputs"}.get(str(which), "inputs and targets")
    text = (
        f"The {left} are not standardised, because the model keeps weights that expect their own "
        "scale. dataset.standardize=true overrides this."
    )
    return Remark("unscaled", text)


def _check_range(module: nn.Module, trials: Tensor, dataset: Dataset) -> None:
    are_probabilities = adoption.are_probabilities(trials)
    if dataset.class_names and are_probabilities:
        raise UsageError(
            "The model's outputs are already probabilities, and bdlrun would take them for logits. "
            "Remove the softmax or sigmoid at its end, and return the logits."
        )
    if dataset.class_names and adoption.is_a_log_probability(trials):
        adoption.read_as_log_probability(module)
    targets = dataset.network_targets(dataset.train)
    if are_probabilities and targets is not None and (targets.min() < -0.5 or targets.max() > 1.5):
        raise UsageError(
            "The model's outputs are probabilities, between 0 and 1, so they cannot reach the "
            f"targets, which it sees from {targets.min():.3g} to {targets.max():.3g}. Remove the "
            "sigmoid or softmax at its end. If the targets are shares, use "
            "dataset.standardize=inputs."
        )
