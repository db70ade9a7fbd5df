"""From what was left open to the choices: the race, and then the winner's run on all the rows."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from tqdm.auto import tqdm

from bdlrun.backends.kernels.timing import compiling_uncounted
from bdlrun.checks import keys_of
from bdlrun.core.devices import collecting_uncounted, repeatable
from bdlrun.core.randomness import random_subset
from bdlrun.likelihoods.base import Several
from bdlrun.likelihoods.elements import Observations
from bdlrun.likelihoods.noise import MIN_NOISE_STD, MeanAndNoise
from bdlrun.methods import empirical_bayes
from bdlrun.methods.empirical_bayes import Fit
from bdlrun.priors import Prior
from bdlrun.problem import Problem
from bdlrun.selection.candidates import Candidate, Likelihoods
from bdlrun.selection.choices import Choices
from bdlrun.selection.folds import Folds
from bdlrun.selection.race import Race

# Raise this with any change to what is chosen or learned, so that cached choices are not reused.
VERSION = 6
# Where a distinct row counts more often than this on average, the noise gets a floor.
_REPEATS_FOR_A_FLOOR = 1.02
# A predicted noise's floor is the deviation that this fraction of the rows and draws fall short of.
_FLOOR_QUANTILE = 0.05
# It is read from at most this many rows.
_ROWS_FOR_THE_FLOOR = 500


@dataclass(frozen=True, kw_only=True)
class Selection:
    # Builds a candidate's problem on all the training rows.
    problem_of: Callable[[Candidate], Problem]
    likelihoods: Likelihoods
    prior: Prior
    classes: int
    folds: Folds
    # The usual widths of the hidden layers, if others may be chosen.
    hidden: tuple[int, ...] | None
    # The warps that a candidate may give the inputs.
    input_warps: list[list[float]]

    def run(self, progress_bar: bool | None) -> Choices:
        likelihoods, folds = self.likelihoods, self.folds
        first = Candidate(
            noise=likelihoods.noises[0],
            is_warped=likelihoods.warps[0],
            hidden=self.hidden,
            warps_inputs=bool(self.input_warps),
        )
        problem, uncounted = self.problem_of(first), list[float]()
        is_hidden = None if progress_bar is None else not progress_bar
        with (
            repeatable(problem.device),
            compiling_uncounted(),
            collecting_uncounted(uncounted),
            tqdm(desc="choosing the model", unit="run", disable=is_hidden, delay=2) as bar,
        ):
            started = time.perf_counter()
            race = Race(
                problem_of=self.problem_of,
                likelihoods=likelihoods,
                prior=self.prior,
                classes=self.classes,
                folds=folds,
                after_run=bar.update,
            )
            # The runs follow gradients, which do not show the bounds of a prior.
            can_run = not problem.prior.family.is_bounded
            is_start_open = not problem.is_started and empirical_bayes.can_sample(problem)
            winner = race.run(first, is_start_open) if can_run else first
            entry = race.entries.get(winner)
            fit, rows_seen = entry.fit if entry else None, race.rows_seen
            if empirical_bayes.is_open(problem, self.prior):
                # A lone candidate has run only to be compared with the baseline.
                fit = self._on_all_rows(winner, fit if len(race.entries) > 1 else None, folds)
                rows_seen += fit.rows_seen
            seconds = time.perf_counter() - started

        needs_floor = fit and folds.repeats > _REPEATS_FOR_A_FLOOR
        floor = self._noise_floor(winner, fit) if fit and needs_floor else MIN_NOISE_STD
        likelihood = likelihoods.of(winner, floor)
        # A censored row's likelihood is a probability, which has no unit.
        log_unit = np.log(likelihoods.options.scaling.std).sum() * likelihoods.is_event.mean()
        return Choices(
            likelihood=None if likelihood is likelihoods.chosen else keys_of(likelihood),
            hidden=None if winner.hidden is None else list(winner.hidden),
            input_warps=self.input_warps if winner.warps_inputs else [],
            starts_wide=winner.starts_wide,
            prior=fit.learned if fit else None,
            candidates=race.table(winner, float(log_unit)) if entry else [],
            least_fit=-float(np.dot(entry.loss, (1, 2))) if entry else None,
            is_behind_baseline=entry is not None and race.is_behind_baseline(entry),
            passes=rows_seen / problem.rows,
            seconds=seconds - sum(uncounted),
            about_targets=likelihoods.described(likelihood),
        )

    def _on_all_rows(self, winner: Candidate, earlier: Fit | None, folds: Folds) -> Fit:
        """Goes on with the winner's run, on as many of the rows as it can afford."""
        problem, rows, rounds = self.problem_of(winner), folds.counted, 0
        if empirical_bayes.can_sample(problem):
            count, rounds = empirical_bayes.final_rows_and_rounds(problem)
            rows = rows[random_subset(len(rows), count)]
        return empirical_bayes.fit(
            problem.on_rows(rows, folds.weights),
            self.prior,
            rounds,
            holds_noise_steady=self.likelihoods.holds_noise_steady(winner),
            earlier=earlier,
        )

    @torch.no_grad()
    def _noise_floor(self, winner: Candidate, fit: Fit) -> float:
        """Copies and weights would drive the noise to 0. In the fit, each row counted once."""
        problem = self.problem_of(winner)
        likelihood, single = problem.likelihood.unweighted, problem.likelihood.of_one_target
        if not isinstance(single, MeanAndNoise) or single.outputs == 1:
            return MIN_NOISE_STD
        inputs, targets = problem.some_rows(_ROWS_FOR_THE_FLOOR)
        seen = Observations.of(problem.likelihood, targets, _ROWS_FOR_THE_FLOOR)
        outputs = seen.outputs(problem.network, fit.draws, inputs)
        outputs = (
            likelihood.by_target(outputs)
            if isinstance(likelihood, Several)
            else outputs[..., None, :]
        )
        parameters, components = single.parameters(outputs), getattr(single, "components", 1)
        narrowest = parameters[components : 2 * components].amin(0).flatten(0, 1)
        is_even = single.shared_noises or winner.noise == "shared"
        level = 0.5 if is_even else _FLOOR_QUANTILE
        return max(MIN_NOISE_STD, narrowest.cpu().quantile(level, 0).min().item())
