"""The one trainer behind the ensembles, and behind the MAP fit that other methods start from.

Each member maximises  log p(D | theta) + log p(theta - anchor + prior mean).
With the anchor at the prior's mean, that is the log-posterior. Adam takes some epochs on
minibatches, and then the member climbs for as long as `arrival` finds it short of the bulk.
"""

import math
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from bdlrun.backends.replay import Replay
from bdlrun.core import subnormals
from bdlrun.core.devices import precise, sent_to, sharing_cores
from bdlrun.core.network.streamed_inputs import subset_of
from bdlrun.core.randomness import derive
from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.adaptation.arrival import Climb, Climber
from bdlrun.methods.training import adam
from bdlrun.methods.training.batches import Batches, Batching
from bdlrun.methods.training.keys import Adam
from bdlrun.problem import Problem

# The log Bayes factor by which held-out rows must prefer an earlier epoch to the finished fit.
# Among a hundred epochs, one suits a few rows better by chance.
_STRONG_EVIDENCE = 5.0


@dataclass
class Training:
    """Member `index` of each of `chains`, trained together. Tensors are `[members, ...]`."""

    chains: list[int]
    index: int
    epoch: int
    theta: Tensor
    anchors: Tensor
    first_moment: Tensor
    second_moment: Tensor
    best_theta: Tensor
    best_objective: Tensor
    # Each member's log-likelihood halfway through Adam's epochs, and what it has gained since.
    halfway: list[float] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)
    climb: Climb = field(default_factory=Climb)


