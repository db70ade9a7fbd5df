"""A run's score against what was spent on it."""

import numpy as np
from matplotlib.figure import Figure

from bdlrun.reporting.figures import canvas

# Costs get a logarithmic axis if the largest is over this many times the least.
_RANGE_FOR_LOGARITHMS = 30


@canvas.styled()
def score_curve(
    costs: np.ndarray,
    scores: np.ndarray,
    cost_label: str,
    score_label: str,
    level: tuple[str, float] | None = None,
    from_zero: bool = False,
    least_range: float = 0.0,
) -> Figure:
    """Draws a score against its cost.

    `level` is the name and the value of a score to compare with, and is drawn as a dashed line.
    The score's axis covers `least_range` or more, so that it cannot make a trend of noise.
    """
    figure, axes = canvas.with_axes(cost_label, score_label)
    axes.plot(costs, scores, "o-", color=canvas.BLUE, markersize=3.5, label="this run")
    if level:
        axes.axhline(level[1], color=canvas.GREY, linestyle="--", linewidth=1.2, label=level[0])
        canvas.legend_below(figure)
    if from_zero:
        axes.set_ylim(0, 1.1 * max(scores.max(), level[1] if level else 0) or 1)
    elif np.ptp(scores) < least_range:
        middle = (scores.min() + scores.max()) / 2
        axes.set_ylim(middle - 0.55 * least_range, middle + 0.55 * least_range)
    if 0 < _RANGE_FOR_LOGARITHMS * costs.min() < costs.max():
        canvas.logarithmic_x(axes)
        axes.set_xlabel(f"{cost_label} (log scale)")
    elif len(costs) == 1:
        axes.set_xlim(0, 2 * costs[0] or 1)
    return figure
