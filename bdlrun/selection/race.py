"""The race: short runs of the candidates on most of the training rows, scored on the rest.

A few candidates that differ much run first, and then variations of the best. Those that are still
close go on to further folds, while the time lasts. Times are estimated by counting operations, so
all machines run the same race.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun.baseline import Baseline
from bdlrun.core import effort
from bdlrun.core.network.streamed_inputs import subset_of
from bdlrun.likelihoods import Likelihood
from bdlrun.likelihoods.elements import Observations, for_prediction, leaving_out_gaps
from bdlrun.likelihoods.facts import as_tensors, log_prob_given
from bdlrun.methods import empirical_bayes
from bdlrun.methods.empirical_bayes import Fit, pilot
from bdlrun.priors import Prior
from bdlrun.problem import Problem
from bdlrun.selection.candidates import Candidate, Likelihoods
from bdlrun.selection.folds import Fold, Folds
from bdlrun.selection.scores import Gap, Scores

# A candidate's run on one fold has this many rounds of the pilot chains,
_ROUNDS = pilot.QUICK_ROUNDS
# and at most this many rows.
_MOST_ROWS = 3000
# It gets fewer rows if it would take longer than this on two ordinary cores,
_SECONDS_FOR_A_RUN = 3.5
# but at least this many.
_FEWEST_ROWS = 500
# Where the widths are open, this small network is tried too. It often suits noisy rows better.
_NARROW = (8,)
# Only so many of the best go on to another fold.
_MOST_IN_A_LATER_FOLD = 4
# The user is warned only of a winner that is this many nats a row behind the baseline.
_NOTABLY_BEHIND = 0.05


@dataclass
class Entry(Scores):
    """A candidate's scores, with its run on the first fold."""

    fit: Fit | None = None


