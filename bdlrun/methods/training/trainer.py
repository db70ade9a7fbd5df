"""The one trainer behind the ensembles, and behind the MAP fit that other methods start from.

Each member maximises  log p(D | theta) + log p(theta - anchor + prior mean).
With the anchor at the prior's mean, that is the log-posterior. Adam takes some epochs on
minibatches, a search takes the member off a plateau if it is on one, and then the warm start's
L-BFGS goes on until the member is in the typical set.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from bdlrun.backends.scan import Scan
from bdlrun.core.devices import float32_precision, flushing_subnormals, precise, sent_to
from bdlrun.core.network.streamed_inputs import subset_of
from bdlrun.core.randomness import derive
from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.training import plateau
from bdlrun.methods.training.adam import Adam, AdamState, Anchors, Batch, adam_step
from bdlrun.methods.training.batches import Batches, Batching
from bdlrun.methods.training.plateau import Members, PlateauSearch, SearchState
from bdlrun.methods.warm_start import WarmStart, WarmStartState
from bdlrun.problem import Problem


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
    # The weights that the held-out rows prefer so far. Without such rows they are the latest.
    best_theta: Tensor
    best_objective: Tensor
    # Each member's log-likelihood halfway through Adam's epochs, and what it has gained since.
    halfway: list[float] = field(default_factory=list)
    gains: list[float] = field(default_factory=list)
    search: SearchState = field(default_factory=SearchState)
    warm_start: WarmStartState = field(default_factory=WarmStartState)

    def is_past(self, search: PlateauSearch) -> bool:
        """Whether the search is over, or has no place before this training's warm start."""
        # A stored run may have begun its warm start without a search.
        has_gone_on = self.warm_start.passes > 0 or self.warm_start.is_over
        return self.search.is_over or has_gone_on or not search.is_made


