"""What the trained ensembles share, and members that are trained independently of each other."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from bdlrun.checks import Count, positive, setting, share
from bdlrun.errors import UsageError
from bdlrun.methods.base import Draws, Plan, Report, State, Step
from bdlrun.methods.training.keys import MinibatchMethod
from bdlrun.methods.training.schedule import Schedule
from bdlrun.methods.training.trainer import Trainer, Training


@dataclass(kw_only=True)
class TrainedMethod(MinibatchMethod[State]):
    """A method whose draws are trained networks.

    Args:
        epochs: Of a training that starts from an initialisation.
        usual_epochs: The epochs where none are given. The climb then comes on top of them.
        holdout: The share of the training rows on which each member's best epoch is picked.
    """

    epochs: Count = setting(None, positive)
    usual_epochs: int = setting(100, positive)
    holdout: float = setting(0.1, share)

    amount_keys: ClassVar[tuple[str, ...]] = ("budget", "group_size", "compile")
    inherited_keys = ("arrival",)
    summed_metrics = ("epochs", "arrival_passes")


@dataclass(kw_only=True)
class BudgetedMethod(TrainedMethod[State]):
    """A method that trains as many members as its budget allows.

    Args:
        budget: Epochs, summed over all members.
        usual_budget: The budget where none is given.
    """

    budget: Count = setting(None, positive)
    usual_budget: int = setting(1000, positive)

    length_key = "budget"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle_length(budget=self.usual_budget, epochs=self.usual_epochs)
        if self.budget < self.epochs:
            raise UsageError(
                f"method.budget={self.budget} is too small for one member of {self.epochs} "
                "epochs. Raise method.budget or lower method.epochs."
            )


class Ensemble(TrainedMethod[Training]):
    """The members are trained a group at a time, and count as the draws of one chain."""

    def prepare_members(self, members: int, perturb_targets: bool = False) -> Plan:
        epochs = members * self.epochs
        self.trainer = Trainer(
            self.problem, self.batching, self.seed, epochs, self.holdout, perturb_targets, members
        )
        self._schedule = Schedule(self.trainer, self.optimizer, self.epochs, self.arrival)
        return Plan(
            chains=1,
            draws_per_chain=members,
            work=epochs,
            unit="epoch",
            execution=self.trainer.describe(members),
            shorten_with="method.budget, method.epochs" if members > 1 else "method.epochs",
        )

    def anchors(self, members: list[int]) -> Tensor | None:
        """None is the prior's mean."""
        return None

    def init(self) -> Training:
        return self._start_group(0)

    def step(self, state: Training) -> tuple[Training, Step]:
        if self._schedule.is_done(state):
            state = replace(
                self._start_group(state.chains[-1] + 1), climb=state.climb.of_next_group()
            )
        epochs, status = self._schedule.advance(state)
        members, trained = state.chains, self._schedule.is_done(state)
        return state, Step(
            work=epochs * len(members),
            draws=Draws(state.best_theta, [0] * len(members), members) if trained else None,
            status=status,
        )

    def snapshot(self, state: Training) -> Draws:
        return Draws(state.best_theta, [0] * len(state.chains), state.chains)

    def report(self, state: Training) -> Report:
        report = Report(metrics={"epochs": self.plan.work})
        return self._schedule.climber.reported(state.climb, report, "method.epochs")

    def _start_group(self, first: int) -> Training:
        members = self.trainer.group_from(first, self.plan.draws_per_chain)
        return self.trainer.start(
            members, 0, self.problem.initial(self.seed, members), self.anchors(members)
        )
