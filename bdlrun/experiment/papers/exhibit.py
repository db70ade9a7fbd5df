"""How a paper's table or figure is described."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bdlrun.runs.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Job:
    overrides: tuple[str, ...]
    # Added at the smoke scale.
    smoke: tuple[str, ...]
    seeds: int = 1


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One number: read from each run of a job, or computed where it needs no run."""

    row: str
    column: str
    published: float | None = None
    job: Job | None = None
    # Gives None if the run has no such number.
    read: Callable[[Result], float | None] | None = None
    compute: Callable[[], float] | None = None
    decimals: int = 2


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    title: str
    cells: list[Cell]
    notes: tuple[str, ...] = ()
    # The figures of one row, by name, from its first run if it has any.
    draw: Callable[[str, Result | None], dict[str, "Figure"]] | None = None

    @property
    def jobs(self) -> list[Job]:
        return list(dict.fromkeys(cell.job for cell in self.cells if cell.job))


def metric(name: str, factor: float = 1) -> Callable[[Result], float | None]:
    return lambda run: factor * run.metrics[name] if name in run.metrics else None
