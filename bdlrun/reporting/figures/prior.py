"""Figures of the prior: what its networks predict, and which inputs it finds relevant."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from bdlrun.reporting.figures import canvas
from bdlrun.reporting.figures.names import fitted

_BINS = 40


@canvas.styled()
def prior_beside_posterior(
    values: dict[str, np.ndarray], label: str, limits: tuple[float, float]
) -> Figure:
    """Draws a histogram for each name. Values beyond the limits count in the outermost bins."""
    figure, axes = canvas.with_axes(label, "fraction")
    edges = np.linspace(*limits, _BINS + 1)
    for (name, sample), colour in zip(
        values.items(), (canvas.RED, canvas.BLUE, canvas.INK), strict=False
    ):
        fractions = np.histogram(sample.clip(*limits), edges)[0] / sample.size
        is_filled = colour != canvas.INK
        axes.stairs(
            fractions,
            edges,
            label=name,
            color=colour,
            fill=is_filled,
            alpha=0.5 if is_filled else 1,
        )
    canvas.legend_below(figure, len(values))
    return figure


@canvas.styled()
def relevance_of_inputs(names: Sequence[str], shares: Sequence[float]) -> Figure:
    """Draws a bar for each input's fraction of the first layer's prior variance."""
    figure, axes = canvas.with_axes("relevance", "", 1.0 + 0.24 * len(names))
    axes.bar_label(
        axes.barh(range(len(names)), shares, color=canvas.BLUE), fmt="%.3f", fontsize=8, padding=2
    )
    axes.set_yticks(range(len(names)), [fitted(name, 24) for name in names])
    axes.set_xlim(0, 1.15 * max(shares) or 1)
    axes.grid(False, axis="y")
    axes.invert_yaxis()
    return figure
