"""Whether a network's given weights have been trained, and how well they fit the training rows.

A misfit is a share of a constant prediction's error: the Brier score for classes, and the absolute
error for values, which outliers do not swamp.
"""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import chdtrc
from torch import Tensor, nn

from bdlrun.core.network.copying import copied
from bdlrun.core.network.cost import row_cost
from bdlrun.core.network.weights import inferred
from bdlrun.core.rows import Rows
from bdlrun.likelihoods import Likelihood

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


class SomeRows(NamedTuple):
    """As the network sees them. For classes, `truth` is one-hot."""

    inputs: Tensor
    truth: np.ndarray
    are_classes: bool


def some_rows(rows: Rows, classes: int) -> SomeRows:
    count = np.clip(_MOST_VALUES // rows.inputs[0].size, 16, _MOST_ROWS)
    chosen = np.random.default_rng(0).permutation(len(rows.inputs))[:count]
    targets = rows.targets[chosen]
    truth = (targets[..., None] == np.arange(classes)).astype(float) if classes else targets
    return SomeRows(torch.from_numpy(rows.scaled(rows.inputs[chosen])), truth, bool(classes))


@torch.no_grad()
def misfit(module: nn.Module, rows: SomeRows, likelihood: Likelihood) -> float:
    """Of the module's own predictions. Infinite if it has none for these rows."""
    with suppress(Exception):  # it need not run on a scale that it does not expect
        padded = nn.functional.pad(module(rows.inputs.clone()), (0, likelihood.shared_noises))
        predicted: Any = likelihood.distribution(padded)
        if rows.are_classes:
            return _misfit(getattr(predicted, "base_dist", predicted).probs.numpy(), rows)
        return _misfit(predicted.mean.numpy(), rows)
    return math.inf


@torch.no_grad()
def beats_chance(module: nn.Module, rows: SomeRows, likelihood: Likelihood) -> bool:
    """Whether it fits plainly better than a constant, and than random weights of its own size.

    With few inputs or few rows, a fresh network often does better than a constant by luck.
    """
    if (own := misfit(module, rows, likelihood)) >= PLAINLY:
        return False
    cost = len(rows.inputs) * row_cost(module, rows.inputs[:2], 1).multiplications
    random, generator = copied(module), torch.Generator().manual_seed(0)
    sizes = {tensor: tensor.square().mean().sqrt() for tensor in inferred(random).values()}
    for _ in range(min(_MOST_RANDOM_NETWORKS, _MULTIPLICATIONS_FOR_THEM // cost)):
        for tensor, size in sizes.items():
            tensor.copy_(size * torch.randn(tensor.shape, generator=generator))
        if own >= PLAINLY * misfit(random, rows, likelihood):
            return False
    return True


def features_suit_better(
    module: nn.Module, last: list[str], rows: SomeRows, other: SomeRows
) -> bool:
    """Than on the other's scale, and beyond the noise of so few rows. For a new last layer."""
    ours, theirs = (_neighbours_misfit(module, last, each) for each in (rows, other))
    return ours < theirs - 2.5 / math.sqrt(len(rows.inputs))


@torch.no_grad()
def _neighbours_misfit(module: nn.Module, last: list[str], rows: SomeRows) -> float:
    """Each row is predicted by those whose inputs to the last layer are nearest to its own."""
    count, seen = len(rows.inputs), list[Tensor]()
    with suppress(Exception):
        layer = module.get_submodule(last[0].rpartition(".")[0])
        with layer.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            module(rows.inputs.clone())
        features = seen[0].reshape(count, -1).double()
        if features.isfinite().all():
            distances = torch.cdist(features, features).fill_diagonal_(math.inf)
            nearest = distances.argsort(stable=True)[:, : min(_NEIGHBOURS, count - 1)]
            return _misfit(rows.truth[nearest.numpy()].mean(1), rows)
    return math.inf


def _misfit(predicted: np.ndarray, rows: SomeRows) -> float:
    truth = rows.truth
    constant, power = (truth.mean(0), 2) if rows.are_classes else (np.median(truth, 0), 1)
    with np.errstate(all="ignore"):
        errors = [(np.abs(each - truth) ** power).mean(0) for each in (predicted, constant)]
        if rows.are_classes:
            errors = [each.sum(-1) for each in errors]
        share = float(np.mean(errors[0] / np.maximum(errors[1], 1e-30)))
    return share if math.isfinite(share) else math.inf
