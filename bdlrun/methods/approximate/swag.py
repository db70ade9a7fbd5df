"""SWA-Gaussian (Maddox et al. 2019). Several chains make MultiSWAG (Wilson and Izmailov 2020).

After a MAP fit, SGD goes on at a constant rate, and its iterate is collected each epoch. A
component has their mean, and half their variances plus half the covariance of the last `rank`.

The automatic rate is the one at which SGD's own noise has the posterior's spread: 2 n / N times a
coordinate's conditional variance (Mandt, Hoffman and Blei 2017), as far as that is stable. That
rule needs independent batches: the errors of a shuffled epoch's batches cancel.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdlrun.checks import at_least, auto_or_positive, setting, share
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.methods.adaptation.step_tuning import TunedStep
from bdlrun.methods.approximate.fitted import FitState, Fitted
from bdlrun.methods.base import Plan, Report
from bdlrun.methods.tempering import TemperedMethod

_STIFFEST, _FEWEST_BATCHES = 1.0, 8


def update_moments(mean: Tensor, squares: Tensor, theta: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """theta_SWA and the sum of squared deviations from it, after the n-th iterate (Welford)."""
    new_mean = mean + (theta - mean) / n
    return new_mean, squares + (theta - mean) * (theta - new_mean)


def swag_deviations(std: Tensor, D: Tensor, z1: Tensor, z2: Tensor) -> Tensor:
    """The paper's equation 1, less theta_SWA. The K rows of D are the last iterates' deviations."""
    K = len(D)
    return (std * z1 + z2 @ D / max(1, K - 1) ** 0.5) / 2**0.5


@dataclass(kw_only=True)
class SWAG(Fitted, TemperedMethod[FitState]):
    """Gaussians that are fitted to the path of SGD.

    Args:
        lr: SGD's rate for the log-posterior of all the rows, or `auto`.
        rank: How many of the last iterates make up the covariance's low-rank half.
        holdout: The share of the rows that picks the MAP fit's best epoch, since SGD does not undo
            an overfit.
        resample: Whether SGD's batches are drawn with replacement, and hold an eighth of the rows
            at most.
    """

    lr: Any = setting("auto", auto_or_positive)
    rank: int = setting(20, at_least, 2)
    holdout: float = setting(0.1, share)
    resample: bool = True

    kind = "swag"
    title = "SWAG"
    version = 2
    map_share = 0.5

    def prepare(self) -> Plan:
        return self.prepare_fit(holdout=self.holdout)

    @property
    def _batch_size(self) -> int:
        if not self.resample:
            return self.batches.size
        return min(self.batches.size, max(1, self.problem.rows // _FEWEST_BATCHES))

    def _batches(self, chains: list[int], epoch: int) -> Tensor:
        """Row numbers `[batch, chain, row]`."""
        if not self.resample:
            return self.batches.epoch([(chain, 1, epoch) for chain in chains])
        rows, size = self.problem.rows, self._batch_size
        generators = [derive(self.seed, "resample", chain, epoch) for chain in chains]
        drawn = [rng.integers(rows, size=(rows // size, size)) for rng in generators]
        return self.batches.announced(np.stack(drawn, 1))

    def init(self) -> FitState:
        state = super().init()
        return replace(state, tuned=TunedStep.at(state.training.theta))

    def begin(self, state: FitState) -> None:
        found, theta, lr = self.measure_curvature(state), state.training.theta, self.lr
        rate = (_STIFFEST / found.max_eigenvalue).clamp(
            max=2 * self._batch_size / (self.problem.rows * self.problem.typical_weight)
        )
        step = rate * found.variances if lr == "auto" else torch.full_like(theta, lr)
        state.tuned = replace(TunedStep.at(theta), step=step)
        rank = min(self.rank, self.own_epochs(state))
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
            log_likelihood, gradient = self.batches.repeated.with_likelihood(theta, rows)
            theta.addcmul_(state.tuned.step, gradient)
            found.append(log_likelihood / self._batch_size)
        problem, tuned = self.problem, state.tuned
        fit = problem.rows * torch.stack(found).mean(0)
        if self.resample and not tuned.are_sound(problem, theta, before, fit, 1).all():
            # The epoch may only have drawn an outlier that the last one missed, so all rows decide.
            fit, fit_before = (
                problem.log_likelihood(each, problem.inputs, problem.targets, counted=False)
                for each in (theta, tuned.last_sound)
            )
            tuned.log_density = fit_before + problem.prior.log_density(tuned.last_sound)
        tuned.take_back_blow_ups(problem, theta, before, fit, 1)
        self.collect(state)

    def collect(self, state: FitState) -> None:
        own, theta = state.own, state.training.theta
        own["last"][:, own["count"] % own["last"].shape[1]] = theta
        own["count"] += 1
        own["mean"], own["squares"] = update_moments(
            own["mean"], own["squares"], theta, own["count"]
        )

    def means(self, state: FitState) -> Tensor:
        return state.own["mean"]

    def deviations(
        self, state: FitState, chain: int, count: int, rng: np.random.Generator
    ) -> Tensor:
        own = state.own
        last = own["last"][chain, : own["count"]] - own["mean"][chain]
        z1, z2 = self.normal(rng, count, self.problem.size), self.normal(rng, count, len(last))
        return swag_deviations(self._stds(state)[chain], last, z1, z2)

    def _stds(self, state: FitState) -> Tensor:
        return (state.own["squares"].clamp(min=0) / max(1, state.own["count"])).sqrt()

    def summary(self, state: FitState) -> Report:
        assert state.tuned
        rate = state.tuned.step.median()
        notes = self.tuning_notes(state, f"SGD's rate was {rate:.2g} for the median coordinate.")
        warnings = []
        if self._batch_size == self.problem.rows:
            text = (
                "A batch holds all the rows, so SGD has no noise, and SWAG no spread to speak of. "
                "Use method.resample=true."
            )
            warnings.append(Remark("no_noise", text))
        metrics = self.spread_metrics(self._stds(state)) | {"blow_ups": state.tuned.blow_ups}
        return Report(metrics=metrics, notes=notes, warnings=warnings)
