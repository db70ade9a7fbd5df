"""A training of so many epochs, divided between Adam and the climb."""

from bdlrun.methods.adaptation.arrival import Climber, usable_allowance
from bdlrun.methods.training.keys import Adam
from bdlrun.methods.training.trainer import Trainer, Training
from bdlrun.problem import Problem


def kept_for_climb(problem: Problem, epochs: int, mode: str) -> int:
    climbs = mode == "within" and not problem.source.are_augmented
    return usable_allowance(epochs // 4) if climbs else 0


class Schedule:
    def __init__(self, trainer: Trainer, optimizer: Adam, epochs: int, mode: str) -> None:
        self._trainer, self.optimizer, self.epochs = trainer, optimizer, epochs
        reserve = kept_for_climb(trainer.problem, epochs, mode)
        self._adam_epochs = epochs - reserve
        self.climber = Climber(trainer.problem, mode, reserve)

    def is_done(self, training: Training) -> bool:
        return training.epoch == self._adam_epochs and not self.climber.is_due(training.climb)

    def advance(self, training: Training) -> tuple[int, dict[str, float]]:
        """An epoch, or a pass of the climb. Gives the epochs that it completes, and a status."""
        before, status = self._completed(training), {}
        if training.epoch < self._adam_epochs:
            log_likelihood = self._trainer.run_epoch(training, self.optimizer, self._adam_epochs)
            status["train_nll"] = -log_likelihood
            if self.is_done(training):
                self.climber.judge_without_climb(training.climb, training.gains)
        else:
            self._trainer.climb(training, self.climber)
        return self._completed(training) - before, status

    def _completed(self, training: Training) -> int:
        """The last epoch counts only after the climb, or the run would end before it."""
        return self.epochs if self.is_done(training) else min(training.epoch, self.epochs - 1)
