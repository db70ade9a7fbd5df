"""Our own HMC reference, which knows its error and grows until that is small enough.

Its chains come from two kinds of start, and each round doubles their draws. A round's error is the
largest of three distances: between halves of the chains, between the two starts, and between its
new draws and the earlier ones. Every round is cached. So the reference resumes, it goes on where a
closer run or a larger budget asks for more, and the jobs of a sweep share the work.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import pairwise, product

from bdlrun.backends.pace import seconds_for_a_step
from bdlrun.core import effort
from bdlrun.core.randomness import derive
from bdlrun.data import Reference
from bdlrun.errors import UsageError
from bdlrun.experiment.assembly import Setup
from bdlrun.experiment.location import Judge, ReferenceChoice, run_identity
from bdlrun.experiment.references.own import SEED, CachedRun
from bdlrun.experiment.references.rounds import STARTS, Round, pooled
from bdlrun.metrics.resolution import bounds
from bdlrun.runs.identity import digest
from bdlrun.settings import Config

log = logging.getLogger(__name__)

_SECONDS_FOR_AN_ITERATION = 0.004
# The first round has half as many draws. The shorter ones are for a budget that allows no more.
_WARMUPS = (160, 80, 40, 20, 10, 4)
# A last round takes what the budget has left, if that adds at least this share to the draws.
_LEAST_GROWTH = 0.25
# For a quantity: the distributions that each run keeps, over all the test rows.
_COMPONENTS = 2_000_000


def growing_reference(config: Config, setup: Setup) -> ReferenceChoice:
    runs, settings = _first_runs(config, setup), config.reference_checked
    is_checked = config.reference == "checked"
    tolerance = settings.tolerance or (setup.scorer.tolerance if is_checked else None)
    identity = run_identity(runs[0].config, runs[0].setup) | asdict(settings)
    identity |= {"tolerance": tolerance, "runs": config.reference_runs}

    def get(judge: Judge) -> Reference:
        return first_that_suffices(_rounds(runs, settings.budget), setup, tolerance, judge)

    return ReferenceChoice(f"checked:{digest(identity)}", get)


def first_that_suffices(
    rounds: Iterable[Round], setup: Setup, tolerance: float | None, judge: Judge
) -> Reference:
    """Or else the last. With no `tolerance`, it must resolve the distance that it is to judge."""
    name = setup.scorer.distance
    for earlier, last in pairwise(rounds):
        reference = pooled(earlier, last, setup)
        quality = reference.quality
        error = quality["reference_error"]
        if tolerance:
            quality["reference_tolerance"], is_enough = tolerance, error <= tolerance
        else:
            is_enough = name not in bounds(judge(reference) | quality)
        is_small = is_enough or error <= (tolerance or setup.scorer.tolerance)
        quality["reference_trusted"] = int(is_small and last.is_mixed)
        said = f"its error is {error:.4f} in {name.replace('_', ' ')}"
        log.debug("After %d passes, %s: %s", quality["reference_passes"], said, quality)
        if is_enough and last.is_mixed:
            break
    notes = [f"The reference is trusted: {said}."] if quality["reference_trusted"] else []
    return replace(reference, notes=(*notes, *reference.notes))


def _first_runs(config: Config, setup: Setup) -> list[CachedRun]:
    """Such that the budget holds two rounds. It goes by counting, so that a sweep's jobs agree."""
    settings, given = config.reference_checked, config.reference_hmc
    chains, count = settings.chains or given.chains, len(STARTS) * config.reference_runs
    budget = settings.budget or _usual_budget(setup, chains, given.max_leapfrog_steps)
    is_warmup_given = given.iterations is None and given.warmup
    for warmup in [given.warmup] if is_warmup_given else _WARMUPS:
        hmc = replace(given, iterations=2 * warmup, warmup=warmup, chains=chains, arrival="none")
        needed = config.reference_runs * sum(replace(hmc, start=start).passes for start in STARTS)
        if needed <= budget:
            break
    else:
        raise UsageError(
            f"reference_checked.budget={budget} is too small for two rounds to compare. Use "
            f"reference_checked.budget={needed} at least."
        )
    if hmc.is_tuned:  # by halvings, so that like budgets share their rounds
        longest = hmc.expected_steps + (budget - needed) / (count * chains * hmc.iterations)
        halvings = max(0, math.ceil(math.log2(hmc.max_leapfrog_steps / longest)))
        hmc = replace(hmc, max_leapfrog_steps=hmc.max_leapfrog_steps >> halvings)
    size = max(config.evaluation.mixture_size, _COMPONENTS // len(setup.dataset.test))
    make = partial(CachedRun.of, config, setup, mixture_size=size)
    return [
        make(
            replace(hmc, start=start, iterations=warmup + math.ceil(warmup / 2)),
            int(derive(SEED, "checked", kind, number).integers(2**31, 2**32)),
        )
        for (kind, start), number in product(enumerate(STARTS), range(config.reference_runs))
    ]


def _rounds(runs: list[CachedRun], budget: int | None) -> Iterator[Round]:
    hmc, setup = runs[0].hmc, runs[0].setup
    draws = hmc.iterations - hmc.warmup
    yield Round.of(runs)
    more = draws
    while more >= _LEAST_GROWTH * draws:
        draws += more
        runs = [run.lengthened(hmc.warmup + draws) for run in runs]
        yield (last := Round.of(runs))
        steps = [run.metrics.get("leapfrog_steps", hmc.leapfrog_steps) for run in last.runs]
        limit = budget or _usual_budget(setup, hmc.chains, sum(steps) / len(steps))
        more = min(draws, int((limit - last.passes) / (hmc.chains * sum(steps))))


def _usual_budget(setup: Setup, chains: int, steps: float) -> int:
    seconds = seconds_for_a_step(setup.problem, chains) + _SECONDS_FOR_AN_ITERATION / steps
    limits = effort.current()
    return max(limits.reference_passes, int(chains * limits.reference_seconds / seconds))
