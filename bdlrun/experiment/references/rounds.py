"""A round of a growing reference: its runs, and what they say of its error."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bdlrun.core.large_arrays import by_rows
from bdlrun.core.randomness import derive
from bdlrun.data import Reference
from bdlrun.data.references.reference import ChainValues
from bdlrun.errors import BusyError
from bdlrun.experiment.assembly import Setup
from bdlrun.experiment.references.from_run import OWN_SCORES, evaluation_of
from bdlrun.experiment.references.own import SEED, CachedRun
from bdlrun.metrics.diagnostics import as_reference
from bdlrun.metrics.resolution import DISTANCES
from bdlrun.metrics.scorer import Metrics, Scorer
from bdlrun.metrics.scorers.values import PREDICTIVE_SAMPLES
from bdlrun.metrics.verdict import convergence_faults
from bdlrun.runs.assessment import diagnose
from bdlrun.runs.chain_errors import between, between_halves, chain_values
from bdlrun.runs.evaluator import Evaluation
from bdlrun.runs.identity import digest
from bdlrun.runs.result import Result

STARTS = ("smc", "optimised")


@dataclass
class Round:
    """Its runs, and the chains in them, are in the order of the starts."""

    scorer: Scorer
    runs: list[Result]
    evaluation: Evaluation
    chains: ChainValues
    # With those of the rounds before it.
    passes: int

    @classmethod
    def of(cls, runs: list[CachedRun]) -> "Round":
        """Those runs are made first that no other process has begun."""
        draws, scorer = runs[0].hmc.iterations - runs[0].hmc.warmup, runs[0].setup.scorer
        labelled = [
            (run, f"HMC reference {number} of {len(runs)}, to {draws:,} draws a chain")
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
        passes = round(sum(result.metrics["passes"] for result in results))
        return cls(scorer, results, Evaluation.joined(parts), joined, passes)

    def total(self, metric: str) -> float:
        return sum(run.metrics[metric] for run in self.runs)

    @cached_property
    def mixing(self) -> Metrics:
        return as_reference(diagnose(self.scorer, self.evaluation))

    @property
    def is_mixed(self) -> bool:
        return bool(self.mixing) and not convergence_faults(self.mixing)


def pooled(earlier: Round, last: Round, setup: Setup) -> Reference:
    scorer, runs = setup.scorer, last.runs
    parts = [run.stored_predictions()[scorer.values_name] for run in runs]
    values = by_rows(
        len(parts[0]), lambda rows: scorer.pooled([p[rows] for p in parts], PREDICTIVE_SAMPLES)
    )
    quality = _errors(scorer, earlier, last) | last.mixing | {"reference_passes": last.passes}
    own = last.evaluation.predictives["test"].predictions(scorer, derive(SEED, "scores"))
    if (targets := setup.dataset.test.targets) is not None:
        scores = scorer.against_targets(own, targets, runs[0].config.evaluation)
        quality |= {f"reference_{n}": scores[n] for n in OWN_SCORES if n in scores}
    divergences, draws = last.total("divergences"), last.total("draws")
    note = f"{divergences:,} of the reference's {draws:,} trajectories diverged."
    return Reference(
        label="our own HMC",
        identity=f"checked:{digest({'runs': [run.record['id'] for run in runs]})}",
        values=values,
        cdfs=own.cdfs,
        quality=quality,
        chains=last.chains,
        notes=(note,) if divergences else (),
    )


def _errors(scorer: Scorer, earlier: Round, last: Round) -> Metrics:
    chains = last.chains.values
    # The old draws are part of the whole, and so lie that much nearer to it than to the new ones.
    old_share = (
        earlier.total("draws") / last.total("draws") if last.runs[0].config.continue_from else 0
    )
    lengths = between(scorer, earlier.chains.values, chains)
    checks = {
        "chains": between_halves(scorer, chains),
        "starts": between(scorer, *np.split(chains, len(STARTS))),
        "lengths": {name: value / (1 - old_share) for name, value in lengths.items()},
    }
    errors = {
        "reference_error" if name == scorer.distance else f"reference_error_{name}": max(
            check[name] for check in checks.values()
        )
        for name in lengths
        if name.endswith(DISTANCES)
    }
    errors |= {f"reference_floor_{name}": value for name, value in checks["chains"].items()}
    return errors | {f"reference_error_{n}": check[scorer.distance] for n, check in checks.items()}
