"""A reference that knows its own error.

It is made in rounds of HMC runs, from two kinds of start, and each round is twice as long as the
last. A round's error is the largest of three distances: between halves of its chains, between its
two starts, and from the round before. Every run is cached on its own. So the reference resumes, a
larger budget goes on from the last round, and the jobs of a sweep share the work.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count, product

import numpy as np

from bdlrun.compute.randomness import derive
from bdlrun.data import Reference
from bdlrun.data.references.reference import ChainValues
from bdlrun.errors import BusyError, UsageError
from bdlrun.evaluation.assessment import diagnose
from bdlrun.evaluation.chain_errors import chain_values, distance, halvings
from bdlrun.evaluation.evaluator import Evaluation
from bdlrun.evaluation.scorer import Metrics, Scorer
from bdlrun.evaluation.scorers.values import PREDICTIVE_SAMPLES
from bdlrun.evaluation.verdict import convergence_faults
from bdlrun.experiment.assembly import Setup
from bdlrun.experiment.location import ReferenceChoice, run_identity
from bdlrun.experiment.own_reference import LONG_WAIT_SECONDS, SEED, CachedRun
from bdlrun.experiment.run_as_reference import OWN_SCORES, evaluation_of
from bdlrun.files.large_arrays import by_rows
from bdlrun.metrics.diagnostics import as_reference
from bdlrun.runs.identity import digest
from bdlrun.runs.result import Result
from bdlrun.settings import Config
from bdlrun.text.wording import duration, has_arrived

log = logging.getLogger(__name__)

_STARTS = ("smc", "optimised")
# Iterations of the first round. The shorter ones are for a budget that allows no more.
_FIRST_LENGTHS = (64, 32, 16, 8)


@dataclass(frozen=True)
class Round:
    """Its runs, and the chains in them, are in the order of the starts."""

    runs: list[Result]
    evaluation: Evaluation
    chains: ChainValues


def checked_reference(config: Config, setup: Setup) -> ReferenceChoice:
    plan = _plan(config, setup)
    tolerance = config.reference_checked.tolerance or setup.scorer.tolerance
    first = plan[0][0]
    identity = run_identity(first.config, first.setup) | asdict(config.reference_checked)
    identity |= {"tolerance": tolerance, "budget": len(plan)}
    return ReferenceChoice(f"checked:{digest(identity)}", partial(_make, plan, tolerance))


def _plan(config: Config, setup: Setup) -> list[list[CachedRun]]:
    """All the rounds that the budget allows. It goes by counting, so that a sweep's jobs agree."""
    settings = config.reference_checked

    def runs(iterations: int) -> Iterator[CachedRun]:
        for (kind, start), number in product(enumerate(_STARTS), range(settings.runs)):
            keys = {"iterations": iterations, "warmup": None, "chains": settings.chains}
            seed = int(derive(SEED, "checked", iterations, kind, number).integers(2**31, 2**32))
            yield CachedRun.of(
                config, setup, replace(config.reference_hmc, start=start, **keys), seed
            )

    for first in _FIRST_LENGTHS:
        plan: list[list[CachedRun]] = []
        for doublings in count():
            if _passes(*plan, following := list(runs(first << doublings))) > settings.budget:
                break
            plan.append(following)
        if len(plan) > 1:
            return plan
    raise UsageError(
        f"reference_checked.budget={settings.budget} is too small for two rounds to compare. Use "
        f"reference_checked.budget={_passes([*runs(first), *runs(2 * first)])} at least."
    )


def _passes(*rounds: list[CachedRun]) -> int:
    return sum(run.hmc.passes for runs in rounds for run in runs)


