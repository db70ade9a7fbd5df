"""Fitting the data to a network that was given: its layout, its scale, and the weights it keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun.core.network import adoption, weights
from bdlrun.core.network.derived_state import refresh_state
from bdlrun.core.network.named_inputs import take_apart_for
from bdlrun.core.remarks import Remark
from bdlrun.core.wording import listed
from bdlrun.data import Dataset
from bdlrun.experiment import for_torchvision
from bdlrun.experiment.given_columns import (
    columns_note,
    has_scalable_inputs,
    unscaled_columns,
    with_unscaled,
)
from bdlrun.experiment.given_scale import (
    Scales,
    allowed_scales,
    as_given,
    is_open,
    keeps_body,
    standardize_setting,
    unscaled_note,
)
from bdlrun.experiment.targets import likelihood_for, suited
from bdlrun.given_weights import has_trained_matrix
from bdlrun.likelihoods import Likelihood
from bdlrun.models import build_model
from bdlrun.models.input_use import input_use
from bdlrun.preprocessing.scaling import Scaling
from bdlrun.settings import (
    ArraysSettings,
    DatasetSettings,
    GivenModelSettings,
    OwnDataSettings,
    ProblemSettings,
    TorchvisionSettings,
)

Load = Callable[[DatasetSettings], Dataset]
_WATCHED_ROWS, _WATCHED_VALUES = 16, 100_000
_KEPT = Remark(
    "kept_weights",
    "The given weights have been trained, so the run starts from them. model.start=fresh "
    "initialises them anew.",
)
_BUILT_IN_SCALE = Remark(
    "built_in_scale",
    "The kept weights are given the inputs on this dataset's own scale. If they were trained on "
    "another, rescale the inputs in the model, or use dataset=arrays.",
)


@dataclass(frozen=True)
class Pairing:
    """The settings have no `auto` left in them, and `fingerprint` is of the data that they load."""

    settings: DatasetSettings
    dataset: Dataset
    fingerprint: str
    module: nn.Module
    likelihood: Likelihood
    # The inferred parameters that start from their given values.
    kept: frozenset[str] = frozenset()
    notes: Sequence[Remark] = ()
    # For a network that was given.
    model: GivenModelSettings | None = None


def as_built_in(settings: Any) -> Any:
    """What `auto` means for a model that brings no weights and takes any layout."""
    if isinstance(settings, ArraysSettings) and settings.layout == "auto":
        settings = replace(settings, layout="images")
    return replace(settings, standardize=True) if is_open(settings) else settings


def pair(config: ProblemSettings, load: Load, given: nn.Module | None) -> Pairing:
    model = config.model
    assert isinstance(model, GivenModelSettings)

    def module_for(dataset: Dataset) -> nn.Module:
        if given is None:
            outputs = likelihood_for(dataset, config.likelihood).model_outputs
            facts = (
                dataset.input_shape,
                outputs,
                dataset.preprocessor.vocabulary_size,
                dataset.preprocessor.input_parts,
            )
            module = build_model(model, *facts)
        else:
            module = adoption.own_copy(given)
        take_apart_for(module, dataset.preprocessor.input_parts)
        return module

    settings, dataset, module = _laid_out(config, load, module_for)
    rows = _first_rows(dataset, settings, model)
    with adoption.hinting_at_layout(dataset.preprocessor.as_given):
        likelihood = likelihood_for(
            dataset, config.likelihood, _count_outputs(module, rows[:3], config.likelihood, dataset)
        )
    if model.refresh_state:
        refresh_state(module, rows[:3])
    last, notes = _choose_inferred(module, model, rows[:3])

    use = input_use(module, rows) if has_scalable_inputs(dataset, settings) else None
    columns = unscaled_columns(model, settings, dataset, use)
    standard = suited(with_unscaled(dataset, columns), settings, likelihood, config.likelihood.kind)
    scales = Scales(module, likelihood, standard, allowed_scales(settings, dataset, likelihood))
    start = model.start
    if start == "auto":
        start = "weights" if has_trained_matrix(module) or scales.weights_fit else "fresh"
        if start == "weights":
            notes.append(_KEPT)
    if (
        is_open(settings)
        and (which := standardize_setting(scales, config, start, last, use)) is not True
    ):
        settings = replace(settings, standardize=which)
        dataset = load(settings)
        notes.append(unscaled_note(which))

    fingerprint, scaled = dataset.fingerprint, dataset
    if getattr(settings, "standardize", True) in (False, "targets"):
        columns = []
    elif columns:
        scaled = with_unscaled(dataset, columns)
        notes.append(columns_note(columns, dataset))
    if isinstance(model, TorchvisionSettings):
        scaled = dataset.with_preprocessor(
            input_scaling=Scaling(std=np.array(for_torchvision.white(dataset)))
        )
        notes.insert(0, for_torchvision.note(model, module))
    elif not isinstance(settings, OwnDataSettings) and keeps_body(module, config, start):
        notes.append(_BUILT_IN_SCALE)
    _check(module, scaled, columns, config.likelihood)

    fresh_layer = f"{getattr(module, 'fresh_layer', '')}."
    names = [name for name in weights.inferred(module) if not name.startswith(fresh_layer)]
    return Pairing(
        settings=as_built_in(settings),
        dataset=scaled,
        fingerprint=fingerprint,
        module=module,
        likelihood=likelihood,
        kept=frozenset(names if start == "weights" else ()),
        notes=notes,
        model=replace(model, start=start, unscaled_columns=columns),
    )


def _laid_out(
    config: ProblemSettings, load: Load, module_for: Callable[[Dataset], nn.Module]
) -> tuple[Any, Dataset, nn.Module]:
    """Rows come as they were given, unless the module plainly takes them for pictures."""
    settings: Any = for_torchvision.dataset_settings(config)
    if getattr(settings, "layout", None) == "auto" and config.model.kind != "torchvision":
        as_they_are = replace(settings, layout="given")
        dataset = load(as_built_in(as_they_are))
        with adoption.hinting_at_layout(dataset.preprocessor.as_given):
            module = module_for(dataset)
        if not (
            dataset.preprocessor.as_given
            and adoption.takes_pictures(module, dataset.train.inputs[:2])
        ):
            return as_they_are, dataset, module
    if getattr(settings, "layout", None) == "auto":
        settings = replace(settings, layout="images")
    dataset = load(as_built_in(settings))
    return settings, dataset, module_for(dataset)


def _first_rows(dataset: Dataset, settings: DatasetSettings, model: GivenModelSettings) -> Tensor:
    """Unscaled while their scale is open, since a module may not even run on standardised ones."""
    if model.unscaled_columns != "auto":
        dataset = with_unscaled(dataset, model.unscaled_columns)
    if is_open(settings) or (
        isinstance(settings, OwnDataSettings) and model.unscaled_columns == "auto"
    ):
        dataset = as_given(dataset)
    return _spread_rows(
        dataset, np.clip(_WATCHED_VALUES // dataset.train.inputs[0].size, 3, _WATCHED_ROWS)
    )


def _spread_rows(dataset: Dataset, count: int) -> Tensor:
    """From all over the training rows, which may be sorted."""
    inputs = dataset.train.inputs[:: max(1, len(dataset.train) // count)][:count]
    return torch.from_numpy(dataset.preprocessor.scale_inputs(inputs))


def _count_outputs(module: nn.Module, rows: Tensor, chosen: Likelihood, dataset: Dataset) -> int:
    likelihood = likelihood_for(dataset, chosen)
    outputs = likelihood.model_outputs
    is_binary = (len(dataset.class_names), outputs) == (2, 2) and not dataset.target_names
    allowed: tuple[int, ...] = (outputs, 1) if is_binary and chosen.kind == "auto" else (outputs,)
    if chosen.noise_std == "auto" and likelihood.of_one_target.has_noise:
        allowed = (outputs, dataset.preprocessor.target_count)
    return adoption.count_outputs(module, rows, allowed, _outputs_remedy(chosen, dataset))


def _outputs_remedy(settings: Likelihood, dataset: Dataset) -> Callable[[int], str]:
    """For a module with so many outputs: the keys that suit it, if there are any."""
    targets, classes = dataset.preprocessor.target_count, len(dataset.class_names)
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
        patterns = [model.infer] if isinstance(model.infer, str) else model.infer
        named = weights.matching(module, (each for each in patterns if each != "last_layer"))
        weights.infer_only(module, [*named, *last] if "last_layer" in patterns else named)
    after = list(weights.inferred(module))
    note = Remark("inferred", f"Only these parameters are inferred: {listed(after)}.")
    return last, [note] if after != before else []


def _check(module: nn.Module, dataset: Dataset, columns: list[int], likelihood: Likelihood) -> None:
    trials = adoption.trial_outputs(module, _spread_rows(dataset, 3))
    if likelihood.kind != "custom":
        adoption.check_range(
            module, trials, dataset.training_rows().targets, bool(dataset.class_names)
        )
    # An index beyond the module's table would otherwise show only once the fit is done.
    for split in (dataset.train, dataset.validation, dataset.test):
        if split and columns and isinstance(split.inputs, np.ndarray) and split.inputs.ndim == 2:
            ends = split.inputs[:, columns].argmin(0), split.inputs[:, columns].argmax(0)
            rows = dataset.preprocessor.scale_inputs(split.inputs[np.unique(ends)])
            adoption.require_running(
                module, torch.from_numpy(rows), "its lowest and highest indices"
            )