class Trainer:
    """Trains groups of members by Adam, on the rows that are not held out."""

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
        """`total_epochs` is the sum over all `members`, and decides whether compiling pays."""
        self.problem = problem
        self.seed = seed
        self._perturb_targets = perturb_targets
        if perturb_targets and problem.likelihood.target_noise(1, derive(seed, "trial")) is None:
            raise UsageError(
                "method.perturb_targets needs Gaussian noise that is known, as given by "
                "likelihood.noise_std. Use method.perturb_targets=false, or method=hmc."
            )
        if perturb_targets and problem.factor:
            raise UsageError(
                "method.perturb_targets cannot perturb a factor, so the members would agree too "
                "closely wherever it counts. Use method.perturb_targets=false, or method=hmc."
            )
        held_out, fitted = _hold_out(problem, holdout, seed)
        self._held_out = torch.from_numpy(held_out).to(problem.device)
        self._held_out_inputs = subset_of(problem.inputs, self._held_out)
        self.batches = Batches(problem, fitted, batching, seed, total_epochs, members)
        self.gradients = self.batches.gradients
        # A CUDA graph holds a step's memory, so only the last optimiser's scan is kept.
        self._scan_for = lru_cache(1)(self._adam_scan)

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
        # Subnormals are flushed only beside kernels, since the mode cannot be set on torch's pool.
        with self.gradients.sharing_cores(), flushing_subnormals(self.gradients.has_own_threads):
            log_likelihood = self.take_steps(training, optimizer, epochs)
        self.keep_best(training)
        # The host waits only here, so a GPU goes from the last step straight to the held-out rows.
        self._require_finite(training, log_likelihood)
        totals = (len(self.batches.rows) * log_likelihood).tolist()
        if training.epoch == math.ceil(epochs / 2):
            training.halfway = totals
        training.gains = [now - then for now, then in zip(totals, training.halfway, strict=False)]
        return log_likelihood.mean().item()

    def plan_search(self, warm_start: WarmStart) -> PlateauSearch:
        """The search for a way off a plateau, which takes its passes from the warm start's."""
        scored = np.setdiff1d(np.arange(self.problem.rows), self._rows_of_search)
        return PlateauSearch(self.problem, scored, warm_start.limit, self.seed)

    @cached_property
    def _rows_of_search(self) -> np.ndarray:
        """The rows that the search fits. It leaves out those that Adam does, and some more."""
        count, rng = int(plateau.HOLDOUT * self.problem.rows), derive(self.seed, "holdout")
        return np.intersect1d(self.problem.source.held_out(count, rng)[1], self.batches.rows)

    def run_search_pass(self, training: Training, search: PlateauSearch) -> None:
        """The next pass of the search that follows Adam's epochs."""
        problem, totals, rows_before = self.problem, training.warm_start, self.problem.rows_seen
        objective = partial(self._objective, training, self._rows_of_search)
        members = Members(training.theta, training.chains, self._targets(training), objective)
        with self.gradients.sharing_cores():
            search.advance(training.search, members)
        totals.total_passes += (problem.rows_seen - rows_before) / problem.rows
        if training.search.is_over:
            totals.passes_before = training.search.passes
            totals.missed += training.search.cut_short
            self.keep_best(training)

    def run_lbfgs_pass(self, training: Training, warm_start: WarmStart) -> None:
        """The next pass of the L-BFGS that follows Adam's epochs."""
        objective = partial(self._objective, training, self.batches.rows)
        warm_start.advance(training.warm_start, training.theta, self.gradients, objective)
        if training.warm_start.is_over:
            self.keep_best(training, head_start=plateau.STRONG_EVIDENCE)

    def _objective(
        self, training: Training, fitted: np.ndarray, theta: Tensor, members: list[int]
    ) -> tuple[Tensor, Tensor]:
        """These members' anchored objective and its gradient. The `fitted` rows stand for all."""
        problem, anchors = self.problem, training.anchors[members]
        log_density = problem.prior.log_density(theta - anchors + problem.prior.mean)
        if len(fitted) == problem.rows and not self._perturb_targets:
            log_likelihood, gradient = self.gradients.with_likelihood(theta, anchors=anchors)
            return log_density + log_likelihood, gradient
        numbers, targets = torch.from_numpy(fitted), self._targets(training)[members]
        gradient = torch.zeros_like(theta)
        size = max(self.batches.size, problem.network.rows_at_once(64))
        problem.read_ahead(rows.numpy() for rows in numbers.split(size))
        for rows in numbers.to(theta.device).split(size):
            log_likelihood, estimate = self.gradients.with_likelihood(
                theta, rows.expand(len(theta), -1), targets=targets[:, rows], anchors=anchors
            )
            log_density += len(self.batches.rows) / len(fitted) * log_likelihood
            gradient.add_(estimate, alpha=len(rows) / len(fitted))
        return log_density, gradient

    def take_steps(self, training: Training, optimizer: Adam, epochs: int) -> Tensor:
        """An epoch that never waits for the host. Returns each member's mean fit of a row."""
        batches, theta = self.batches, training.theta
        positions = [(chain, training.index, training.epoch) for chain in training.chains]
        rows = batches.epoch(positions)
        members = torch.arange(len(theta), device=rows.device)[:, None]
        targets = self._targets(training)[members, rows]
        first_step = training.epoch * batches.per_epoch
        rates = optimizer.rates(range(first_step, first_step + len(rows)), epochs * len(rows))
        # CUDA's Adam takes its rate in float32.
        rates = rates if theta.is_cpu else sent_to(theta.device, rates.float())
        start = AdamState(
            theta,
            training.first_moment,
            training.second_moment,
            steps=theta.new_full((), first_step),
            log_likelihood=precise(theta.new_zeros(len(theta))),
        )
        scan = self._scan_for(optimizer.beta1, optimizer.beta2)
        end, _ = scan(start, Batch(rows, targets, rates), Anchors(training.anchors))
        training.theta.copy_(end.theta)
        training.first_moment.copy_(end.first_moment)
        training.second_moment.copy_(end.second_moment)
        training.epoch += 1
        return end.log_likelihood / (len(rows) * batches.size)

    def _adam_scan(self, beta1: float, beta2: float) -> Scan:
        return Scan(self.batches.repeated, adam_step, kernel="adam", beta1=beta1, beta2=beta2)

    def keep_best(self, training: Training, head_start: float = 0.0) -> None:
        """Keep each member's weights with the best anchored objective on the held-out rows.

        The present ones get a `head_start`, in nats of those rows.
        """
        theta = training.theta
        if not len(self._held_out):
            training.best_theta = theta.clone()
            return
        targets = self._targets(training)[:, self._held_out]
        # These rows only pick an epoch, so they need no more digits than the training has.
        is_lowered = self.gradients.route.precision != "float32"
        with float32_precision(tf32_on_cuda=True) if is_lowered else nullcontext():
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
        generators = [
            derive(self.seed, "targets", chain, training.index) for chain in training.chains
        ]
        noise = [self.problem.likelihood.target_noise(self.problem.rows, rng) for rng in generators]
        return targets + torch.from_numpy(np.array(noise)).to(targets.device)

    def _require_finite(self, training: Training, log_likelihood: Tensor) -> None:
        # An overflowed second moment would freeze a weight without ever making it non-finite.
        sums = log_likelihood + training.theta.sum(1) + training.second_moment.amax(1)
        if not (is_finite := sums.isfinite()).all():
            chain = training.chains[int(is_finite.int().argmin())]
            member = (
                f"member {training.index} of chain {chain}" if training.index else f"member {chain}"
            )
            key = "method.short_optimizer.lr" if training.index else "method.optimizer.lr"
            raise NonFiniteError(
                f"Training turned non-finite in epoch {training.epoch} of {member}. "
                f"Lower {key}, or standardise the data."
            )


def _hold_out(problem: Problem, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the held-out rows, and those of the rows to train on."""
    if not fraction:
        return np.arange(0), np.arange(problem.rows)
    count = max(1, round(fraction * problem.rows))
    if count >= problem.rows:
        raise UsageError(
            f"method.holdout={fraction} leaves none of the {problem.rows} rows to train on. "
            "Lower it."
        )
    return problem.source.held_out(count, derive(seed, "holdout"))
