"""The checked reference that a run of format 2 was begun with. Its rounds were separate runs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, product

from bdlrun.core.randomness import derive
from bdlrun.data import Reference
from bdlrun.experiment.assembly import Setup
from bdlrun.experiment.location import Judge
from bdlrun.experiment.references.growing import first_that_suffices
from bdlrun.experiment.references.own import SEED, CachedRun
from bdlrun.experiment.references.rounds import STARTS, Round
from bdlrun.settings import Config


def released_reference(config: Config, setup: Setup, judge: Judge) -> Reference:
    settings = config.reference_checked

    def runs(iterations: int) -> Iterator[CachedRun]:
        keys = {"iterations": iterations, "warmup": None, "chains": settings.chains}
        for (kind, start), number in product(enumerate(STARTS), range(config.reference_runs)):
            seed = int(derive(SEED, "checked", iterations, kind, number).integers(2**31, 2**32))
            hmc = replace(config.reference_hmc, start=start, **keys)
            yield CachedRun.of(config, setup, hmc, seed)

    def plan(first: int) -> Iterator[partial[Round]]:
        passes = 0
        for own in (list(runs(first << doublings)) for doublings in count()):
            if (passes := passes + sum(run.hmc.passes for run in own)) > (settings.budget or 0):
                return
            yield partial(lambda own, passes: replace(Round.of(own), passes=passes), own, passes)

    chosen = next(each for first in (64, 32, 16, 8) if len(each := list(plan(first))) > 1)
    tolerance = settings.tolerance or setup.scorer.tolerance
    return first_that_suffices((make() for make in chosen), setup, tolerance, judge)
