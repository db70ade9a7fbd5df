"""Fitting the data to a network that was given: its layout, its scale, and the weights it keeps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import entr
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bdlrun.bayes.likelihoods import Likelihood, build_likelihood
from bdlrun.data import Dataset, Scaling
from bdlrun.errors import UsageError
from bdlrun.models import adoption, build_model, weights
from bdlrun.models.torchvision import preprocessing_of
from bdlrun.settings import (
    ArraysSettings,
    DatasetSettings,
    GivenModelSettings,
    ImagesSettings,
    OwnDataSettings,
    ProblemSettings,
    TorchvisionSettings,
    checks,
)
from bdlrun.support.remarks import Remark

Load = Callable[[DatasetSettings], Dataset]
_STANDARDIZE: dict[tuple[bool, bool], bool | str] = {
    (True, True): True,
    (True, False): "inputs",
    (False, True): "targets",
}
_ROWS_TO_JUDGE_FIT, _VALUES_TO_JUDGE_FIT = 256, 5_000_000
_BUILT_IN_SCALE = Remark(
    "built_in_scale",
    "The kept weights are given the inputs on this dataset's own scale. If they were trained on "
    "another, rescale the inputs in the model, or use dataset=arrays.",
)
_DISCARDED = Remark(
    "discarded_weights",
    "The given weights plainly fit the data, and those that are inferred are thrown away for a "
    "fresh initialisation. To start from them, use model.start=weights.",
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
    notes: tuple[Remark, ...] = ()
    warnings: tuple[Remark, ...] = ()


def as_built_in(settings: Any) -> Any:
    """What `auto` means for a model that brings no weights and takes any layout."""
    if isinstance(settings, ArraysSettings) and settings.layout == "auto":
        settings = replace(settings, layout="images")
    is_open = isinstance(settings, OwnDataSettings) and settings.standardize == "auto"
    return replace(settings, standardize=True) if is_open else settings


def pair(config: ProblemSettings, load: Load, module: nn.Module | None) -> Pairing:
    """A module that takes the rows as they were given gets them so. Another gets images."""
    settings, is_torchvision = config.dataset, isinstance(config.model, TorchvisionSettings)
    if is_torchvision or not (isinstance(settings, ArraysSettings) and settings.layout == "auto"):
        return _pair(config, load, module)
    found, errors = [], []
    loaded: dict[str, Dataset] = {}

    def once(each: DatasetSettings) -> Dataset:
        return loaded.get(repr(each)) or loaded.setdefault(repr(each), load(each))

    for layout in ("given", "images"):
        own = replace(config, dataset=replace(settings, layout=layout))
        if not once(as_built_in(own.dataset)).as_given and layout == "given":
            return _pair(own, once, module)
        try:
            found.append(_pair(own, once, module))
        except UsageError as error:
            errors.append(error)
        # Bytes are pictures, with one scale for all pixels, unless weights expect them as given.
        if found and (found[0].dataset.train.inputs.dtype != np.uint8 or found[0].notes):
            break
    if not found:
        raise min(errors, key=lambda error: isinstance(error, adoption.ShapeError))
    return found[-1]


def _pair(config: ProblemSettings, load: Load, given: nn.Module | None) -> Pairing:
    model, settings = config.model, _for_torchvision(config)
    assert isinstance(model, GivenModelSettings)
    dataset = load(as_built_in(settings))
    classes = len(dataset.class_names)
    outputs = build_likelihood(config.likelihood, classes).outputs
    if given is None:
        module = build_model(model, dataset.input_shape, outputs, dataset.vocabulary_size)
    else:
        module = adoption.own_copy(given)
    # Before the first pass, since a network may not even run on another scale than its own.
    scales_inputs = not _expects_own_inputs(module, model)
    is_open = isinstance(settings, OwnDataSettings) and settings.standardize == "auto"
    rows = _some_rows(dataset, raw=is_open and not scales_inputs)
    outputs = adoption.count_outputs(module, rows, (outputs, 1) if classes == 2 else (outputs,))
    last = weights.last_layer(module, rows)
    if model.infer != "all":
        is_last = model.infer == "last_layer"
        weights.infer_only(module, last if is_last else weights.matching(module, model.infer))
    fresh_layer = f"{getattr(module, 'fresh_layer', '')}."
    names = [name for name in weights.inferred(module) if not name.startswith(fresh_layer)]
    kept = frozenset(names if model.start == "weights" else ())

    notes = []
    if is_open:
        matrices = [name for name in last if module.get_parameter(name).ndim > 1]
        is_fresh = all(name in weights.inferred(module).keys() - kept for name in matrices)
        which = _STANDARDIZE.get((scales_inputs, is_fresh or bool(classes)), False)
        settings = replace(settings, standardize=which)  # type: ignore[call-arg]
        if which is not True:
            dataset = load(as_built_in(settings))
            notes.append(_unscaled_note(which))
    elif not scales_inputs and not isinstance(settings, OwnDataSettings):
        notes.append(_BUILT_IN_SCALE)
    fingerprint = dataset.fingerprint
    if isinstance(model, TorchvisionSettings):
        dataset = replace(dataset, input_scaling=Scaling(std=np.array(_white(dataset))))
        notes = [_torchvision_note(model, module)]
    trials = adoption.trial_outputs(module, _some_rows(dataset))
    likelihood = build_likelihood(config.likelihood, classes, outputs)
    _check_range(module, trials, dataset)
    is_discarded = names and not kept and _weights_fit(module, dataset, likelihood)
    warnings = (_DISCARDED,) if is_discarded else ()
    settings = as_built_in(settings)
    return Pairing(settings, dataset, fingerprint, module, likelihood, kept, tuple(notes), warnings)


def _some_rows(dataset: Dataset, raw: bool = False, count: int = 3) -> Tensor:
    """Spread over the training rows, which may be sorted."""
    inputs = dataset.train.inputs[:: max(1, len(dataset.train) // count)][:count]
    return torch.from_numpy((_unscaled(dataset) if raw else dataset).network_inputs(inputs))


def _unscaled(dataset: Dataset) -> Dataset:
    return replace(dataset, input_scaling=Scaling(std=np.array(255.0 if dataset.framing else 1.0)))


def _expects_own_inputs(module: nn.Module, model: GivenModelSettings) -> bool:
    has_frozen = any(
        not p.requires_grad and p.dim() > 1 for p in module.parameters() if not is_lazy(p)
    )
    has_statistics = any(getattr(each, "num_batches_tracked", None) for each in module.modules())
    return model.start == "weights" or model.infer != "all" or has_frozen or has_statistics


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


@torch.no_grad()
def _weights_fit(module: nn.Module, dataset: Dataset, likelihood: Likelihood) -> bool:
    """Whether the given weights do far better than a constant, on the raw scale or the run's."""
    count = np.clip(_VALUES_TO_JUDGE_FIT // dataset.train.inputs[0].size, 16, _ROWS_TO_JUDGE_FIT)
    rows = dataset.train.take(np.random.default_rng(0).permutation(len(dataset.train))[:count])
    assert rows.targets is not None
    for scaled in (dataset, _unscaled(dataset)):
        try:
            outputs = module(torch.from_numpy(scaled.network_inputs(rows.inputs)))
        except Exception:  # it need not run on the scale that the run does not use
            continue
        if dataset.class_names:
            shares = np.bincount(rows.targets) / len(rows)
            log_probs = likelihood.log_prob(outputs, torch.from_numpy(rows.targets))
            if -log_probs.mean() < 0.75 * entr(shares).sum():
                return True
        else:
            means = likelihood.distribution(outputs).mean.numpy()
            errors = [
                np.square(m - rows.targets) for m in (means, scaled.target_scaling.undo(means))
            ]
            if min(map(np.mean, errors)) < rows.targets.var() / 2:
                return True
    return False


def _for_torchvision(config: ProblemSettings) -> DatasetSettings:
    """The network does its own preprocessing, but a folder's pictures are cut as they are read."""
    model, settings = config.model, config.dataset
    if not isinstance(model, TorchvisionSettings) or not isinstance(settings, OwnDataSettings):
        return settings
    if settings.standardize in (True, "inputs"):
        raise UsageError(
            "model=torchvision normalises pictures as its weights expect. Leave "
            "dataset.standardize out."
        )
    if isinstance(settings, ImagesSettings):
        size, resize, interpolation = preprocessing_of(model).framing
        checks.require(
            settings.size in (None, size), "dataset.size", settings.size, "left out: set model.size"
        )
        interpolation = settings.interpolation.replace("auto", interpolation)
        resize = settings.resize or resize
        settings = replace(settings, size=size, resize=resize, interpolation=interpolation)
    return replace(settings, standardize="targets") if settings.standardize == "auto" else settings


def _white(dataset: Dataset) -> float:
    low, high = float(dataset.train.inputs.min()), float(dataset.train.inputs.max())
    if low < 0 or high > 255:
        raise UsageError(
            f"model=torchvision takes plain pixels, and those of {dataset.name} run from {low:.3g} "
            f"to {high:.3g}. Give them from 0 to 1 or to 255, before any normalisation."
        )
    return 16.0 if dataset.name == "digits" else 1.0 if high <= 1 else 255.0


def _torchvision_note(model: TorchvisionSettings, module: nn.Module) -> Remark:
    source = f"the weights {Path(model.weights).name}" if model.weights else "no trained weights"
    head = f", and its layer {module.fresh_layer} is new" if hasattr(module, "fresh_layer") else ""
    return Remark("torchvision", f"The network is torchvision's {model.name} with {source}{head}.")