def _make(plan: list[list[CachedRun]], tolerance: float) -> Reference:
    scorer, is_told, rounds = plan[0][0].setup.scorer, False, list[Round]()
    for number, runs in enumerate(plan):
        if not is_told and not all(run.is_finished() for run in runs):
            is_told = _tell_the_cost(plan[number:], max(1, 2 - number))
        rounds = [*rounds[-1:], _complete(runs, scorer)]
        if number and (quality := _judge(scorer, rounds, tolerance))["reference_trusted"]:
            break
    return _pooled(
        rounds[-1], plan[0][0].setup, quality | {"reference_passes": _passes(*plan[: number + 1])}
    )


def _tell_the_cost(rounds: list[list[CachedRun]], certain: int) -> bool:
    pace = rounds[0][0].seconds_for_a_pass()
    least, most = pace * _passes(*rounds[:certain]), pace * _passes(*rounds)
    if most > LONG_WAIT_SECONDS:
        span = f"from {duration(least)} to {duration(most)} more, as its error demands"
        log.warning(
            "The checked reference will take %s. It resumes if stopped, and "
            "reference_checked.budget limits it.",
            span if least < most else f"about {duration(most)} more",
        )
    return True


def _complete(runs: list[CachedRun], scorer: Scorer) -> Round:
    """First those that no other process has begun."""
    labelled = [
        (run, f"Reference run {number} of {len(runs)}, {run.hmc.iterations} iterations")
        for number, run in enumerate(runs, 1)
    ]
    for run, label in labelled:
        with suppress(BusyError):
            run.made(label, wait=False)
    results = [run.made(label) for run, label in labelled]
    parts = [evaluation_of(result) for result in results]
    chains = [
        chain_values(scorer, part.predictives["test"], result.seeds[0])
        for part, result in zip(parts, results, strict=True)
    ]
    joined = ChainValues(np.concatenate([each.values for each in chains]), chains[0].stride)
    return Round(results, Evaluation.joined(parts), joined)


def _judge(scorer: Scorer, rounds: list[Round], tolerance: float) -> Metrics:
    earlier, last = rounds
    chains = last.chains.values
    halves = [distance(scorer, chains[a], chains[b]) for a, b in halvings(len(chains))]
    checks = {
        "reference_error_chains": float(np.mean(halves)),
        "reference_error_starts": distance(scorer, *np.split(chains, len(_STARTS))),
        "reference_error_lengths": distance(scorer, earlier.chains.values, chains),
    }
    error, mixing = max(checks.values()), as_reference(diagnose(scorer, last.evaluation))
    if not all(has_arrived(run.metrics) for run in last.runs):
        mixing["reference_arrived"] = 0
    is_trusted = error <= tolerance and bool(mixing) and not convergence_faults(mixing)
    verdict = {"reference_error": error, "reference_tolerance": tolerance}
    return verdict | {"reference_trusted": int(is_trusted)} | checks | mixing


def _pooled(last: Round, setup: Setup, quality: Metrics) -> Reference:
    scorer, runs = setup.scorer, last.runs
    parts = [run.stored_predictions()[scorer.values_name] for run in runs]
    values = by_rows(
        len(parts[0]), lambda rows: scorer.pooled([p[rows] for p in parts], PREDICTIVE_SAMPLES)
    )
    if (targets := setup.dataset.test.targets) is not None:
        own = last.evaluation.predictives["test"].predictions(scorer, derive(SEED, "scores"))
        scores = scorer.against_targets(own, targets, runs[0].config.evaluation)
        quality |= {f"reference_{n}": scores[n] for n in OWN_SCORES if n in scores}
    notes = []
    if quality["reference_trusted"]:
        name = scorer.distance.replace("_", " ")
        notes.append(
            f"The reference is trusted: its error is {quality['reference_error']:.4f} in {name}."
        )
    if divergences := sum(run.metrics["divergences"] for run in runs):
        draws = sum(run.metrics["draws"] for run in runs)
        notes.append(f"{divergences:,} of the reference's {draws:,} trajectories diverged.")
    return Reference(
        label="checked HMC",
        identity=f"checked:{digest({'runs': [run.record['id'] for run in runs]})}",
        values=values,
        quality=quality,
        chains=last.chains,
        notes=tuple(notes),
    )
