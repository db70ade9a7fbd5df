"""Members that are trained independently, a group at a time."""

from typing import Any

from bdlrun.methods.base import Draws, Method, Plan, Problem, Report, Step, Tensor
from bdlrun.methods.trainer import Trainer, Training


class Ensemble(Method[Training]):
    """The members count as the draws of one chain."""

    amount_keys = ("budget", "group_size", "compile")
    summed_metrics = ("epochs",)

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
        if state.epoch == self.settings.epochs:
            state = self._start_group(state.chains[-1] + 1)
        log_likelihood = self.trainer.run_epoch(
            state, self.settings.optimizer, self.settings.epochs
        )
        members, trained = state.chains, state.epoch == self.settings.epochs
        return state, Step(
            work=len(members),
            draws=Draws(state.best_theta, [0] * len(members), members) if trained else None,
            status={"train_nll": -log_likelihood},
        )

    def snapshot(self, state: Training) -> Draws:
        return Draws(state.best_theta, [0] * len(state.chains), state.chains)

    def report(self, state: Training) -> Report:
        return Report(metrics={"epochs": self.plan.work})

    def _start_group(self, first: int) -> Training:
        members = self.trainer.group_from(first, self.plan.draws_per_chain)
        return self.trainer.start(
            members, 0, self.problem.initial(self.seed, members), self.anchors(members)
        )
