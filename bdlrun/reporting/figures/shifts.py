"""A run's scores on its own test set and on shifted ones."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from bdlrun.core.escaping import for_figure
from bdlrun.reporting.figures import canvas


@canvas.styled()
def across_sets(sets: Sequence[str], scores: Mapping[str, Sequence[float]]) -> Figure:
    """Draws a column of bars for each score. The first set is the run's own test set."""
    figure = canvas.blank(1.2 + 0.4 * len(sets))
    panes = figure.subplots(1, len(scores), sharey=True, squeeze=False)[0]
    colours = [canvas.GREY, *[canvas.BLUE] * (len(sets) - 1)]
    for axes, (title, values) in zip(panes, scores.items(), strict=True):
        bars = axes.barh([for_figure(name) for name in sets], values, color=colours)
        axes.bar_label(bars, fmt="%.3g", fontsize=8, padding=2)
        axes.set(xticks=[], xlim=(0, 1.6 * max(values) or 1))
        axes.set_title(title, fontsize=9, loc="left")
        axes.grid(False)
    panes[0].invert_yaxis()
    return figure
