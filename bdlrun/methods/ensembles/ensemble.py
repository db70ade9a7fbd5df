"""What the trained ensembles share: each group of members is trained by Adam, then by L-BFGS."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from bdlrun.checks import Count, fraction, positive, setting
from bdlrun.errors import UsageError
from bdlrun.methods.base import Draws, Phase, Plan, Report, Step
from bdlrun.methods.training.adam import Adam
from bdlrun.methods.training.batches import MinibatchMethod
from bdlrun.methods.training.trainer import Trainer, Training
from bdlrun.methods.warm_start import WarmStart

# The epochs of all members together, where no budget is given.
USUAL_BUDGET = 1000


class Schedule(NamedTuple):
    """A training of so many `epochs`. Those that Adam does not take are left to L-BFGS."""

    optimizer: Adam
    epochs: int
    adam_epochs: int
    warm_start: WarmStart


@dataclass
class EnsembleState:
    # The group of members that is being trained, or that was trained last.
    training: Training


@dataclass(kw_only=True)
class Ensemble(MinibatchMethod[Any]):
    """A method whose draws are trained networks.

    Its members are independent, and count as the draws of one chain, unless a subclass says
    otherwise in `next_training`, `schedule_of`, `epochs_before` and `members`.

    Args:
        epochs: The length of a training that starts from an initialisation.
        usual_epochs: The epochs where none are given. The warm start then comes on top of them.
        holdout: The fraction of the training rows on which each member's best epoch is picked.
    """

    epochs: Count = setting(None, positive)
    usual_epochs: int = setting(100, positive)
    holdout: float = setting(0.1, fraction)

    amount_keys: ClassVar[tuple[str, ...]] = ("budget", "group_size", "compile")
    inherited_keys = ("arrival",)
    summed_metrics = ("epochs", "arrival_passes")

    def require_a_member(self, budget: int) -> None:
        if budget < self.epochs:
            raise UsageError(
                f"method.budget={budget} is too small for one member of {self.epochs} "
                "epochs. Raise method.budget or lower method.epochs."
            )

    def prepare_members(
        self, members: int, perturb_targets: bool = False, epochs: int | None = None
    ) -> Plan:
        """The plan for so many independent members, with so many `epochs` in all."""
        epochs = epochs or members * self.epochs
        self.trainer = Trainer(
            self.problem, self.batching, self.seed, epochs, self.holdout, perturb_targets, members
        )
        self.schedule = self.plan_training(self.optimizer, self.epochs)
        self.search = self.trainer.plan_search(self.schedule.warm_start)
        return Plan(
            chains=1,
            draws_per_chain=members,
            work=epochs,
            unit="epoch",
            execution=self.trainer.describe(members),
            shorten_with="method.budget, method.epochs" if members > 1 else "method.epochs",
        )

    def plan_training(self, optimizer: Adam, epochs: int, with_lbfgs: bool = True) -> Schedule:
        kept = self.epochs_kept_for_warm_start(epochs) if with_lbfgs else 0
        return Schedule(optimizer, epochs, epochs - kept, self.plan_warm_start(kept, with_lbfgs))

    def init(self) -> EnsembleState:
        return EnsembleState(self._group_from(0))

    def phases(self) -> list[Phase[EnsembleState]]:
        """Each group of members goes through these in turn."""
        return [
            Phase("start", self._start_group, lambda state: not self._is_trained(state.training)),
            Phase("Adam", self._run_epoch, lambda state: self._is_past_adam(state.training)),
            Phase("plateau", self._run_search_pass, self._is_past_search),
            Phase("L-BFGS", self._run_lbfgs_pass),
        ]

    def work_done(self, state: EnsembleState) -> int:
        training, epochs = state.training, self.schedule_of(state.training).epochs
        # The last epoch counts only after L-BFGS, or the run would end before it.
        done = epochs if self._is_trained(training) else min(training.epoch, epochs - 1)
        return self.epochs_before(training) + done * len(training.chains)

    def _is_past_adam(self, training: Training) -> bool:
        return training.epoch >= self.schedule_of(training).adam_epochs

    def _is_past_search(self, state: EnsembleState) -> bool:
        # A later member of a chain goes on from one that has left the plateau.
        return state.training.index > 0 or state.training.is_past(self.search)

    def _is_trained(self, training: Training) -> bool:
        warm_start = self.schedule_of(training).warm_start
        return self._is_past_adam(training) and warm_start.is_done(training.warm_start)

    def _start_group(self, state: EnsembleState) -> None:
        totals = state.training.warm_start.for_next_group()
        state.training = self.next_training(state)
        state.training.warm_start = totals

    def _run_epoch(self, state: EnsembleState) -> Step:
        training, schedule = state.training, self.schedule_of(state.training)
        log_likelihood = self.trainer.run_epoch(training, schedule.optimizer, schedule.adam_epochs)
        if self._is_past_adam(training):
            schedule.warm_start.judge_adam(training.warm_start, training.gains)
        return Step(draws=self._trained_members(training), status={"train_nll": -log_likelihood})

    def _run_search_pass(self, state: EnsembleState) -> Step:
        self.trainer.run_search_pass(state.training, self.search)
        return Step()

    def _run_lbfgs_pass(self, state: EnsembleState) -> Step:
        self.trainer.run_lbfgs_pass(state.training, self.schedule_of(state.training).warm_start)
        return Step(draws=self._trained_members(state.training))

    def _trained_members(self, training: Training) -> Draws | None:
        return self.members(training) if self._is_trained(training) else None

    def next_training(self, state: Any) -> Training:
        return self._group_from(state.training.chains[-1] + 1)

    def schedule_of(self, training: Training) -> Schedule:
        return self.schedule

    def epochs_before(self, training: Training) -> int:
        """The epochs of all the groups that were trained before this one."""
        return training.chains[0] * self.epochs

    def members(self, training: Training) -> Draws:
        return Draws(training.best_theta, [0] * len(training.chains), training.chains)

    def anchors(self, members: list[int]) -> Tensor | None:
        """These members' anchors. None leaves them at the prior's mean."""
        return None

    def _group_from(self, first: int) -> Training:
        members = self.trainer.group_from(first, self.plan.draws_per_chain)
        theta = self.problem.initial(self.seed, members)
        return self.trainer.start(members, 0, theta, self.anchors(members))

    def snapshot(self, state: EnsembleState) -> Draws:
        return self.members(state.training)

    def report(self, state: Any) -> Report:
        return self.with_arrival(state, Report(metrics={"epochs": self.plan.work}), "method.epochs")

    def with_arrival(self, state: EnsembleState, report: Report, length_keys: str) -> Report:
        """Adds to the report whether the members arrived."""
        report = self.schedule.warm_start.reported(state.training.warm_start, report, length_keys)
        return self.search.reviewed(report, state.training.best_theta)
