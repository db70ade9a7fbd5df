"""The groups' variances of a network that is too large for pilot chains.

This is expectation-maximisation under a diagonal Laplace approximation. After some epochs of
training, each group's variance becomes the mean of w^2 plus w's posterior variance. Its fixed point
is MacKay's (1992), whose own update goes astray at weights that are short of the mode.
"""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from bdlrun.core.randomness import derive
from bdlrun.methods.adaptation import curvature
from bdlrun.methods.empirical_bayes.groups import Groups
from bdlrun.methods.training.adam import Adam
from bdlrun.methods.training.batches import Batching
from bdlrun.methods.training.map_fit import best_learning_rate
from bdlrun.methods.training.trainer import Trainer
from bdlrun.problem import Problem

# The variances are updated this many times. Each update needs at least one epoch of training.
ROUNDS = 4
# The training has the batch size that the trained methods have by default.
BATCH_SIZE = 64
# The last variances of a fresh network are multiplied by this. A diagonal approximation misses the
# directions in which the weights are free together, so EM ends too low. With this factor, the
# held-out NLL fell by 7 to 13% on three problems with pictures.
_WIDENING = 3.0


class LaplaceEm:
    def __init__(self, problem: Problem, groups: Groups) -> None:
        self._problem, self._groups = problem, groups
        self.log_variances = groups.usual

    def rounds(self, epochs_per_round: int) -> Iterator[Tensor]:
        """Yields the weights after each round, when `log_variances` is up to date."""
        problem, groups = self._problem, self._groups
        epochs = ROUNDS * epochs_per_round
        theta = problem.initial(0, [0])
        # The first prior must not crush weights that were given.
        squares = (theta - problem.prior.mean).square().numpy(force=True)
        self.log_variances = np.maximum(groups.usual, groups.log_means(squares))
        training = optimizer = None
        for round_number in range(ROUNDS):
            problem.draw_augmentation(0, round_number)
            # The trainer reads the prior from the problem, which is this learner's own copy.
            problem.prior = groups.prior_at(self.log_variances)
            trainer = Trainer(problem, Batching(BATCH_SIZE, compile=False), 0, epochs)
            optimizer = optimizer or Adam().with_rate(best_learning_rate(trainer, Adam()))
            training = training or trainer.start([0], 0, theta)
            for _ in range(epochs_per_round):
                trainer.run_epoch(training, optimizer, epochs)
            theta = training.theta
            rng = derive(0, "curvature", round_number)
            posterior_variances = curvature.measure(trainer.gradients, theta, rng).variances
            second_moments = (theta - problem.prior.mean).square() + posterior_variances
            self.log_variances = groups.log_means(second_moments.numpy(force=True))
            if round_number == ROUNDS - 1 and not (problem.is_started or problem.has_one_layer):
                self.log_variances += math.log(_WIDENING) * ~groups.is_held
            yield theta
