"""Quantiles of equal mixtures of Gaussians."""

import numpy as np
from scipy.special import ndtr, ndtri

_PROBABILITY_TOLERANCE = 1e-10
# Bisection alone narrows any bracket to a float64's precision in fewer.
_MOST_STEPS = 200


def mixture_quantile(means: np.ndarray, stds: np.ndarray, level: float) -> np.ndarray:
    """For components `[rows, draws]`. Each row is solved alone, by safeguarded Newton steps."""
    own = means + ndtri(level) * stds
    # The mixture's quantile lies between the lowest and the highest of its components'.
    low, high, point = own.min(1), own.max(1), own.mean(1)
    open_rows = np.arange(len(means))
    for step in range(_MOST_STEPS):
        at, spread = point[open_rows], stds[open_rows]
        scores = (at[:, None] - means[open_rows]) / spread
        excess = ndtr(scores).mean(1) - level
        density = (np.exp(-0.5 * scores**2) / spread).mean(1) / np.sqrt(2 * np.pi)
        low[open_rows] = below = np.where(excess < 0, at, low[open_rows])
        high[open_rows] = above = np.where(excess < 0, high[open_rows], at)
        with np.errstate(all="ignore"):
            newton = at - excess / density
        # Newton steps can circle, so every fourth one bisects.
        is_safe = (below < newton) & (newton < above) & (step % 4 != 3)
        following = np.where(is_safe, newton, (below + above) / 2)
        goes_on = (np.abs(excess) > _PROBABILITY_TOLERANCE) & (following != at)
        open_rows = open_rows[goes_on]
        point[open_rows] = following[goes_on]
        if not len(open_rows):
            break
    return point
