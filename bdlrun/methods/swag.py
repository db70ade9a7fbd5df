"""SWA-Gaussian (Maddox et al. 2019). Several chains make MultiSWAG (Wilson and Izmailov 2020).

After a MAP fit, SGD goes on at a constant rate, and its iterate is collected each epoch. A
component has their mean, and half their variances plus half the covariance of the last `rank`.

The automatic rate is the one at which SGD's own noise has the posterior's spread: 2 n / N times a
coordinate's conditional variance (Mandt, Hoffman and Blei 2017), as far as that is stable. That
rule needs independent batches: the errors of a shuffled epoch's batches cancel.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bdlrun.methods.base import Problem, Remark, Report, Tensor, torch
from bdlrun.methods.fitted import FitState, Fitted, FittedSettings
from bdlrun.methods.step_tuning import TunedStep
from bdlrun.settings.checks import at_least, auto_or_positive, setting, share
from bdlrun.support.randomness import derive

_STIFFEST, _FEWEST_BATCHES = 1.0, 8


@dataclass(kw_only=True)
class SwagSettings(FittedSettings):
    kind: str = "swag"
    # SGD's rate for the log-posterior of all the rows, or `auto`.
    lr: Any = setting("auto", auto_or_positive)
    rank: int = setting(20, at_least, 2)
    # The share of the rows that picks the MAP fit's best epoch. SGD does not undo an overfit.
    holdout: float = setting(0.1, share)
    # Whether SGD's batches are drawn with replacement, and hold an eighth of the rows at most.
    resample: bool = True


class Swag(Fitted):
    Settings = SwagSettings
    title = "SWAG"
    version = 2
    brief: ClassVar = {"budget": 6, "chains": 1, "draws": 2, "search_lr": False, "batch_size": 8}
    map_share = 0.5

    def __init__(self, problem: Problem, settings: SwagSettings, seed: int) -> None:
        super().__init__(problem, settings, seed, holdout=settings.holdout)

    @property
    def _batch_size(self) -> int:
        if not self.settings.resample:
            return self.batches.size
        return min(self.batches.size, max(1, self.problem.rows // _FEWEST_BATCHES))

    def _batches(self, chains: list[int], epoch: int) -> Tensor:
        """Row numbers `[batch, chain, row]`."""
        if not self.settings.resample:
            return self.batches.epoch([(chain, 1, epoch) for chain in chains])
        rows, size = self.problem.rows, self._batch_size
        generators = [derive(self.seed, "resample", chain, epoch) for chain in chains]
        drawn = [rng.integers(rows, size=(rows // size, size)) for rng in generators]
        return torch.from_numpy(np.stack(drawn, 1)).to(self.problem.device)

    def init(self) -> FitState:
        state = super().init()
        return replace(state, tuned=TunedStep.at(state.training.theta))

    def begin(self, state: FitState) -> None:
        found, theta, lr = self.measured(state), state.training.theta, self.settings.lr
        rate = (_STIFFEST / found.largest).clamp(max=2 * self._batch_size / self.problem.rows)
        step = rate * found.variances if lr == "auto" else torch.full_like(theta, lr)
        state.tuned = replace(TunedStep.at(theta), step=step)
        rank = min(self.settings.rank, self.own_epochs(state))
        state.own = {
            "count": 0,
            "mean": theta.clone(),
            "squares": torch.zeros_like(theta),
            "last": theta.new_zeros(len(theta), rank, theta.shape[1]),
        }

    def run_epoch(self, state: FitState, epoch: int) -> None:
        assert state.tuned
        theta, before, found = state.training.theta, state.training.theta.clone(), []
        for rows in self._batches(state.training.chains, epoch):
            log_likelihood, gradient = self.gradients.ascent(theta, rows)
            theta.addcmul_(state.tuned.step, gradient)
            found.append(log_likelihood / self._batch_size)
        state.tuned.take_back_blow_ups(self.problem, theta, before, torch.stack(found).mean(0), 1)
        self.collect(state)

    def collect(self, state: FitState) -> None:
        own, theta = state.own, state.training.theta
        own["last"][:, own["count"] % own["last"].shape[1]] = theta
        own["count"] += 1
        before = theta - own["mean"]
        own["mean"] += before / own["count"]
        own["squares"] += before * (theta - own["mean"])

    def means(self, state: FitState) -> Tensor:
        return state.own["mean"]

    def deviations(
        self, state: FitState, chain: int, count: int, rng: np.random.Generator
    ) -> Tensor:
        own = state.own
        last = own["last"][chain, : own["count"]] - own["mean"][chain]
        diagonal = self._stds(state)[chain] * self.normal(rng, count, self.problem.size)
        low_rank = self.normal(rng, count, len(last)) @ last / max(1, len(last) - 1) ** 0.5
        return (diagonal + low_rank) / 2**0.5

    def _stds(self, state: FitState) -> Tensor:
        return (state.own["squares"].clamp(min=0) / max(1, state.own["count"])).sqrt()

    def summary(self, state: FitState) -> Report:
        assert state.tuned
        rate = state.tuned.step.median()
        notes = self.chosen(state, f"SGD's rate was {rate:.2g} for the median coordinate.")
        warnings = []
        if self._batch_size == self.problem.rows:
            text = (
                "A batch holds all the rows, so SGD has no noise, and SWAG no spread to speak of. "
                "Use method.resample=true."
            )
            warnings.append(Remark("no_noise", text))
        metrics = self.spread(self._stds(state)) | {"blow_ups": state.tuned.blow_ups}
        return Report(metrics=metrics, notes=notes, warnings=warnings)
