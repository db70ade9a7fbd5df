"""Images beside their most probable classes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from bdlrun.reporting.figures import canvas
from bdlrun.reporting.figures.names import fitted

# One card, in units of its image's side.
_CARD_WIDTH, _CARD_HEIGHT, _BAR_START, _BAR_WIDTH = 3.75, 1.2, 1.08, 2.5
_COLUMNS, _CLASSES_SHOWN, _NAME_EMS = 2, 2, 11.2
_LARGEST_UNSMOOTHED = 128


@canvas.styled()
def image_cards(
    images: np.ndarray, probs: np.ndarray, labels: np.ndarray | None, class_names: Sequence[str]
) -> Figure:
    """`images` is `[rows, channels, height, width]`, and `probs` is `[rows, classes]`."""
    width, height = _COLUMNS * _CARD_WIDTH, -(-len(images) // _COLUMNS) * _CARD_HEIGHT
    figure = canvas.blank(canvas.WIDTH * height / width + 0.25)
    axes = figure.add_subplot()
    axes.set_axis_off()
    for row, picture in enumerate(_pictures(images)):
        left, top = row % _COLUMNS * _CARD_WIDTH, row // _COLUMNS * _CARD_HEIGHT
        tall, wide = np.array(picture.shape[:2]) / max(picture.shape[:2])
        axes.imshow(
            picture,
            extent=(left, left + wide, top + tall, top),
            cmap="gray",
            vmin=0,
            vmax=1,
            interpolation="none" if max(picture.shape) <= _LARGEST_UNSMOOTHED else "antialiased",
        )
        truth = None if labels is None else int(labels[row])
        _describe(axes, left + _BAR_START, top, probs[row], truth, class_names)
    axes.set(xlim=(0, width - 0.1), ylim=(height - 0.15, -0.02))
    return figure


def _describe(
    axes: Axes, left: float, top: float, probs: np.ndarray, truth: int | None, names: Sequence[str]
) -> None:
    ranked = np.argsort(-probs, kind="stable")[:_CLASSES_SHOWN]
    for line, which in enumerate(ranked):
        y = top + 0.34 * line
        for share, colour in ((1, "#f1f3f5"), (probs[which], "#a9d1ea")):
            axes.add_artist(Rectangle((left, y), _BAR_WIDTH * share, 0.3, color=colour, lw=0))
        name = fitted(names[which], _NAME_EMS)
        axes.text(left + 0.04, y + 0.16, name, size=8, va="center")
        chance = _probability(probs[which])
        axes.text(left + _BAR_WIDTH - 0.04, y + 0.16, chance, size=8, va="center", ha="right")
    if truth is not None:
        mark, colour = ("✓", canvas.GREY) if truth == ranked[0] else ("✗", canvas.RED)
        verdict = f"{mark} true: {fitted(names[truth], _NAME_EMS)}"
        axes.text(left + 0.04, top + 0.86, verdict, size=8, va="center", color=colour)


def _probability(value: float) -> str:
    """Rounding never claims certainty."""
    return ">0.99" if value > 0.99 else "<0.01" if value < 0.01 else f"{value:.2f}"


def _pictures(images: np.ndarray) -> np.ndarray:
    """Between 0 and 1, on one scale. Three channels are colours, and any others are averaged."""
    is_colour = images.shape[1] == 3
    pictures = images.transpose(0, 2, 3, 1).astype(float) if is_colour else images.mean(1)
    if is_colour and images.dtype == np.uint8:
        return pictures / 255
    return (pictures - pictures.min()) / (np.ptp(pictures) or 1)
