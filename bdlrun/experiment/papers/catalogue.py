"""All exhibits, and choosing a part of one."""

from collections.abc import Sequence
from dataclasses import replace

from bdlrun.errors import UsageError
from bdlrun.experiment.papers import competition, gibbs, sae
from bdlrun.experiment.papers.exhibit import Exhibit, Job

EXHIBITS = gibbs.EXHIBITS | sae.EXHIBITS | competition.EXHIBITS
# Two seeds are the fewest that give a standard error.
_SMOKE_SEEDS = 2


def part_of(exhibit: Exhibit, rows: Sequence[str], columns: Sequence[str]) -> Exhibit:
    """Keeps the chosen rows and columns. A row such as `imdb agreement` goes by its first word."""
    cells = exhibit.cells
    for kind, chosen in (("row", rows), ("column", columns)):
        known = list(dict.fromkeys(getattr(cell, kind).split()[0] for cell in exhibit.cells))
        if unknown := [name for name in chosen if name not in known]:
            raise UsageError(f"There is no {kind} {unknown[0]!r}. Choose from {', '.join(known)}.")
        cells = [cell for cell in cells if not chosen or getattr(cell, kind).split()[0] in chosen]
    return replace(exhibit, cells=cells)


def commands_of(
    job: Job, smoke: bool, seeds: int | None, overrides: Sequence[str]
) -> list[list[str]]:
    """Gives the overrides of each of a job's runs. For any key, the user's value wins."""
    for override in overrides:
        if override.startswith("seed="):
            raise UsageError("seed is set for each run. Use --seeds N for the seeds 0 to N - 1.")
        if override.startswith(("dataset=", "method=", "experiment=")):
            raise UsageError(
                f"{override} would put other runs under the table's names. Choose a part of it "
                "with --rows and --columns."
            )
    count = seeds or (min(job.seeds, _SMOKE_SEEDS) if smoke else job.seeds)
    stacked = [*job.overrides, *(job.smoke if smoke else ()), *overrides]
    by_key = {override.partition("=")[0]: override for override in stacked}
    return [[*by_key.values(), f"seed={seed}"] for seed in range(count)]
