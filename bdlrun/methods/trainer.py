"""The one trainer behind MAP, deep ensembles, AE and SAE.

Each member maximises  log p(D | theta) - |theta - anchor|^2 / (2 * prior variance).
With an anchor of zero that is the log-posterior.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from bdlrun.bayes.likelihoods import Gaussian
from bdlrun.bayes.problem import Problem
from bdlrun.devices import precise, sharing_cores
from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.batches import Batches
from bdlrun.randomness import derive
from bdlrun.settings import AdamSettings, MapSettings


@dataclass
class Training:
    """A group of members, each number `link` of its own chain. Tensors are `[members, ...]`."""

    chains: list[int]
    link: int
    epoch: int
    theta: Tensor
    anchors: Tensor
    first_moment: Tensor
    second_moment: Tensor
    best_theta: Tensor
    best_objective: Tensor


class Trainer:
    def __init__(
        self,
        problem: Problem,
        settings: MapSettings,
        seed: int,
        total_epochs: int,
        perturb_targets: bool = False,
    ) -> None:
        self.problem = problem
        self.seed = seed
        self._target_noise_std = _fixed_noise_std(problem) if perturb_targets else None
        held_out, fitted = _hold_out(problem.rows, settings.holdout, seed)
        self._held_out = torch.from_numpy(held_out).to(problem.device)
        self._held_out_inputs = problem.inputs[self._held_out]
        self.batches = Batches(fitted, settings.batch_size, seed)
        self.gradients = self.batches.gradients(
            problem, total_epochs, settings.group_size, settings.compile
        )
        self.passes_per_epoch = len(fitted) / problem.rows

    def group_from(self, first: int, chains: int) -> list[int]:
        """The next chains to train together, in groups as even as their limit allows."""
        left = chains - first
        groups = math.ceil(left / self.gradients.group_size)
        return list(range(first, first + math.ceil(left / groups)))

    def describe(self, chains: int) -> str:
        return f"{self.gradients.description}, {len(self.group_from(0, chains))} at a time"

    def initial(self, chains: list[int]) -> Tensor:
        network = self.problem.network
        members = [network.initial(derive(self.seed, "initial", chain)) for chain in chains]
        return torch.stack(members).to(self.problem.device)

    def start(self, chains: list[int], link: int, theta: Tensor, anchors: Tensor) -> Training:
        """A training with a fresh optimiser and schedule."""
        return Training(
            chains=chains,
            link=link,
            epoch=0,
            theta=theta.clone(),
            anchors=anchors,
            first_moment=torch.zeros_like(theta),
            second_moment=torch.zeros_like(theta),
            best_theta=theta,
            best_objective=precise(theta.new_full((len(theta),), -math.inf)),
        )

    def run_epoch(self, training: Training, optimizer: AdamSettings, epochs: int) -> float:
        """The next of `epochs` epochs. Returns the mean log-likelihood of a training row."""
        with sharing_cores(self.gradients.has_own_threads):
            fit = self.take_steps(training, optimizer, epochs)
        self._require_finite(training, fit)
        self.keep_best(training)
        return fit.mean().item()

    def take_steps(self, training: Training, optimizer: AdamSettings, epochs: int) -> Tensor:
        """An epoch of updates, none of which waits for the host."""
        batches, theta = self.batches, training.theta
        positions = [(chain, training.link, training.epoch) for chain in training.chains]
        rows = batches.epoch(positions, self.problem.device)
        targets = self._targets(training).expand(len(rows), -1, -1).gather(2, rows)
        # Adam ignores a gradient's scale, so the objective is scaled to the batch's sum.
        pull = batches.size / (len(batches.rows) * self.problem.prior.variance)
        first_step = training.epoch * batches.per_epoch
        steps_taken = theta.new_full((), first_step)
        fits = []
        for batch in range(batches.per_epoch):
            fit, ascent = self.gradients.on_batch(theta, rows[batch], targets[batch])
            ascent.sub_(theta, alpha=pull).add_(training.anchors, alpha=pull)
            remaining = (1 + math.cos(math.pi * (first_step + batch) / (epochs * len(rows)))) / 2
            adam(
                [theta],
                [ascent],
                [training.first_moment],
                [training.second_moment],
                [],
                [steps_taken],
                fused=True,
                amsgrad=False,
                beta1=optimizer.beta1,
                beta2=optimizer.beta2,
                lr=optimizer.final_lr + (optimizer.lr - optimizer.final_lr) * remaining,
                weight_decay=0.0,
                eps=1e-8,
                maximize=True,
            )
            fits.append(fit)
        training.epoch += 1
        return torch.stack(fits).mean(0) / batches.size

    def keep_best(self, training: Training) -> None:
        """Keep each member's epoch with the best anchored objective on the held-out rows."""
        theta = training.theta
        if not len(self._held_out):
            training.best_theta = theta.clone()
            return
        targets = self._targets(training)[:, self._held_out]
        fit = self.problem.log_likelihood(theta, self._held_out_inputs, targets)
        closeness = self.problem.prior.log_density(theta - training.anchors)
        objective = fit * (len(self.batches.rows) / len(self._held_out)) + closeness
        # The first epoch always counts: the untrained start must never be returned as a member.
        better = (objective > training.best_objective) | training.best_objective.isinf()
        training.best_theta = torch.where(better[:, None], theta, training.best_theta)
        scored = objective.nan_to_num(-math.inf, neginf=-math.inf)
        training.best_objective = torch.where(better, scored, training.best_objective)

    def _targets(self, training: Training) -> Tensor:
        """Each member's targets for all training rows."""
        targets = self.problem.targets.expand(len(training.chains), -1)
        if self._target_noise_std is None:
            return targets
        generators = [derive(self.seed, "targets", c, training.link) for c in training.chains]
        noise = np.stack([rng.standard_normal(self.problem.rows, np.float32) for rng in generators])
        return targets + self._target_noise_std * torch.from_numpy(noise).to(targets.device)

    def _require_finite(self, training: Training, fit: Tensor) -> None:
        # An overflowed second moment would freeze a weight without ever making it non-finite.
        sound = (fit + training.theta.sum(1) + training.second_moment.amax(1)).isfinite()
        if not sound.all():
            chain = training.chains[int(sound.int().argmin())]
            member = (
                f"member {training.link} of chain {chain}" if training.link else f"member {chain}"
            )
            key = "method.short_optimizer.lr" if training.link else "method.optimizer.lr"
            raise NonFiniteError(
                f"Training turned non-finite in epoch {training.epoch} of {member}. "
                f"Lower {key}, or standardise the data."
            )


def _hold_out(rows: int, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    count = max(1, round(share * rows)) if share else 0
    if count >= rows:
        raise UsageError(
            f"method.holdout={share} leaves none of the {rows} rows to train on. Lower it."
        )
    order = derive(seed, "holdout").permutation(rows)
    return np.sort(order[:count]), np.sort(order[count:])


def _fixed_noise_std(problem: Problem) -> float:
    if not isinstance(problem.likelihood, Gaussian) or problem.likelihood.noise_std is None:
        raise UsageError(
            "method.perturb_targets needs a regression task with a known noise. "
            "Set likelihood.noise_std, or leave method.perturb_targets out."
        )
    return problem.likelihood.noise_std
