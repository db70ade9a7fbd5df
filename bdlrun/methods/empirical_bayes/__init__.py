"""Empirical Bayes: learning the prior's variances from the training rows.

The parameters are cut into `groups.py`, each with one variance. Two pilot chains sample those
(`pilot.py`). Where that is too expensive, a short training estimates them (`laplace_em.py`).
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun.core import effort
from bdlrun.core.remarks import Remark
from bdlrun.methods import wide_start
from bdlrun.methods.empirical_bayes import laplace_em, pilot
from bdlrun.methods.empirical_bayes.groups import Groups
from bdlrun.methods.pace import seconds_for_a_step, seconds_for_an_epoch
from bdlrun.priors import Prior
from bdlrun.priors.density import open_slots
from bdlrun.problem import Problem

# The pilot chains that give the final prior aim at this time on two ordinary cores.
_SECONDS = 7.0
# The short training that takes their place aims at this time.
SECONDS_OF_TRAINING = 20.0
# Beside MCLMC's steps, a round takes this long to update the variances.
_ROUND_OVERHEAD_SECONDS = 2e-3
# Beside its gradient, a step of the wide start takes this long.
_STEP_OVERHEAD_SECONDS = 2e-4
# The final pilot chains need this many rounds, and take a subset of the rows to afford them.
_FEWEST_ROUNDS = 400
# That subset has at least this many rows.
_FEWEST_ROWS = 1000
# If those rounds would take longer than this, the short training takes their place.
_MOST_SECONDS = 40.0
# The short training takes at most this many epochs in each of its rounds.
_MOST_EPOCHS = 10
# Each chain gives about this many draws.
_DRAWS = 32


@dataclass(kw_only=True)
class Learned:
    """A learned prior. It holds plain values, which a run stores."""

    # The variances, in the form of `prior.layers`.
    layers: dict[str, Any]
    # Whether pilot chains learned it, and not the short training.
    by_sampling: bool

    @property
    def note(self) -> Remark:
        by_training = "a short training, as sampling is too expensive"
        how = "pilot chains" if self.by_sampling else by_training
        text = (
            f"The prior's variances were learned from the training rows by {how}, and then fixed. "
            "That is empirical Bayes, and its cost is counted apart, as prior_passes."
        )
        return Remark("learned_prior", text)

    def fixed(self, prior: Prior) -> Prior:
        """The prior with nothing left to learn."""
        return replace(prior, variance=1.0, layers=prior.layers | self.layers)


@dataclass(frozen=True, kw_only=True)
class Fit:
    """What a run that learns the variances has found, after its burn-in."""

    # This is None if the prior left no variance open.
    learned: Learned | None
    # Some draws of the weights. The chains take turns in them, and end with their last positions.
    draws: Tensor
    last_log_variances: np.ndarray
    rows_seen: int


def is_open(problem: Problem, prior: Prior) -> bool:
    """Whether any variance is left to learn."""
    return prior.variance == "auto" and bool(open_slots(problem.network, prior))


def can_sample(problem: Problem) -> bool:
    """Whether pilot chains can learn the prior. MCLMC needs fixed rows and two dimensions."""
    if problem.is_streamed or problem.size < 2:
        return False
    rows, _ = final_rows_and_rounds(problem)
    return _FEWEST_ROUNDS * _seconds_for_a_round(problem, rows) <= _MOST_SECONDS


def final_rows_and_rounds(problem: Problem) -> tuple[int, int]:
    """How many rows and rounds the pilot chains of the final prior can afford."""
    rows = problem.rows
    while (
        _FEWEST_ROUNDS * _seconds_for_a_round(problem, rows) > _SECONDS and rows >= 2 * _FEWEST_ROWS
    ):
        rows //= 2
    return rows, max(_FEWEST_ROUNDS, int(_SECONDS / _seconds_for_a_round(problem, rows)))


def seconds_for(problem: Problem, rows: int, rounds: int, starts_wide: bool) -> float:
    """About how long the pilot chains take on so many rows."""
    step = seconds_for_a_step(problem, pilot.CHAINS, min(rows, wide_start.BATCH_SIZE))
    start = effort.current().wide_steps * (step + _STEP_OVERHEAD_SECONDS) if starts_wide else 0
    return start + (rounds + pilot.TUNING_ROUNDS) * _seconds_for_a_round(problem, rows)


def _seconds_for_a_round(problem: Problem, rows: int) -> float:
    step = seconds_for_a_step(problem, pilot.CHAINS, rows)
    return pilot.STEPS_IN_A_ROUND * step + _ROUND_OVERHEAD_SECONDS


def fit(
    problem: Problem,
    prior: Prior,
    rounds: int,
    *,
    seconds: float = SECONDS_OF_TRAINING,
    starts_wide: bool = False,
    holds_noise_steady: bool = False,
    earlier: Fit | None = None,
) -> Fit:
    """Learns the variance of every parameter that the prior leaves open.

    Args:
        problem: A copy, which this may change.
        prior: The prior as the user gave it.
        rounds: How many the pilot chains take. With 0, the short training runs in their place.
        seconds: The time at which that training aims.
        starts_wide: Whether they begin with a close fit of wide weights.
        holds_noise_steady: Gives the weights that predict a noise next to no variance.
        earlier: A fit of the same model to other rows, from whose end the pilot chains go on.
    """
    slots = open_slots(problem.network, prior) if prior.variance == "auto" else []
    groups = Groups.of(problem, slots)
    groups = groups.with_steady_noise() if holds_noise_steady else groups
    learner: pilot.Pilot | laplace_em.LaplaceEm
    history, draws = [], []
    with problem.counting_apart() as count:
        if by_sampling := rounds > 0:
            learner, rounds = (
                pilot.Pilot(problem, groups),
                min(rounds, effort.current().prior_rounds),
            )
            if earlier:
                theta = learner.start_at(earlier.draws[-pilot.CHAINS :], earlier.last_log_variances)
            elif starts_wide:
                theta = learner.start_wide()
            else:
                theta = learner.start_small(rounds)
            lengths = pilot.lengths_of_rounds(rounds, is_continued=earlier is not None)
            rounds, positions = len(lengths), learner.rounds(theta, lengths)
            burn_in = rounds // 3
        else:
            learner, rounds = laplace_em.LaplaceEm(problem, groups), laplace_em.ROUNDS
            burn_in, positions = rounds - 1, learner.rounds(_affordable_epochs(problem, seconds))
        for number, theta in enumerate(positions):
            if number >= burn_in:
                history.append(learner.log_variances)
                if (rounds - 1 - number) % max(1, (rounds - burn_in) // _DRAWS) == 0:
                    draws.append(theta.clone())
    log_variances = np.mean(history, 0)
    learned = Learned(
        layers=groups.as_layers(log_variances),
        by_sampling=by_sampling,
    )
    return Fit(
        learned=learned if slots else None,
        draws=torch.cat(draws),
        last_log_variances=learner.log_variances,
        rows_seen=count.rows,
    )


def _affordable_epochs(problem: Problem, seconds: float) -> int:
    for_one = laplace_em.ROUNDS * seconds_for_an_epoch(problem, 1, laplace_em.BATCH_SIZE)
    return int(np.clip(seconds / for_one, 1, _MOST_EPOCHS))
