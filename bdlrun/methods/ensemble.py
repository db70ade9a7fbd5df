"""Members that are trained independently, a group at a time."""

from dataclasses import replace
from typing import Any

from bdlrun.methods.base import Draws, Method, Plan, Problem, Report, Step, Tensor
from bdlrun.methods.schedule import Schedule
from bdlrun.methods.trainer import Trainer, Training


class Ensemble(Method[Training]):
    """The members count as the draws of one chain."""

    amount_keys = ("budget", "group_size", "compile")
    inherited_keys = ("arrival",)
    summed_metrics = ("epochs", "arrival_passes")

    def __init__(
        self,
        problem: Problem,
        settings: Any,
        seed: int,
        members: int,
        perturb_targets: bool = False,
    ) -> None:
        super().__init__(problem, settings, seed)
        epochs = members * settings.epochs
        self.trainer = Trainer(
            problem, settings, seed, epochs, settings.holdout, perturb_targets, members
        )
        self._schedule = Schedule(
            self.trainer, settings.optimizer, settings.epochs, settings.arrival
        )
        self.plan = Plan(
            chains=1,
            draws_per_chain=members,
            work=epochs,
            unit="epoch",
            execution=self.trainer.describe(members),
            shorten_with=("method.budget, " if members > 1 else "") + "method.epochs",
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
        return self._schedule.arrival.reported(state.climb, report, "method.epochs")

    def _start_group(self, first: int) -> Training:
        members = self.trainer.group_from(first, self.plan.draws_per_chain)
        return self.trainer.start(
            members, 0, self.problem.initial(self.seed, members), self.anchors(members)
        )
