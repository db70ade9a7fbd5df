"""What a network's given weights know of the training rows, and on which scale."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from scipy.special import entr
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bdlrun.bayes.likelihoods import Likelihood
from bdlrun.data import Dataset, Scaling, Split
from bdlrun.models.copying import copied
from bdlrun.models.weights import assign, inferred, trial_weights

_MOST_ROWS, _MOST_VALUES, _FEWEST_ROWS_FOR_A_REGRESSION = 256, 5_000_000, 64
# An error is plainly lower at this share of another.
PLAINLY = 0.7


def unscaled(dataset: Dataset) -> Dataset:
    return replace(dataset, input_scaling=Scaling(std=np.array(255.0 if dataset.framing else 1.0)))


def has_frozen_matrix(module: nn.Module) -> bool:
    return any(not (is_lazy(p) or p.requires_grad) and p.dim() > 1 for p in module.parameters())


def has_statistics(module: nn.Module) -> bool:
    return any(getattr(layer, "num_batches_tracked", None) for layer in module.modules())


@torch.no_grad()
def outputs_fit(module: nn.Module, dataset: Dataset, likelihood: Likelihood) -> bool:
    """Whether they do far better than a constant, on the raw scale or the run's."""
    rows = _some_rows(dataset)
    assert rows.targets is not None
    for scaled in (dataset, unscaled(dataset)):
        with suppress(Exception):  # it need not run on a scale that the run does not use
            outputs = module(torch.from_numpy(scaled.network_inputs(rows.inputs)))
            if dataset.class_names:
                loss = -likelihood.log_prob(outputs, torch.from_numpy(rows.targets)).mean()
                is_good = (
                    loss
                    < 0.75
                    * entr(np.bincount(rows.targets.ravel()) / rows.targets.size).sum()
                    * dataset.target_count
                )
            else:
                means = outputs[:, : dataset.target_count].reshape(rows.targets.shape).numpy()
                means = (
                    means
                    if likelihood.is_unbounded
                    else likelihood.distribution(outputs).mean.numpy()
                )
                errors = (
                    each - rows.targets for each in (means, scaled.target_scaling.undo(means))
                )
                is_good = (
                    min(np.square(each).mean() for each in errors) < rows.targets.var(0).mean() / 2
                )
            if is_good:
                return True
    return False


def features_fit(module: nn.Module, last: list[str], dataset: Dataset) -> bool:
    """Whether the layers before the last serve far better than random ones, as under a new head."""
    fresh = copied(module)
    matrices = [p for name, p in inferred(fresh).items() if name not in last and p.dim() > 1]
    if not matrices:
        return False
    assign(matrices, trial_weights([p.shape for p in matrices], 1.0, np.random.default_rng(0)))
    given, random = (
        min(feature_error(each, last, scaled) for scaled in (dataset, unscaled(dataset)))
        for each in (module, fresh)
    )
    return given < PLAINLY**3 * random


@torch.no_grad()
def feature_error(module: nn.Module, last: list[str], dataset: Dataset) -> float:
    """The leave-one-out error of a ridge regression on the last layer's inputs.

    It is infinite where that cannot be told.
    """
    rows, seen = _some_rows(dataset), list[Tensor]()
    if len(rows) < _FEWEST_ROWS_FOR_A_REGRESSION or not last or rows.targets is None:
        return math.inf
    layer = module.get_submodule(last[0].rpartition(".")[0])
    with (
        suppress(Exception),
        layer.register_forward_pre_hook(lambda _, given: seen.append(given[0])),
    ):
        module(torch.from_numpy(dataset.network_inputs(rows.inputs)))
        features = seen[0].reshape(len(rows), -1).double().numpy()
        features = (features - features.mean(0)) / (features.std() + 1e-12)
        targets = (
            np.eye(len(dataset.class_names))[rows.targets] if dataset.class_names else rows.targets
        )
        targets = targets.reshape(len(rows), -1)
        gram = features @ features.T / features.shape[1] + 1
        inverses = (np.linalg.inv(gram + ridge * np.eye(len(rows))) for ridge in (0.01, 0.1, 1, 10))
        errors = [
            each @ (targets - targets.mean(0)) / each.diagonal()[:, None] for each in inverses
        ]
        return float(np.nan_to_num(np.square(errors).mean((1, 2)).min(), nan=math.inf))
    return math.inf


def _some_rows(dataset: Dataset) -> Split:
    count = np.clip(_MOST_VALUES // dataset.train.inputs[0].size, 16, _MOST_ROWS)
    return dataset.train.take(np.random.default_rng(0).permutation(len(dataset.train))[:count])
