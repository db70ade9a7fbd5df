"""A figure as the report shows it."""

from dataclasses import dataclass

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Panel:
    """`name` is the file's. Where there is no figure, the caption says why."""

    name: str
    title: str
    caption: str
    figure: Figure | None
