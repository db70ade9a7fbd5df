"""How Markov chains moved."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bdlrun.reporting.figures import canvas
from bdlrun.reporting.figures.names import fitted


@canvas.styled()
def acceptance_by_layer(
    names: Sequence[str], rates: np.ndarray, block_ranges: np.ndarray | None = None
) -> Figure:
    """Draws a bar for each layer's acceptance rate.

    `block_ranges` is `[layers, 2]`, and holds the rates of each layer's lowest and highest block.
    """
    height = max(canvas.HEIGHT, 1.2 + 0.19 * len(names))
    figure, axes = canvas.with_axes("proposals accepted", "", height)
    places = np.arange(len(names))
    axes.barh(places, rates, 0.6, color="#7fb8d8", label="whole layer")
    if block_ranges is not None:
        axes.hlines(places, *block_ranges.T, color=canvas.INK, label="lowest to highest block")
        canvas.legend_below(figure)
    axes.set_yticks(places, [fitted(name, 14) for name in names])
    axes.secondary_yaxis("right").set_ticks(places, [f"{rate:.1%}" for rate in rates])
    axes.set(xlim=(0, 1), ylim=(len(names) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(visible=False, axis="y")
    return figure


@canvas.styled()
def traces(chains: Mapping[int, tuple[np.ndarray, np.ndarray]], value_label: str) -> Figure:
    """Draws a line for each chain. `chains` gives its draw numbers and its values."""
    figure, axes = canvas.with_axes("draw", value_label)
    are_few = len(chains) <= len(canvas.PALETTE)
    for position, (chain, (draws, values)) in enumerate(chains.items()):
        axes.plot(
            draws,
            values,
            marker="o" if len(draws) == 1 else "",
            color=canvas.PALETTE[position % len(canvas.PALETTE)],
            linewidth=0.9 if are_few else 0.5,
            alpha=0.8 if are_few else 0.4,
            label=f"chain {chain}",
            rasterized=not are_few,
        )
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=(1, 2, 5, 10), min_n_ticks=1))
    if are_few and len(chains) > 1:
        canvas.legend_below(figure, columns=4)
    return figure
