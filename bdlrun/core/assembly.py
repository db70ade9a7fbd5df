"""A problem from a module and plain tensors, with nothing rescaled."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun import likelihoods
from bdlrun.core import given_weights
from bdlrun.core.loaded_rows import load_rows
from bdlrun.core.loaders import are_plain_arrays
from bdlrun.core.rows import Rows, as_numbers, as_row_weights
from bdlrun.errors import UsageError
from bdlrun.likelihoods import Likelihood
from bdlrun.network import adoption, weights
from bdlrun.network.derived_state import refresh_state
from bdlrun.network.named_inputs import take_apart_for


def rows_from(data: Any, row_weights: Any = None) -> Rows:
    if are_plain_arrays(data):
        inputs, targets = _as_array(data[0], "inputs"), _as_array(data[1], "targets")
        own = None if row_weights is None else as_row_weights(row_weights, len(inputs))
        rows = Rows(inputs, targets, weights=own)
    else:
        (loaded,) = load_rows(data)
        targets, own = _as_array(loaded.targets, "targets"), loaded.weights_from(row_weights)
        rows = Rows(loaded.inputs, targets, _in_float32, weights=own, parts=loaded.parts)
    if targets.ndim == 2 and targets.shape[1] == 1:
        targets = targets[:, 0]
    if len(rows.inputs) != len(targets) or len(targets) < 2 or targets.ndim > 2:
        raise UsageError(
            f"The inputs have the shape {list(rows.inputs.shape)}, and the targets "
            f"{list(targets.shape)}. Give two rows or more, each with its target or targets."
        )
    return replace(rows, targets=targets)


def _in_float32(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values


def _as_array(values: Any, name: str) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    array = as_numbers(values, name)
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
    if len(bad := np.flatnonzero(~np.isfinite(array).all(tuple(range(1, array.ndim))))):
        raise UsageError(
            f"Row {bad[0]} of the {name} (counting from 0) has a value that is missing, or not "
            "finite in float32. Fill it in, or leave the row out."
        )
    return array


def adopted(module: Any, rows: Rows) -> tuple[nn.Module, int]:
    """A copy of the module that is ready for inference, and its number of outputs."""
    module, some = adoption.own_copy(module), _some_inputs(rows)
    take_apart_for(module, rows.parts)
    outputs = adoption.count_outputs(module, some)
    refresh_state(module, some)
    cut_off = weights.cut_off_by_no_grad(module, some)
    weights.infer_only(module, weights.inferred(module).keys() - set(cut_off))
    return module, outputs


def with_class_numbers(rows: Rows, outputs: int, given: Any) -> Rows:
    """One-hot rows stand for classes, unless the likelihood says otherwise."""
    targets = rows.targets
    may_be_classes = given is None or given in (likelihoods.Auto(), likelihoods.Categorical())
    is_one_hot = (
        targets.shape[1:] == (outputs,)
        and np.isin(targets, (0, 1)).all()
        and (targets.sum(1) == 1).all()
    )
    return replace(rows, targets=targets.argmax(1)) if may_be_classes and is_one_hot else rows


def likelihood_for(rows: Rows, outputs: int, given: Any) -> tuple[Likelihood, int]:
    """The likelihood to use, and each target's number of classes, which is 0 for quantities."""
    targets, count = rows.targets, rows.target_count
    are_whole = bool((targets == np.round(targets.astype(float))).all() and targets.min() >= 0)
    classes = max(2, outputs // count)
    if given is None or getattr(given, "kind", None) == "auto":
        noise_std = getattr(given, "noise_std", None)
        noise_std = None if noise_std == "auto" else noise_std
        if noise_std is None and are_whole and targets.max() < classes:
            if targets.dtype.kind == "f" and targets.min() == targets.max():
                raise UsageError(
                    f"Every target is {targets.max():g}, which could be a class or a quantity. "
                    "Give likelihood=, such as bdlrun.likelihoods.Gaussian(noise_std=0.1)."
                )
            return likelihoods.Auto(), classes
        if noise_std is None and targets.dtype.kind != "f":
            raise UsageError(
                f"The targets are whole numbers from {targets.min()} to {targets.max()}, and the "
                f"module has {outputs} outputs. For classes, number them from 0 and give each an "
                "output. For counts, give likelihood=bdlrun.likelihoods.Poisson(). For quantities, "
                "give the targets as floats."
            )
        return likelihoods.Gaussian(noise_std=noise_std or "auto"), 0
    chosen = likelihoods.Custom.of_any(given, outputs // count)
    if chosen.kind == "custom":
        return chosen, chosen.classes() if isinstance(chosen, likelihoods.Custom) else 0
    return chosen, classes if chosen.task == "classification" else 0


def checked_targets(rows: Rows, likelihood: Likelihood, classes: int, outputs: int) -> np.ndarray:
    """As the likelihood takes them."""
    if outputs != likelihood.model_outputs:
        remedy = "Change the size of its last layer."
        if likelihood.of_one_target.has_noise and outputs == rows.target_count:
            remedy = 'For means alone, give it a noise_std: a number, or "shared".'
        raise UsageError(
            f"The module has {outputs} outputs, and this likelihood takes "
            f"{likelihood.model_outputs} for these targets. {remedy}"
        )
    targets = rows.targets.astype(np.float32)
    if classes:
        allowed, expected = np.isin(targets, np.arange(classes)), f"a class from 0 to {classes - 1}"
    else:
        allowed, expected = likelihood.allows(torch.from_numpy(targets)).numpy(), "in its support"
    if len(bad := np.argwhere(~allowed)):
        raise UsageError(
            f"The likelihood cannot give the target {targets[tuple(bad[0])]:g}, in row {bad[0, 0]} "
            f"(counting from 0). Each must be {expected}."
        )
    return targets.astype(np.int64) if classes else targets


def check_outputs(module: nn.Module, rows: Rows, likelihood: Likelihood) -> None:
    trials = adoption.trial_outputs(module, _some_inputs(rows))
    each = likelihood.of_one_target
    if each.kind != "custom":
        adoption.check_range(module, trials, rows.targets, each.task == "classification")


def is_trained(module: nn.Module, rows: Rows, likelihood: Likelihood, classes: int) -> bool:
    some = given_weights.some_rows(rows, classes)
    return given_weights.has_trained_matrix(module) or given_weights.beats_chance(
        module, some, likelihood
    )


def _some_inputs(rows: Rows) -> Tensor:
    """From all over the rows, which may be sorted."""
    return torch.from_numpy(rows.scaled(rows.inputs[:: max(1, len(rows.inputs) // 3)][:3]))
