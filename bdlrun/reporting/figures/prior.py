"""What networks from the prior predict, beside those from the posterior."""

import numpy as np
from matplotlib.figure import Figure

from bdlrun.reporting.figures import canvas

_BINS = 40


@canvas.styled()
def prior_beside_posterior(
    values: dict[str, np.ndarray], label: str, limits: tuple[float, float]
) -> Figure:
    """A histogram for each name. What lies beyond the limits is counted in the outermost bins."""
    figure, axes = canvas.with_axes(label, "share")
    edges = np.linspace(*limits, _BINS + 1)
    for (name, own), colour in zip(
        values.items(), (canvas.RED, canvas.BLUE, canvas.INK), strict=False
    ):
        shares = np.histogram(own.clip(*limits), edges)[0] / own.size
        is_filled = colour != canvas.INK
        axes.stairs(
            shares, edges, label=name, color=colour, fill=is_filled, alpha=0.5 if is_filled else 1
        )
    canvas.legend_below(figure, len(values))
    return figure