class Trainer:
    def __init__(
        self,
        problem: Problem,
        batching: Batching,
        seed: int,
        total_epochs: int,
        holdout: float = 0.0,
        perturb_targets: bool = False,
        members: int = 1,
    ) -> None:
        self.problem = problem
        self.seed = seed
        self._perturb_targets = perturb_targets
        if perturb_targets and problem.likelihood.target_noise(1, derive(seed, "trial")) is None:
            raise UsageError(
                "method.perturb_targets needs Gaussian noise that is known, as given by "
                "likelihood.noise_std. Use method.perturb_targets=false, or method=hmc."
            )
        held_out, fitted = _hold_out(problem, holdout, seed)
        self._held_out = torch.from_numpy(held_out).to(problem.device)
        self._held_out_inputs = subset_of(problem.inputs, self._held_out)
        self.batches = Batches(problem, fitted, batching, seed, total_epochs, members)
        self.gradients = self.batches.gradients
        # A recorded step holds a step's memory, so only the last optimiser's is kept.
        self._replayed = lru_cache(1)(self._adam_steps)

    def group_from(self, first: int, chains: int) -> list[int]:
        """The next chains to train together, in groups as even as their limit allows."""
        left = chains - first
        groups = math.ceil(left / self.gradients.route.group_size)
        return list(range(first, first + math.ceil(left / groups)))

    def describe(self, chains: int) -> str:
        together = len(self.group_from(0, chains))
        return f"{self.batches.repeated.route.description}, {together} at a time"

    def start(
        self, chains: list[int], index: int, theta: Tensor, anchors: Tensor | None = None
    ) -> Training:
        """A training with a fresh optimiser and schedule."""
        return Training(
            chains=chains,
            index=index,
            epoch=0,
            theta=theta.clone(),
            anchors=self.problem.prior.mean.repeat(len(theta), 1) if anchors is None else anchors,
            first_moment=torch.zeros_like(theta),
            second_moment=torch.zeros_like(theta),
            best_theta=theta,
            best_objective=precise(theta.new_full((len(theta),), -math.inf)),
        )

    def run_epoch(self, training: Training, optimizer: Adam, epochs: int) -> float:
        """The next of `epochs` epochs. Returns the mean log-likelihood of a training row."""
        # Flush subnormals only in the kernels: the mode cannot be set on torch's threads.
        on_kernels = self.gradients.route.has_own_threads
        with sharing_cores(on_kernels), subnormals.flushed(on_kernels):
            log_likelihood = self.take_steps(training, optimizer, epochs)
        self._require_finite(training, log_likelihood)
        self.keep_best(training)
        totals = (len(self.batches.rows) * log_likelihood).tolist()
        if training.epoch == math.ceil(epochs / 2):
            training.halfway = totals
        training.gains = [now - then for now, then in zip(totals, training.halfway, strict=False)]
        return log_likelihood.mean().item()

    def climb(self, training: Training, climber: Climber) -> None:
        """The next pass of the climb that follows Adam's epochs."""
        objective = partial(self._objective, training)
        climber.advance(training.climb, training.theta, self.gradients, objective)
        if training.climb.is_over:
            self.keep_best(training, head_start=_STRONG_EVIDENCE)

    def _objective(
        self, training: Training, theta: Tensor, members: list[int]
    ) -> tuple[Tensor, Tensor]:
        problem, anchors = self.problem, training.anchors[members]
        log_density = problem.prior.log_density(theta - anchors + problem.prior.mean)
        if not len(self._held_out) and not self._perturb_targets:
            log_likelihood, gradient = self.gradients.with_likelihood(theta, anchors=anchors)
            return log_density + log_likelihood, gradient
        fitted, targets = torch.from_numpy(self.batches.rows), self._targets(training)[members]
        gradient = torch.zeros_like(theta)
        size = max(self.batches.size, problem.network.rows_at_once(64))
        problem.read_ahead(rows.numpy() for rows in fitted.split(size))
        for rows in fitted.to(theta.device).split(size):
            log_likelihood, estimate = self.gradients.with_likelihood(
                theta, rows.expand(len(theta), -1), targets=targets[:, rows], anchors=anchors
            )
            log_density += log_likelihood
            gradient.add_(estimate, alpha=len(rows) / len(fitted))
        return log_density, gradient

    def take_steps(self, training: Training, optimizer: Adam, epochs: int) -> Tensor:
        """An epoch of updates, none of which waits for the host."""
        batches, theta = self.batches, training.theta
        positions = [(chain, training.index, training.epoch) for chain in training.chains]
        rows = batches.epoch(positions)
        targets = self._targets(training)[
            torch.arange(len(theta), device=rows.device)[:, None], rows
        ]
        first_step = training.epoch * batches.per_epoch
        rates = optimizer.rates(range(first_step, first_step + len(rows)), epochs * len(rows))
        moving = theta, training.first_moment, training.second_moment
        total, betas = precise(theta.new_zeros(len(theta))), (optimizer.beta1, optimizer.beta2)
        if kernels := self.gradients.kernels:
            self.problem.rows_seen += rows.numel()
            numbers = len(batches.rows) / batches.size, *betas, first_step
            chains = *moving, total, training.anchors.contiguous()
            kernels.adam(chains, (rows, targets, rates), numbers)
        else:
            # CUDA's Adam takes its rate in float32.
            rates = rates if theta.is_cpu else sent_to(theta.device, rates.float())
            *moved, _, total = self._replayed(*betas).scan(
                [*moving, theta.new_full((), first_step), total],
                [training.anchors],
                list(zip(rows, targets, rates, strict=True)),
            )
            for old, new in zip(moving, moved, strict=True):
                old.copy_(new)
        training.epoch += 1
        return total / (len(rows) * batches.size)

    def _adam_steps(self, beta1: float, beta2: float) -> Replay:
        update = adam.traceable if self.batches.repeated.route.fuses else adam.fused

        def step(*tensors: Tensor) -> tuple[Tensor, ...]:
            theta, first_moment, second_moment, taken, total, anchors, rows, targets, lr = tensors
            # Adam ignores a gradient's scale, and that of one batch does not overflow.
            log_likelihood, gradient = self.batches.repeated.with_likelihood(
                theta, rows, targets=targets, anchors=anchors, per_batch=True
            )
            update(theta, gradient, first_moment, second_moment, taken, lr, beta1, beta2)
            return theta, first_moment, second_moment, taken, total + log_likelihood

        return Replay(self.problem, self.batches.repeated.fused(step))

    def keep_best(self, training: Training, head_start: float = 0.0) -> None:
        """Keep each member's weights with the best anchored objective on the held-out rows.

        The present ones get a `head_start`, in nats of those rows.
        """
        theta = training.theta
        if not len(self._held_out):
            training.best_theta = theta.clone()
            return
        targets = self._targets(training)[:, self._held_out]
        log_likelihood = self.problem.log_likelihood(
            theta, self._held_out_inputs, targets, counted=False
        )
        log_prior = self.problem.prior.log_density(
            theta - training.anchors + self.problem.prior.mean
        )
        weight = len(self.batches.rows) / len(self._held_out)
        objective = (log_likelihood + head_start) * weight + log_prior
        # The first epoch always counts: the untrained start must never be returned as a member.
        better = (objective > training.best_objective) | training.best_objective.isinf()
        training.best_theta = torch.where(better[:, None], theta, training.best_theta)
        scored = objective.nan_to_num(-math.inf, neginf=-math.inf)
        training.best_objective = torch.where(better, scored, training.best_objective)

    def _targets(self, training: Training) -> Tensor:
        """Each member's targets for all training rows."""
        targets = self.problem.targets.expand(len(training.chains), *self.problem.targets.shape)
        if not self._perturb_targets:
            return targets
        generators = [derive(self.seed, "targets", c, training.index) for c in training.chains]
        noise = [self.problem.likelihood.target_noise(self.problem.rows, rng) for rng in generators]
        return targets + torch.from_numpy(np.array(noise)).to(targets.device)

    def _require_finite(self, training: Training, log_likelihood: Tensor) -> None:
        # An overflowed second moment would freeze a weight without ever making it non-finite.
        sound = (log_likelihood + training.theta.sum(1) + training.second_moment.amax(1)).isfinite()
        if not sound.all():
            chain = training.chains[int(sound.int().argmin())]
            member = (
                f"member {training.index} of chain {chain}" if training.index else f"member {chain}"
            )
            key = "method.short_optimizer.lr" if training.index else "method.optimizer.lr"
            raise NonFiniteError(
                f"Training turned non-finite in epoch {training.epoch} of {member}. "
                f"Lower {key}, or standardise the data."
            )


def _hold_out(problem: Problem, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    if not share:
        return np.arange(0), np.arange(problem.rows)
    count = max(1, round(share * problem.rows))
    if count >= problem.rows:
        raise UsageError(
            f"method.holdout={share} leaves none of the {problem.rows} rows to train on. Lower it."
        )
    return problem.source.held_out(count, derive(seed, "holdout"))
