"""The groups' variances of a network that is too large for pilot chains.

This is expectation-maximisation under a diagonal Laplace approximation. After some epochs of
training, each group's variance becomes the mean of w^2 plus w's posterior variance. Its fixed point
is MacKay's (1992), whose own update goes astray at weights that are short of the mode.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from bdlrun.core.randomness import derive
from bdlrun.methods.adaptation import curvature
from bdlrun.methods.empirical_bayes.groups import Groups
from bdlrun.methods.training.batches import Batching
from bdlrun.methods.training.keys import Adam
from bdlrun.methods.training.trainer import Trainer
from bdlrun.methods.training.warm_start import best_learning_rate, with_rate
from bdlrun.problem import Problem

ROUNDS, BATCH_SIZE = 4, 64


class LaplaceEm:
    def __init__(self, problem: Problem, groups: Groups) -> None:
        self._problem, self._groups, self.log_v = problem, groups, groups.usual

    def rounds(self, epochs_each: int) -> Iterator[Tensor]:
        """The weights after each round. `log_v` follows."""
        problem, groups, epochs = self._problem, self._groups, ROUNDS * epochs_each
        theta = problem.initial(0, [0])
        # The first prior must not crush weights that were given.
        self.log_v = groups.usual.maximum(self._log_means((theta - problem.prior.mean).square()))
        training = optimizer = None
        for done in range(ROUNDS):
            problem.draw_augmentation(0, done)
            own = replace(problem, prior=groups.prior_at(self.log_v), rows_seen=0)
            trainer = Trainer(own, Batching(BATCH_SIZE, None, False), 0, epochs)
            optimizer = optimizer or with_rate(Adam(), best_learning_rate(trainer, Adam()))
            training = training or trainer.start([0], 0, theta)
            for _ in range(epochs_each):
                trainer.run_epoch(training, optimizer, epochs)
            theta = training.theta
            found = curvature.measure(trainer.gradients, theta, derive(0, "curvature", done))
            self.log_v = self._log_means((theta - own.prior.mean).square() + found.variances)
            problem.rows_seen += own.rows_seen
            yield theta

    def _log_means(self, values: Tensor) -> Tensor:
        groups = self._groups
        return torch.where(
            groups.is_held, groups.usual, (groups.sums(values)[0] / groups.sizes).log()
        )
