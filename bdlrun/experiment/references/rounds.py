"""A round of our own reference: its runs, their pooled predictions, and the error of those."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.large_arrays import by_rows
from bdlrun.core.randomness import derive
from bdlrun.data import Reference
from bdlrun.data.references.reference import ChainValues
from bdlrun.errors import BusyError
from bdlrun.experiment.assembly import ConfiguredProblem
from bdlrun.experiment.references.cached_run import CachedRun
from bdlrun.experiment.references.from_run import (
    PARTLY_KNOWN_ERROR,
    evaluation_of,
    own_quality,
    passed_on_warnings,
)
from bdlrun.metrics.diagnostics import as_reference
from bdlrun.metrics.resolution import DISTANCES
from bdlrun.metrics.scorer import Metrics
from bdlrun.metrics.scorers.values import PREDICTIVE_SAMPLES
from bdlrun.metrics.verdict import convergence_faults
from bdlrun.runs.chain_errors import between, between_halves, chain_values, noise_floor
from bdlrun.runs.continuation import final_state
from bdlrun.runs.evaluator import Evaluation
from bdlrun.runs.identity import digest
from bdlrun.runs.result import Result

# A bias that one kind of start leaves shows as a distance from the chains of the other kind.
STARTS = ("smc", "optimised")


@dataclass
class Round:
    """Finished runs of HMC. They, and the chains in them, are in the order of `STARTS`."""

    planned: list[CachedRun]
    runs: list[Result]
    evaluation: Evaluation
    chains: ChainValues
    # The round before had these predictions, by chain, and this many draws in all.
    earlier_chains: ChainValues | None = None
    earlier_draws: float = 0

    @classmethod
    def make(cls, planned: list[CachedRun], earlier: "Round | None" = None) -> "Round":
        """Makes the runs that are not in the cache. They lengthen those of the `earlier` round."""
        setup, runs = planned[0].setup, _make_all(planned)
        evaluations = [evaluation_of(run) for run in runs]
        by_run = [
            chain_values(setup.scorer, evaluation.predictives["test"], run.seeds[0])
            for evaluation, run in zip(evaluations, runs, strict=True)
        ]
        chains = ChainValues(np.concatenate([part.values for part in by_run]), by_run[0].stride)
        before = (earlier.chains, earlier.total("draws")) if earlier else (None, 0)
        joined = Evaluation.joined(evaluations) if len(runs) > 1 else evaluations[0]
        return cls(planned, runs, joined, chains, *before)

    def lengthened(self, draws: int) -> "Round":
        """Makes the next round, at the end of which each chain has so many draws."""
        return Round.make([run.lengthened(run.hmc.warmup + draws) for run in self.planned], self)

    @property
    def setup(self) -> ConfiguredProblem:
        return self.planned[0].setup

    def total(self, metric: str) -> float:
        """Sums a metric over the runs. A lengthened run's counts include the earlier rounds."""
        return sum(run.metrics[metric] for run in self.runs)

    @property
    def passes(self) -> int:
        return round(self.total("passes"))

    def last_positions(self) -> Tensor:
        """Where each chain stands at the end of the round."""
        return torch.cat([final_state(run)["method"]["point"]["theta"] for run in self.runs])

    @cached_property
    def convergence(self) -> Metrics:
        """R-hat and the effective sample size of all the chains. A single run has them already."""
        if len(self.runs) == 1:
            return as_reference(self.runs[0].metrics)
        return as_reference(self.evaluation.diagnostics(self.setup.scorer.likelihood))

    @property
    def has_mixed(self) -> bool:
        return "reference_rhat" in self.convergence and not convergence_faults(self.convergence)

    @cached_property
    def pooled(self) -> Reference:
        """The runs' joint predictions and their scores, which is enough to take distances."""
        scorer, runs = self.setup.scorer, self.runs
        by_run = [run.stored_predictions()[scorer.values_name] for run in runs]
        values = by_rows(
            len(by_run[0]),
            lambda rows: scorer.pooled([part[rows] for part in by_run], PREDICTIVE_SAMPLES),
        )
        rng = derive(runs[0].seeds[0], "scores")
        predictions = self.evaluation.predictives["test"].predictions(scorer, rng)
        scores = {}
        if (test := self.setup.dataset.by_element.test).targets is not None:
            scores = scorer.against_targets(predictions, test.observed, runs[0].config.evaluation)
        return Reference(
            label="our own HMC",
            identity=f"checked:{digest({'runs': [run.record['id'] for run in runs]})}",
            values=values,
            cdfs=predictions.cdfs,
            quality=own_quality(scores),
            chains=self.chains if len(self.chains.values) > 1 else None,
        )

    def reference(self) -> Reference:
        """Returns the pooled predictions, with all that is known of their error."""
        quality = self.errors | self.convergence | {"reference_passes": self.passes}
        return replace(self.pooled, quality=quality | self.pooled.quality, notes=self._notes())

    @cached_property
    def errors(self) -> Metrics:
        """The error is the largest of three distances. A first round has only its noise floor.

        They are between halves of the chains, between the two starts, and between the new draws
        and the earlier ones.
        """
        scorer, chains = self.setup.scorer, self.chains.values
        if self.earlier_chains is None:
            return own_quality(noise_floor(scorer, self.evaluation.predictives["test"]))
        # The earlier draws are part of the whole, and so are nearer to it than to the new draws.
        new_fraction = 1 - self.earlier_draws / self.total("draws")
        from_earlier = between(scorer, self.earlier_chains.values, chains)
        checks = {
            "chains": between_halves(scorer, chains),
            "starts": between(scorer, *np.split(chains, len(STARTS))),
            "lengths": {name: value / new_fraction for name, value in from_earlier.items()},
        }
        errors = {}
        for name in from_earlier:
            if name.endswith(DISTANCES):
                key = "reference_error" if name == scorer.distance else f"reference_error_{name}"
                errors[key] = max(distances[name] for distances in checks.values())
        errors |= {f"reference_floor_{name}": value for name, value in checks["chains"].items()}
        for check, distances in checks.items():
            errors[f"reference_error_{check}"] = distances[scorer.distance]
        return errors

    def _notes(self) -> tuple[str, ...]:
        notes = []
        is_too_short = self.earlier_chains is None and "reference_rhat" not in self.convergence
        if is_too_short or len(self.chains.values) == 1:
            notes.append(PARTLY_KNOWN_ERROR)
        if divergences := self.total("divergences"):
            draws = self.total("draws")
            notes.append(f"{divergences:,} of the reference's {draws:,} trajectories diverged.")
        for run in self.runs:
            warnings = passed_on_warnings(run, leave_out=["divergences"])
            # The user sets the keys of this run's method as those of `reference_hmc`.
            notes += [re.sub(r"\bmethod\.(?=\w)", "reference_hmc.", text) for text in warnings]
        return tuple(dict.fromkeys(notes))


def _make_all(planned: list[CachedRun]) -> list[Result]:
    """Makes the runs that no other process has begun, and only then waits for the others."""
    draws = planned[0].hmc.iterations - planned[0].hmc.warmup
    labels = ["HMC reference"]
    if len(planned) > 1:
        labels = [
            f"HMC reference at {draws:,} draws a chain, run {number} of {len(planned)}"
            for number in range(1, len(planned) + 1)
        ]
    made = {}
    for run, label in zip(planned, labels, strict=True):
        with suppress(BusyError):
            made[label] = run.make(label, wait=False)
    return [made.get(label) or run.make(label) for run, label in zip(planned, labels, strict=True)]
