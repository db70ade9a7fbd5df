"""A problem from a module and plain tensors, with nothing rescaled."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun import checks, given_weights, likelihoods, priors
from bdlrun.core import devices
from bdlrun.core.loaded_rows import load_rows
from bdlrun.core.loaders import are_plain_arrays
from bdlrun.core.network import adoption, weights
from bdlrun.core.network.derived_state import refresh_state
from bdlrun.core.network.named_inputs import take_apart_for
from bdlrun.core.network.probe import describe_rows
from bdlrun.core.network.weights import inferred
from bdlrun.core.rows import Rows, as_numbers, as_row_weights
from bdlrun.errors import UsageError
from bdlrun.likelihoods import Likelihood
from bdlrun.methods import empirical_bayes
from bdlrun.posterior import Origin, Posterior
from bdlrun.problem import Problem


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


def learned_for(
    problem: Problem, origin: Origin, progress_bar: bool | None = None
) -> empirical_bayes.Learned | None:
    assert origin.prior is not None
    if not empirical_bayes.is_open(problem, origin.prior):
        return None
    is_noise_open = origin.likelihood.noise_std == "auto"
    return empirical_bayes.learn(problem, origin.prior, is_noise_open, progress_bar)


def problem_of(
    given: nn.Module, rows: Rows, prior: Any, likelihood: Any, start: Any, device: Any
) -> tuple[Problem, Origin]:
    earlier = start if isinstance(start, Posterior) else None
    if earlier is None:
        is_known = start is None or (
            isinstance(start, str) and start in ("auto", "fresh", "weights")
        )
        checks.require(is_known, "start", start, "fresh, weights or an earlier Posterior")
    else:
        prior, likelihood = _as_before(earlier, prior, likelihood)
    prior = priors.Gaussian(variance="auto") if prior is None else priors.Custom.of_any(prior)

    module, outputs = adopted(given, rows)
    rows = with_class_numbers(rows, outputs, likelihood)
    chosen, classes = likelihood_for(rows, outputs, likelihood)
    # The posterior keeps them, and the caller may go on to change theirs.
    prior, chosen = copy.copy(prior), copy.copy(chosen)
    bound = chosen.for_targets(classes, rows.target_count, outputs)
    rows = replace(rows, targets=checked_targets(rows, bound, classes, outputs))
    check_outputs(module, rows, bound)
    if start in (None, "auto"):
        start = "weights" if is_trained(module, rows, bound, classes) else "fresh"

    place = devices.resolve_device(next(given.parameters()).device if device is None else device)
    kept = frozenset(inferred(module) if start == "weights" else ())
    problem = Problem.build(rows, module, prior, bound, place, kept)
    if earlier is not None:
        problem.starts = _starts_from(earlier, problem)
    some = rows.scaled(rows.inputs[:: max(1, rows.inputs.size // 2_000_000)])
    described = describe_rows(some, parts=rows.parts) | {"dtype": some.dtype.name}
    origin = Origin(
        prior=prior, likelihood=chosen, classes=classes, targets=rows.target_count, rows=described
    )
    return problem, origin


def _as_before(earlier: Posterior, prior: Any, likelihood: Any) -> tuple[Any, Any]:
    if earlier.origin is None:
        raise UsageError(
            "start is a run's posterior, whose network saw standardised data. Give a posterior of "
            "bdlrun.sample, or lengthen the run with continue_from."
        )
    if prior is None and earlier.origin.prior is None:
        raise UsageError("The earlier posterior had a prior of your own. Give it as prior=.")
    return (
        earlier.origin.prior if prior is None else prior,
        earlier.origin.likelihood if likelihood is None else likelihood,
    )


def _starts_from(earlier: Posterior, problem: Problem) -> Tensor:
    """Each chain's last draw, and then the others in a fixed random order."""
    networks = earlier.networks
    if networks.slots != problem.network.slots:
        raise UsageError(
            "The earlier posterior has other parameters than this module and likelihood. Give the "
            "same module, with the same layers frozen, or leave start out."
        )
    last = list({chain: position for position, chain in enumerate(earlier.chains)}.values())
    others = np.random.default_rng(0).permutation(np.setdiff1d(range(len(earlier)), last))
    # Laplace's draws fit only through the linearised network, and its centres through the module.
    theta = networks.theta if networks.centres is None else networks.centres
    return theta[[*last, *others[:1000].tolist()]].to(problem.device, torch.float32)
