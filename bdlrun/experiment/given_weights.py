"""Whether a network's given weights have been trained, and how well they fit the training rows.

A misfit is a share of a constant prediction's error: the Brier score for classes, and the absolute
error for values, which outliers do not swamp.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from scipy.special import chdtrc
from torch import Tensor, nn

from bdlrun.bayes.cost import row_cost
from bdlrun.bayes.likelihoods import Likelihood
from bdlrun.data import Dataset, Split
from bdlrun.models.copying import copied
from bdlrun.models.weights import inferred

# A misfit is plainly lower at this share of another.
PLAINLY = 0.75
_MOST_ROWS, _MOST_VALUES = 256, 5_000_000
_MOST_RANDOM_NETWORKS, _MULTIPLICATIONS_FOR_THEM = 100, 5_000_000_000
_NEIGHBOURS = 5
# The chance that a matrix of independent draws is taken for a trained one.
_FALSE_ALARMS = 1e-8


def has_trained_matrix(module: nn.Module) -> bool:
    """Among those that are inferred. It shows training on any task, and under a new last layer."""
    return any(_is_trained(p.detach().flatten(1)) for p in inferred(module).values() if p.ndim > 1)


def _is_trained(matrix: Tensor) -> bool:
    """Initialisations favour no direction, and training does: John's test of sphericity."""
    short, long = sorted(matrix.shape)
    # Zeros are put there by hand, as for a padding token or a mask.
    if short < 2 or (matrix == 0).sum() >= short or matrix.std() == 0:
        return False
    matrix = (matrix - matrix.mean()) / matrix.std()
    gram = (matrix @ matrix.T if len(matrix) == short else matrix.T @ matrix).double()
    unevenness = float(short * gram.square().sum() / gram.trace().square() - 1)
    statistic = long * short * unevenness / 2
    return bool(chdtrc(short * (short + 1) / 2 - 1, statistic) < _FALSE_ALARMS)


@torch.no_grad()
def misfit(module: nn.Module, dataset: Dataset, likelihood: Likelihood) -> float:
    """Of the module's own predictions, on the dataset's scale. Infinite if it has none there."""
    rows = _some_rows(dataset)
    with suppress(Exception):  # it need not run on a scale that it does not expect
        outputs = module(torch.from_numpy(dataset.network_inputs(rows.inputs)))
        padded = nn.functional.pad(outputs, (0, likelihood.shared_noises))
        predicted: Any = likelihood.distribution(padded)
        if dataset.class_names:
            return _misfit(getattr(predicted, "base_dist", predicted).probs.numpy(), rows, dataset)
        return _misfit(dataset.target_scaling.undo(predicted.mean.numpy()), rows, dataset)
    return math.inf


@torch.no_grad()
def beats_chance(module: nn.Module, dataset: Dataset, likelihood: Likelihood) -> bool:
    """Whether it fits plainly better than a constant, and than random weights of its own size.

    With few inputs or few rows, a fresh network often does better than a constant by luck.
    """
    if (own := misfit(module, dataset, likelihood)) >= PLAINLY:
        return False
    rows, generator = _some_rows(dataset), torch.Generator().manual_seed(0)
    example = torch.from_numpy(dataset.network_inputs(rows.inputs[:2]))
    cost = len(rows) * row_cost(module, example, 1).multiplications
    random = copied(module)
    sizes = {tensor: tensor.square().mean().sqrt() for tensor in inferred(random).values()}
    for _ in range(min(_MOST_RANDOM_NETWORKS, _MULTIPLICATIONS_FOR_THEM // cost)):
        for tensor, size in sizes.items():
            tensor.copy_(size * torch.randn(tensor.shape, generator=generator))
        if own >= PLAINLY * misfit(random, dataset, likelihood):
            return False
    return True


def features_suit_better(
    module: nn.Module, last: list[str], dataset: Dataset, other: Dataset
) -> bool:
    """Than on the other's scale, and beyond the noise of so few rows. For a new last layer."""
    ours, theirs = (_neighbours_misfit(module, last, each) for each in (dataset, other))
    return ours < theirs - 2.5 / math.sqrt(len(_some_rows(dataset)))


@torch.no_grad()
def _neighbours_misfit(module: nn.Module, last: list[str], dataset: Dataset) -> float:
    """Each row is predicted by those whose inputs to the last layer are nearest to its own."""
    rows, seen = _some_rows(dataset), list[Tensor]()
    with suppress(Exception):
        layer = module.get_submodule(last[0].rpartition(".")[0])
        with layer.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            module(torch.from_numpy(dataset.network_inputs(rows.inputs)))
        features = seen[0].reshape(len(rows), -1).double()
        if features.isfinite().all():
            distances = torch.cdist(features, features).fill_diagonal_(math.inf)
            nearest = distances.argsort(stable=True)[:, : min(_NEIGHBOURS, len(rows) - 1)]
            return _misfit(_truth(rows, dataset)[nearest.numpy()].mean(1), rows, dataset)
    return math.inf


def _misfit(predicted: np.ndarray, rows: Split, dataset: Dataset) -> float:
    truth = _truth(rows, dataset)
    constant, power = (truth.mean(0), 2) if dataset.class_names else (np.median(truth, 0), 1)
    with np.errstate(all="ignore"):
        errors = [(np.abs(each - truth) ** power).mean(0) for each in (predicted, constant)]
        if dataset.class_names:
            errors = [each.sum(-1) for each in errors]
        share = float(np.mean(errors[0] / np.maximum(errors[1], 1e-30)))
    return share if math.isfinite(share) else math.inf


def _truth(rows: Split, dataset: Dataset) -> np.ndarray:
    targets = np.asarray(rows.targets)
    if dataset.class_names:
        return (targets[..., None] == np.arange(len(dataset.class_names))).astype(float)
    return targets


def _some_rows(dataset: Dataset) -> Split:
    count = np.clip(_MOST_VALUES // dataset.train.inputs[0].size, 16, _MOST_ROWS)
    return dataset.train.take(np.random.default_rng(0).permutation(len(dataset.train))[:count])
