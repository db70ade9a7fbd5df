"""SAE's anchors against the prior."""

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bdlrun.reporting.figures import canvas

# A chain has about a hundred anchors, which would not fill more bins.
_BINS = 16


@canvas.styled()
def anchor_walks(
    anchors: np.ndarray,
    prior_std: float,
    density_of: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Figure:
    """Draws a few coordinates of one chain. `anchors` is `[members, coordinates]`.

    The histogram is of these few: pooled over many, even anchors that never move match the prior.
    Without `density_of`, the prior is a Gaussian.
    """
    figure = canvas.blank()
    walks, histogram = figure.subplots(1, 2, sharey=True, width_ratios=(3.2, 1))
    reach = max(3 * prior_std, 1.05 * float(np.abs(anchors).max()))
    values, edges = np.linspace(-reach, reach, 121), np.linspace(-reach, reach, _BINS + 1)
    if density_of:
        density = density_of(values)
    else:
        density = np.exp(-0.5 * (values / prior_std) ** 2) / (prior_std * np.sqrt(2 * np.pi))
    shade = {"color": canvas.GREY, "alpha": 0.14, "linewidth": 0}
    walks.axhspan(-2 * prior_std, 2 * prior_std, label="prior, ± 2 deviations", **shade)
    histogram.plot(density, values, color=canvas.INK, linewidth=1.2, label="prior density")
    stacked = np.zeros(_BINS)
    for walk, colour in zip(anchors.T, canvas.PALETTE, strict=False):
        walks.plot(walk, color=colour, linewidth=1.3, marker="o" if len(walk) == 1 else "")
        heights = np.histogram(walk, edges, density=True)[0] / anchors.shape[1]
        histogram.barh(
            edges[:-1], heights, np.diff(edges), stacked, align="edge", color=colour, alpha=0.6
        )
        stacked = stacked + heights
    walks.set(xlabel="member of the chain", ylabel="anchor", ylim=(-reach, reach))
    walks.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=(1, 2, 5, 10), min_n_ticks=1))
    histogram.set(xlabel="density", xticks=[])
    canvas.legend_below(figure)
    return figure
