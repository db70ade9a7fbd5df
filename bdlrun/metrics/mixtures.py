"""Distances between predictive distributions themselves, free of the noise of samples.

A row's distribution is a table `[2, knots]`: ascending points x, and the normal scores z of its
distribution function there, F(x) = Phi(z). Between knots z is taken as linear, which is exact for
a Gaussian. The tables of many rows are `[rows, 2, knots]`.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr, ndtri

# This many knots are quantiles of the samples, and so follow narrow peaks.
_QUANTILES = 64
# This many are evenly spaced, and so follow the gaps between the peaks.
_EVEN_STEPS = 56
# Further knots lie this far beyond the samples on each side, in units of their range.
_TAILS = np.array([0.1, 0.3, 1, 3])
# The distribution function is read this far below a pile, in the standardised unit.
_FOOT_OF_A_PILE = 2e-5
# Float32 resolves no smaller probability next to 1.
_LEAST_PROBABILITY = 1e-7
# W2 is an integral over the quantiles, which is taken at these normal scores.
_SCORES_FOR_W2 = torch.linspace(-4, 4, 161, dtype=torch.float64, device="cpu")


def tabulated(
    cdf: Callable[[np.ndarray], np.ndarray], samples: np.ndarray, is_discrete: bool = False
) -> np.ndarray:
    """Returns the tables of a `cdf` that takes `[rows, knots]`. The samples place the knots."""
    ordered = np.sort(samples)
    low, high = ordered[:, :1], ordered[:, -1:]
    reach = (high - low + is_discrete) * _TAILS
    if is_discrete:  # The first step of a count may be its largest.
        reach[:, 0] = 1
    places = np.linspace(0, samples.shape[1] - 1, _QUANTILES + 2)[1:-1].astype(int)
    even = low + (high - low) * np.linspace(0, 1, _EVEN_STEPS)
    points = np.sort(np.c_[low - reach, ordered[:, places], even, high + reach]).astype(np.float32)
    if is_discrete:
        points = points.round()
    else:
        # Equal knots show a pile. One of them moves to its foot, so that the jump stays sharp.
        is_foot = np.diff(points, append=np.inf) == 0
        points = np.sort(points - is_foot * np.float32(_FOOT_OF_A_PILE))
    return _table(torch.from_numpy(points), torch.from_numpy(cdf(points)))


def pooled(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the table of the even mixture, on as many knots as each part has."""
    points = _joint_knots(tables)
    points = points[..., np.linspace(0, points.shape[-1] - 1, tables[0].shape[-1]).astype(int)]
    return _table(points, torch.stack([_cdf(table, points) for table in tables]).mean(0))


def distances(ours: np.ndarray, theirs: np.ndarray, is_discrete: bool = False) -> dict[str, float]:
    """Returns W1, W2 and the total variation, as means over the rows.

    W1 is the integral of |F - G|. The total variation is half the integral of |f - g|.
    """
    points = _joint_knots([ours, theirs])
    gap = _cdf(ours, points) - _cdf(theirs, points)
    edge = torch.zeros_like(gap[..., :1])
    weights = (-_SCORES_FOR_W2.square() / 2).softmax(0)
    first, second = (_quantiles(table, _SCORES_FOR_W2) for table in (ours, theirs))
    shift = first.ceil() - second.ceil() if is_discrete else first - second
    by_row = {
        "w1": torch.trapezoid(gap.abs(), points),
        "w2": (shift.square() @ weights).sqrt(),
        "total_variation": gap.diff(prepend=edge, append=edge).abs().sum(-1) / 2,
    }
    return {name: float(values.mean()) for name, values in by_row.items()}


def quantiles(table: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return _quantiles(table, ndtri(torch.from_numpy(levels))).numpy()


def _table(points: Tensor, probabilities: Tensor) -> np.ndarray:
    scores = ndtri(probabilities.double().clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
    return torch.stack([points.float(), scores.cummax(-1).values.float()], -2).numpy()


def _joint_knots(tables: Sequence[np.ndarray]) -> Tensor:
    points = np.concatenate([table[..., 0, :] for table in tables], -1)
    return torch.from_numpy(np.sort(points).astype(float))


def _cdf(table: np.ndarray, points: Tensor) -> Tensor:
    knots, scores = torch.from_numpy(table.astype(float)).unbind(-2)
    return ndtr(_interpolated(points, knots, scores))


def _quantiles(table: np.ndarray, at_scores: Tensor) -> Tensor:
    knots, scores = torch.from_numpy(table.astype(float)).unbind(-2)
    return _interpolated(at_scores.expand(*knots.shape[:-1], -1), scores, knots)


def _interpolated(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """Does what `numpy.interp` does, for each row."""
    right = torch.searchsorted(xs.contiguous(), x.contiguous()).clamp(1, xs.shape[-1] - 1)
    x0, x1 = xs.gather(-1, right - 1), xs.gather(-1, right)
    y0, y1 = ys.gather(-1, right - 1), ys.gather(-1, right)
    return y0.lerp(y1, ((x - x0) / (x1 - x0)).nan_to_num(0).clamp(0, 1))