@dataclass(kw_only=True)
class Race:
    """Runs candidates, and compares them row by row."""

    # Builds a candidate's problem on all the training rows.
    problem_of: Callable[[Candidate], Problem]
    likelihoods: Likelihoods
    prior: Prior
    classes: int
    folds: Folds
    # This is called after each run.
    after_run: Callable[[], object]
    entries: dict[Candidate, Entry] = field(default_factory=dict)
    baseline: Scores = field(default_factory=Scores)
    baseline_name: str = ""
    # These are its estimated time so far, and the rows that have gone through the networks.
    seconds: float = 0.0
    rows_seen: int = 0

    def run(self, first: Candidate, is_start_open: bool) -> Candidate:
        """Gives the winner. `first` is the simplest candidate, which wins where none can run."""
        rows = min(_MOST_ROWS, len(self.folds.counted))
        while self._seconds_for(first, rows) > _SECONDS_FOR_A_RUN and rows > _FEWEST_ROWS:
            rows = max(_FEWEST_ROWS, 3 * rows // 4)
        self._folds = self.folds.all(rows)
        self._scored: dict[int, Observations] = {}
        # A network that is slow even on those rows runs only as far as its likelihood is open.
        is_quick = is_start_open and self._seconds_for(first, rows) <= _SECONDS_FOR_A_RUN
        # A single layer needs no wide start. It still runs, to be compared with the baseline.
        may_start_wide = is_quick and not self.problem_of(first).has_one_layer
        starts = (False, True) if may_start_wide else (False,)
        noises, warps = self.likelihoods.noises, self.likelihoods.warps
        if not self._folds or not (is_quick or len(noises) * len(warps) > 1):
            return first
        # The choices that matter most come first, since the time may not last for all.
        options: dict[str, tuple[Any, ...]] = {
            "is_warped": warps,
            "noise": noises,
            "warps_inputs": (first.warps_inputs, False),
            "starts_wide": starts,
        }
        flexible = replace(first, noise=noises[-1], is_warped=warps[-1])
        pairs = [
            [replace(each, starts_wide=wide) for wide in starts]
            for each in dict.fromkeys([first, flexible])
        ]
        for candidate in chain(*pairs):
            self._extend(candidate)
        # However long those took, half of the race's time is left for the rest.
        half = effort.current().race_seconds / 2
        self._limit = half + max(half, self.seconds)
        if first.hidden:
            options["hidden"] = first.hidden, _NARROW
            for pair in pairs:
                self._catch_up(replace(min(pair, key=self._loss_of), hidden=_NARROW))
        self._vary(options)
        for number in range(1, len(self._folds)):
            self._run_next_fold()
            if number == 1:  # Two folds may prefer another candidate than the first did.
                self._vary(options)
        unwarped = replace(first, warps_inputs=False)
        self._score_baseline(unwarped)
        if first.hidden and self.baseline.folds and not self._behind_leader(self.baseline).is_clear:
            # A linear model runs however short the time is, so that the defaults can end on it.
            for _ in range(self.baseline.folds):
                self._extend(replace(unwarped, hidden=()))
        return self._winner()

    def _vary(self, options: dict[str, tuple[Any, ...]]) -> None:
        """Changes one choice of the leader after another."""
        for key, values in options.items():
            leader = self.leader
            for value in values:
                if (variation := replace(leader, **{key: value})) not in self.entries:
                    self._catch_up(variation)

    def _catch_up(self, candidate: Candidate) -> None:
        """Runs a new candidate on the leader's folds, unless it falls behind or time is short."""
        leader = self.entries[self.leader]
        if self._can_afford([candidate] * leader.folds):
            for _ in range(leader.folds):
                self._extend(candidate)
                if self.entries[candidate].behind(leader).is_clear:
                    return

    def _run_next_fold(self) -> None:
        """Gives it to the leader and to those that are close, as far as the time lasts."""
        close = [
            each for each in self._ranked() if not self._behind_leader(self.entries[each]).is_clear
        ]
        if len(close) > 1 and self._can_afford(close[:2]):
            for candidate in close[:_MOST_IN_A_LATER_FOLD]:
                if self._can_afford([candidate]):
                    self._extend(candidate)

    def _loss_of(self, candidate: Candidate) -> float:
        return self.entries[candidate].loss[0]

    @property
    def leader(self) -> Candidate:
        return self._ranked()[0]

    def _ranked(self) -> list[Candidate]:
        """The candidates that have run on the most folds, from the best on."""
        most = max(entry.folds for entry in self.entries.values())
        left = [candidate for candidate, entry in self.entries.items() if entry.folds == most]
        return sorted(left, key=self._loss_of)

    def _behind_leader(self, scores: Scores) -> Gap:
        return scores.behind(self.entries[self.leader])

    def _winner(self) -> Candidate:
        level = (
            each for each in self._ranked() if self._behind_leader(self.entries[each]).is_level
        )
        return min(level, key=lambda candidate: candidate.complexity)

    def is_behind_baseline(self, entry: Entry) -> bool:
        if not self.baseline.folds:
            return False
        # Chains that disagree are no excuse here, since the user's own run may fare no better.
        gap = entry.behind(self.baseline)._replace(error_of_runs=0.0)
        return gap.is_clear and gap.nats > _NOTABLY_BEHIND

    def _observations(self, rows: np.ndarray) -> Observations:
        """Pixels and tokens are scored one by one, and so the race is run in nats for each."""
        problem = self.problem_of(next(iter(self.entries)))
        targets = torch.tensor(problem.source.targets[rows], device="cpu")
        return Observations.of(problem.likelihood.unweighted, targets)

    def _held_out(self, fold: Fold) -> Observations:
        if id(fold) not in self._scored:
            self._scored[id(fold)] = self._observations(fold.held_out)
        return self._scored[id(fold)]

    def _scored_rows(self, fold: Fold) -> np.ndarray:
        """The training row that each of the fold's held-out observations comes from."""
        return fold.held_out[self._held_out(fold).rows.numpy()]

    def _weights_and_units(self, fold: Fold) -> tuple[np.ndarray, np.ndarray]:
        rows = self._scored_rows(fold)
        return self.folds.weights[rows], self.folds.units[rows]

    def _seconds_for(self, candidate: Candidate, rows: int) -> float:
        problem = self.problem_of(candidate)
        if not empirical_bayes.can_sample(problem):
            return _SECONDS_FOR_A_RUN
        return empirical_bayes.seconds_for(problem, rows, _ROUNDS, candidate.starts_wide)

    def _can_afford(self, candidates: list[Candidate]) -> bool:
        rows = len(self._folds[0].fitted)
        return (
            self.seconds + sum(self._seconds_for(each, rows) for each in candidates) <= self._limit
        )

    def _extend(self, candidate: Candidate) -> None:
        """Runs the candidate on its next fold."""
        entry, whole = self.entries.setdefault(candidate, Entry()), self.problem_of(candidate)
        fold = self._folds[entry.folds]
        problem = whole.on_rows(fold.fitted, self.folds.weights)
        has_chains = empirical_bayes.can_sample(whole)
        fit = empirical_bayes.fit(
            problem,
            self.prior,
            _ROUNDS if has_chains else 0,
            seconds=_SECONDS_FOR_A_RUN,
            starts_wide=candidate.starts_wide,
            holds_noise_steady=self.likelihoods.holds_noise_steady(candidate),
        )
        with torch.no_grad():
            inputs = subset_of(whole.inputs, fold.held_out.tolist())
            outputs = self._held_out(fold).outputs(whole.network, fit.draws, inputs)
        by_draw = self._log_densities(whole.likelihood, candidate, outputs, fold)
        entry.add_fold(by_draw, *self._weights_and_units(fold), has_two_chains=has_chains)
        entry.fit = entry.fit or fit
        self.seconds += self._seconds_for(candidate, len(fold.fitted))
        self.rows_seen += fit.rows_seen
        self.after_run()

    def _score_baseline(self, first: Candidate) -> None:
        """Scores it on each fold that a candidate has run on."""
        problem = self.problem_of(first)
        # A vector of the user's own may hold anything, so no Gaussian can be compared with it.
        if not isinstance(problem.inputs, Tensor) or problem.likelihood.of_one_target.event_shape:
            return
        inputs = problem.inputs.cpu().numpy()
        if problem.network.layout:
            inputs = np.empty((len(inputs), 0))  # Elements get the constant.
        for fold in self._folds[: self.entries[self.leader].folds]:
            fitted = self._observations(fold.fitted)
            rows = fold.fitted[fitted.rows.numpy()]
            model = Baseline.fit(
                inputs[rows],
                fitted.targets.numpy(),
                self.classes,
                self.folds.weights[rows],
                problem.source.facts_of(rows),
            )
            outputs = model.outputs(inputs[self._scored_rows(fold)])[None]
            by_draw = self._log_densities(model.likelihood, Candidate(), outputs, fold)
            self.baseline.add_fold(by_draw, *self._weights_and_units(fold), has_two_chains=False)
            self.baseline_name = self.baseline_name or model.name

    def _log_densities(
        self, likelihood: Likelihood, candidate: Candidate, outputs: Tensor, fold: Fold
    ) -> Tensor:
        """The held-out rows' log-densities under these outputs, `[draws, rows]`."""
        source = self.problem_of(next(iter(self.entries))).source
        scoring = for_prediction(likelihood)
        if self.likelihoods.is_flexible:
            single = self.likelihoods.for_scoring(likelihood.of_one_target, candidate)
            scoring = single.for_targets(0, source.target_count)
        targets = self._held_out(fold).targets
        scoring, facts = leaving_out_gaps(scoring, targets), source.facts_of(fold.held_out)
        return log_prob_given(scoring, outputs.cpu().double(), targets, as_tensors(facts))

    def table(self, winner: Candidate, log_unit: float) -> list[dict[str, Any]]:
        """Gives a row for each entry. `log_unit` brings a density into the targets' own units."""

        def scores(entry: Scores) -> dict[str, Any]:
            (nll, error), gap = entry.loss, entry.behind(self.entries[winner])
            values = {
                "nll": nll + log_unit,
                "nll_error": error,
                "gap": gap.nats,
                "gap_error": gap.error,
            }
            rounded = {name: float(f"{value:.5g}") for name, value in values.items()}
            return {"folds": entry.folds, **rounded}

        rows = [
            {
                "model": "network" if each.hidden is None else f"hidden={list(each.hidden)}",
                "noise": each.noise,
                "warped_target": each.is_warped,
                "warped_inputs": each.warps_inputs,
                "start": "wide" if each.starts_wide else "small",
                **scores(entry),
                "chosen": each == winner,
            }
            for each, entry in self.entries.items()
        ]
        if self.baseline.folds:
            blank = dict.fromkeys(rows[0], "") | {"model": f"{self.baseline_name} baseline"}
            rows.append(blank | scores(self.baseline) | {"chosen": False})
        return rows
