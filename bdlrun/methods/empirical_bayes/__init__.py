"""Empirical Bayes: learning the prior's variances and the kind of noise from the training rows.

The parameters are cut into `groups.py`, each with one variance. Two pilot chains sample those
(`pilot.py`). Where that is too expensive, a short training estimates them (`laplace_em.py`).
"""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from bdlrun.backends.kernels.timing import compiling_uncounted
from bdlrun.core import effort
from bdlrun.core.devices import collecting_uncounted, repeatable
from bdlrun.core.network.streamed_inputs import subset_of
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.likelihoods.weighted import Weighted
from bdlrun.methods.empirical_bayes import laplace_em, pilot
from bdlrun.methods.empirical_bayes.groups import SOME_ROWS, Groups, predicts_noise
from bdlrun.methods.pace import seconds_for_a_step, seconds_for_an_epoch
from bdlrun.priors import Prior
from bdlrun.priors.density import open_slots
from bdlrun.problem import Problem

# Raise this with any change to what is learned, so that cached priors are not reused.
VERSION = 1
# The pilot chains aim at this time on two ordinary cores. The short training may take twice this.
_SECONDS = 10.0
# Beside MCLMC's steps, a round takes this long to update the variances.
_ROUND_OVERHEAD_SECONDS = 2e-3
# The pilot chains need this many rounds, and take a subset of the rows to afford them.
_FEWEST_ROUNDS = 400
# That subset has at least this many rows.
_FEWEST_ROWS = 1000
# The short training takes at most this many epochs in each of its rounds.
_MOST_EPOCHS = 10
# Whether a predicted noise varies is judged from about this many of the rounds.
_NOISE_READINGS = 50
# Where the noise's logarithm has the deviation s over the rows, predicting it gains s^2 nats a row.
_NATS_FOR_A_PREDICTED_NOISE = 10.0
# With fewer rows than this, a predicted noise follows the luck of single rows.
_ROWS_FOR_A_PREDICTED_NOISE = 150
# Targets count as coarse if at least this fraction of the pairs of rows have the same target.
_MANY_TIES = 0.01


@dataclass(kw_only=True)
class Learned:
    """What was learned, and at what cost. It holds plain values, which a run stores."""

    # The variances, in the form of `prior.layers`.
    layers: dict[str, Any]
    # For each first layer, the fraction of its units' variance that comes from each input.
    relevance: dict[str, list[float]]
    # Whether a predicted noise varies enough over the rows to be worth predicting.
    noise_varies: bool
    # Whether pilot chains learned it, and not the short training.
    by_sampling: bool
    passes: float
    seconds: float

    @property
    def cost(self) -> dict[str, float]:
        return {"prior_passes": self.passes, "prior_seconds": self.seconds}

    @property
    def note(self) -> Remark:
        by_training = "a short training, as sampling is too expensive"
        how = "pilot chains" if self.by_sampling else by_training
        text = (
            f"The prior's variances were learned from the training rows by {how}, and then fixed. "
            "That is empirical Bayes, and its cost is not the method's."
        )
        return Remark("learned_prior", text)

    def after(self, trial: "Learned | None") -> "Learned":
        """This result, with the cost of a trial that came before it added to its own."""
        if trial is None:
            return self
        return replace(
            self, passes=self.passes + trial.passes, seconds=self.seconds + trial.seconds
        )

    def fixed(self, prior: Prior) -> Prior:
        """The prior with nothing left to learn."""
        return replace(prior, variance=1.0, layers=prior.layers | self.layers)


def is_open(problem: Problem, prior: Prior) -> bool:
    """Whether any variance is left to learn."""
    return prior.variance == "auto" and bool(open_slots(problem.network, prior))


def need_a_shared_noise(targets: np.ndarray) -> str | None:
    """`few` or `coarse`, if a predicted noise would shrink onto single targets for that reason."""
    rows = len(targets)
    if rows < _ROWS_FOR_A_PREDICTED_NOISE:
        return "few"
    for column in targets.reshape(rows, -1).T:
        _, counts = np.unique(column, return_counts=True)
        if counts @ (counts - 1.0) >= _MANY_TIES * rows * (rows - 1):
            return "coarse"
    return None


