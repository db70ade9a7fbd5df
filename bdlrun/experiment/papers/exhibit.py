"""How a paper's table or figure is described."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bdlrun.runs.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Job:
    """The settings of some runs that differ only in their seed."""

    overrides: tuple[str, ...]
    # These overrides are added at the smoke scale, which only shows that the runs work.
    smoke: tuple[str, ...]
    seeds: int = 1


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One number. It is read from each run of a job, or computed if it needs no run."""

    row: str
    column: str
    published: float | None = None
    job: Job | None = None
    # This gives None if the run has no such number.
    read: Callable[[Result], float | None] | None = None
    compute: Callable[[], float] | None = None
    decimals: int = 2


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    """A table of a paper, with any figures that belong to it."""

    title: str
    cells: list[Cell]
    notes: tuple[str, ...] = ()
    # This draws a row's figures, by name. It gets the row's name, and its first run if it has one.
    draw: Callable[[str, Result | None], dict[str, "Figure"]] | None = None

    @property
    def jobs(self) -> list[Job]:
        return list(dict.fromkeys(cell.job for cell in self.cells if cell.job))


def metric(name: str, factor: float = 1) -> Callable[[Result], float | None]:
    """Makes a cell's `read` for one metric, in the paper's unit."""
    return lambda run: factor * run.metrics[name] if name in run.metrics else None
