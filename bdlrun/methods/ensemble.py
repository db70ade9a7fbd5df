"""Members that are trained independently, a group at a time."""

from abc import ABC, abstractmethod

from torch import Tensor

from bdlrun.bayes.problem import Problem
from bdlrun.methods.base import Draws, Plan, Report, Step
from bdlrun.methods.trainer import Trainer, Training
from bdlrun.settings import MapSettings


class Ensemble(ABC):
    """The members count as the draws of one chain. Subclasses say where the anchors lie."""

    def __init__(
        self,
        problem: Problem,
        settings: MapSettings,
        seed: int,
        members: int,
        perturb_targets: bool = False,
    ) -> None:
        self.problem, self.settings, self.seed, self.members = problem, settings, seed, members
        epochs = members * settings.epochs
        self.trainer = Trainer(problem, settings, seed, epochs, perturb_targets)
        self.plan = Plan(
            chains=1,
            draws_per_chain=members,
            work=epochs,
            unit="epoch",
            execution=self.trainer.describe(members),
            shorten_with=("method.budget, " if members > 1 else "") + "method.epochs",
        )

    @abstractmethod
    def anchors(self, members: list[int]) -> Tensor: ...

    def init(self) -> Training:
        return self._start_group(0)

    def step(self, state: Training) -> tuple[Training, Step]:
        if state.epoch == self.settings.epochs:
            state = self._start_group(state.chains[-1] + 1)
        fit = self.trainer.run_epoch(state, self.settings.optimizer, self.settings.epochs)
        members, trained = state.chains, state.epoch == self.settings.epochs
        return state, Step(
            work=len(members),
            passes=len(members) * self.trainer.passes_per_epoch,
            draws=Draws(state.best_theta, [0] * len(members), members) if trained else None,
            status={"train_nll": -fit},
        )

    def report(self, state: Training) -> Report:
        return Report(metrics={"epochs": self.plan.work})

    def _start_group(self, first: int) -> Training:
        members = self.trainer.group_from(first, self.members)
        return self.trainer.start(members, 0, self.trainer.initial(members), self.anchors(members))