def learn(
    problem: Problem, prior: Prior, is_noise_open: bool, progress_bar: bool | None = None
) -> Learned:
    """Learns the variance of every parameter that `prior.layers` leaves open.

    `is_noise_open` says that the user left the kind of noise to bdlrun. If the targets then need a
    shared noise but the network predicts one, the weights that predict it get next to no variance.
    """
    targets = problem.likelihood.without_weights(problem.targets).cpu().numpy()
    groups = Groups.of(problem, open_slots(problem.network, prior))
    if is_noise_open and need_a_shared_noise(targets):
        groups = groups.with_steady_noise()
    rows, pilot_rounds = _affordable_pilot(problem)
    subproblem = _copy_on_rows(problem, rows)
    uncounted: list[float] = []
    with (
        repeatable(problem.device),
        compiling_uncounted(),
        collecting_uncounted(uncounted),
        subproblem.counting_apart() as count,
    ):
        started = time.perf_counter()
        log_variances, thetas = _run_rounds(subproblem, groups, pilot_rounds, progress_bar)
        seconds = time.perf_counter() - started
    return Learned(
        layers=groups.as_layers(log_variances),
        relevance={
            name: _relevance(groups, name, log_variances) for name in groups.input_variances
        },
        noise_varies=predicts_noise(problem) and _noise_varies(subproblem, thetas, problem.rows),
        by_sampling=pilot_rounds > 0,
        passes=count.rows / problem.rows,
        seconds=seconds - sum(uncounted),
    )


def _run_rounds(
    problem: Problem, groups: Groups, pilot_rounds: int, progress_bar: bool | None
) -> tuple[Tensor, Tensor]:
    """The mean log-variances after the burn-in, and some of the weights that went with them."""
    learner: pilot.Pilot | laplace_em.LaplaceEm
    if pilot_rounds:
        learner = pilot.Pilot(problem, groups)
        rounds, burn_in = pilot_rounds, pilot_rounds // 3
        positions = learner.rounds(rounds)
    else:
        learner = laplace_em.LaplaceEm(problem, groups)
        rounds, burn_in = laplace_em.ROUNDS, laplace_em.ROUNDS - 1
        positions = learner.rounds(_affordable_epochs(problem))
    is_hidden = None if progress_bar is None else not progress_bar
    bar = tqdm(positions, "prior", rounds, unit="round", disable=is_hidden, delay=2)
    history, thetas = [], []
    for since_burn_in, theta in enumerate(bar, -burn_in):
        if since_burn_in >= 0:
            history.append(learner.log_variances)
            if since_burn_in % max(1, rounds // _NOISE_READINGS) == 0:
                thetas.append(theta.clone())
    return torch.stack(history).mean(0), torch.cat(thetas)


def _affordable_pilot(problem: Problem) -> tuple[int, int]:
    """How many rows and rounds the pilot chains can afford. With 0 rounds, they do not run."""
    if problem.is_streamed or problem.size < 2:  # MCLMC needs fixed rows and two dimensions
        return problem.rows, 0

    def rounds_on(rows: int) -> float:
        seconds = pilot.STEPS_IN_A_ROUND * seconds_for_a_step(problem, pilot.CHAINS, rows)
        return _SECONDS / (seconds + _ROUND_OVERHEAD_SECONDS)

    rows = problem.rows
    while rounds_on(rows) < _FEWEST_ROUNDS and rows >= 2 * _FEWEST_ROWS:
        rows //= 2
    if rounds_on(rows) < _FEWEST_ROUNDS / 4:  # they would take over four times as long as planned
        return problem.rows, 0
    return rows, int(np.clip(rounds_on(rows), _FEWEST_ROUNDS, effort.current().prior_rounds))


def _copy_on_rows(problem: Problem, rows: int) -> Problem:
    """A copy of the problem for a learner to change, on a fixed random subset of this many rows."""
    if rows == problem.rows:
        return replace(problem)
    chosen = np.sort(derive(0, "pilot's rows").permutation(problem.rows)[:rows]).tolist()
    subset = replace(
        problem, inputs=subset_of(problem.inputs, chosen), targets=problem.targets[chosen]
    )
    is_weighted = isinstance(problem.likelihood, Weighted)
    return subset.weighted(problem.row_weights[chosen]) if is_weighted else subset


def _affordable_epochs(problem: Problem) -> int:
    seconds = laplace_em.ROUNDS * seconds_for_an_epoch(problem, 1, laplace_em.BATCH_SIZE)
    return int(np.clip(2 * _SECONDS / seconds, 1, _MOST_EPOCHS))


def _relevance(groups: Groups, name: str, log_variances: Tensor) -> list[float]:
    """Each input's fraction of a layer's variance. Units that predict a noise do not count."""
    variances = torch.atleast_2d(log_variances[groups.grids[name]].exp())
    parts = variances[: max(1, len(variances) // 2)].sum(0) * groups.input_variances[name]
    return (parts / (parts.sum() or 1)).tolist()


@torch.no_grad()
def _noise_varies(problem: Problem, theta: Tensor, rows: int) -> bool:
    """Whether predicting the noise gains enough, summed over this many rows."""
    outputs = problem.network.outputs(theta, problem.some_rows(SOME_ROWS)[0])
    log_stds = problem.likelihood.unweighted.distribution(outputs).stddev.log()
    return rows * log_stds.mean(0).var(0, correction=0).max().item() >= _NATS_FOR_A_PREDICTED_NOISE
