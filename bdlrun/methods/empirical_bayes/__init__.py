"""Learning the prior's variances and the kind of noise from the training rows: empirical Bayes."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from bdlrun.backends.kernels.timing import compiling_uncounted
from bdlrun.backends.pace import seconds_for_a_step, seconds_for_an_epoch
from bdlrun.core import effort
from bdlrun.core.devices import collecting_uncounted, repeatable
from bdlrun.core.network.streamed_inputs import subset_of
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.likelihoods.weighted import Weighted
from bdlrun.methods.empirical_bayes import laplace_em, pilot
from bdlrun.methods.empirical_bayes.groups import SOME_ROWS, Groups, predicts_noise
from bdlrun.priors import Prior
from bdlrun.priors.density import open_slots
from bdlrun.problem import Problem

# Raise this with any change to what is learned, so that cached priors are not reused.
VERSION = 1
_SECONDS, _SECONDS_BESIDE_A_ROUNDS_STEPS = 10.0, 2e-3
_FEWEST_ROUNDS, _FEWEST_ROWS, _MOST_EPOCHS = 400, 1000, 10
_NOISE_READINGS = 50
# Where the noise's logarithm has the deviation s over the rows, predicting it gains s^2 nats a row.
_NATS_FOR_A_PREDICTED_NOISE = 10.0
# With fewer, a predicted noise follows single rows' luck.
_ROWS_FOR_A_PREDICTED_NOISE = 150
# Two rows have the same target at least so often, if the targets are coarse.
_MANY_TIES = 0.01


@dataclass(kw_only=True)
class Learned:
    """What was learned, and at what cost. It holds plain values, which a run stores."""

    # The variances, in the form of `prior.layers`.
    layers: dict[str, Any]
    # For each first layer, each input's share of the variance of its units.
    relevance: dict[str, list[float]]
    # Whether a predicted noise varies enough over the rows to be worth predicting.
    noise_varies: bool
    by_sampling: bool
    passes: float
    seconds: float

    @property
    def cost(self) -> dict[str, float]:
        return {"prior_passes": self.passes, "prior_seconds": self.seconds}

    @property
    def note(self) -> Remark:
        how = "pilot chains" if self.by_sampling else "a short training, as sampling is too dear"
        text = (
            f"The prior's variances were learned from the training rows by {how}, and then fixed. "
            "That is empirical Bayes, and its cost is not the method's."
        )
        return Remark("learned_prior", text)

    def after(self, trial: "Learned | None") -> "Learned":
        """With the cost of a trial that came before it."""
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
    """Why a predicted noise would shrink onto single targets: they are `few`, or `coarse`."""
    rows = len(targets)
    if rows < _ROWS_FOR_A_PREDICTED_NOISE:
        return "few"
    counts = (np.unique(each, return_counts=True)[1] for each in targets.reshape(rows, -1).T)
    are_tied = any(each @ (each - 1.0) >= _MANY_TIES * rows * (rows - 1) for each in counts)
    return "coarse" if are_tied else None


def learn(
    problem: Problem, prior: Prior, is_noise_open: bool, progress_bar: bool | None = None
) -> Learned:
    """The variances of all that `prior.layers` leaves open.

    With `is_noise_open`, a network that predicts the noise of targets that need a shared one gets
    next to no variance for that, which makes the noise all but shared.
    """
    targets = problem.likelihood.without_weights(problem.targets).cpu().numpy()
    groups = Groups.of(problem, open_slots(problem.network, prior))
    if is_noise_open and need_a_shared_noise(targets):
        groups = groups.with_steady_noise()
    own, rounds = _affordable(problem)
    left_out: list[float] = []
    with repeatable(problem.device), compiling_uncounted(), collecting_uncounted(left_out):
        started = time.perf_counter()
        if rounds:
            learner: Any = pilot.Pilot(own, groups)
            positions, first = learner.rounds(rounds), rounds // 3
        else:
            learner, rounds = laplace_em.LaplaceEm(own, groups), laplace_em.ROUNDS
            positions, first = learner.rounds(_affordable_epochs(own)), rounds - 1
        history, thetas = [], []
        is_hidden = None if progress_bar is None else not progress_bar
        bar = tqdm(positions, "prior", rounds, unit="round", disable=is_hidden, delay=2)
        for done, theta in enumerate(bar, -first):
            if done >= 0:
                history.append(learner.log_v)
                if done % max(1, rounds // _NOISE_READINGS) == 0:
                    thetas.append(theta.clone())
        seconds = time.perf_counter() - started
    log_v = torch.stack(history).mean(0)
    return Learned(
        layers=groups.as_layers(log_v),
        relevance={name: _relevance(groups, name, log_v) for name in groups.input_variances},
        noise_varies=predicts_noise(own) and _noise_varies(own, torch.cat(thetas), problem.rows),
        by_sampling=isinstance(learner, pilot.Pilot),
        passes=own.rows_seen / problem.rows,
        seconds=seconds - sum(left_out),
    )


def _affordable(problem: Problem) -> tuple[Problem, int]:
    """The rows that pilot chains can afford, and their rounds. With 0 they are too dear."""
    own, rows = replace(problem, rows_seen=0), problem.rows
    if problem.is_streamed or problem.size < 2:
        return own, 0

    def rounds_on(rows: int) -> float:
        seconds = pilot.STEPS_IN_A_ROUND * seconds_for_a_step(problem, pilot.CHAINS, rows)
        return _SECONDS / (seconds + _SECONDS_BESIDE_A_ROUNDS_STEPS)

    while rounds_on(rows) < _FEWEST_ROUNDS and rows >= 2 * _FEWEST_ROWS:
        rows //= 2
    if rounds_on(rows) < _FEWEST_ROUNDS / 4:
        return own, 0
    if rows < problem.rows:
        some = np.sort(derive(0, "pilot's rows").permutation(problem.rows)[:rows]).tolist()
        own = replace(own, inputs=subset_of(problem.inputs, some), targets=problem.targets[some])
        if isinstance(problem.likelihood, Weighted):
            own = own.weighted(problem.row_weights[some])
    return own, int(np.clip(rounds_on(rows), _FEWEST_ROUNDS, effort.current().prior_rounds))


def _affordable_epochs(problem: Problem) -> int:
    seconds = laplace_em.ROUNDS * seconds_for_an_epoch(problem, 1, laplace_em.BATCH_SIZE)
    return int(np.clip(2 * _SECONDS / seconds, 1, _MOST_EPOCHS))


def _relevance(groups: Groups, name: str, log_v: Tensor) -> list[float]:
    """Of a layer that also predicts a noise, only the means count."""
    variances = torch.atleast_2d(log_v[groups.grids[name]].exp())
    parts = variances[: max(1, len(variances) // 2)].sum(0) * groups.input_variances[name]
    return (parts / (parts.sum() or 1)).tolist()


@torch.no_grad()
def _noise_varies(problem: Problem, theta: Tensor, rows: int) -> bool:
    outputs = problem.network.outputs(theta, problem.some_rows(SOME_ROWS)[0])
    log_stds = problem.likelihood.unweighted.distribution(outputs).stddev.log()
    return rows * log_stds.mean(0).var(0, correction=0).max().item() >= _NATS_FOR_A_PREDICTED_NOISE
