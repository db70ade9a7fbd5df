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

from bdlrun.checks import at_least, auto_or_positive, fraction, positive, setting
from bdlrun.core.randomness import derive
from bdlrun.core.remarks import Remark
from bdlrun.methods.adaptation.step_tuning import TunedStep
from bdlrun.methods.approximate.fitted import FitState, Fitted
from bdlrun.methods.base import Plan, Report

# The automatic rate times the Hessian's largest eigenvalue is at most this, which keeps SGD stable.
_STIFFEST = 1.0
# With `resample`, an epoch has at least this many batches, so that SGD has noise on few rows too.
_FEWEST_BATCHES = 8


def update_moments(mean: Tensor, squares: Tensor, theta: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """theta_SWA and the sum of squared deviations from it, after the n-th iterate (Welford)."""
    new_mean = mean + (theta - mean) / n
    return new_mean, squares + (theta - mean) * (theta - new_mean)


def swag_deviations(std: Tensor, D: Tensor, z1: Tensor, z2: Tensor) -> Tensor:
    """The paper's equation 1, less theta_SWA. The K rows of D are the last iterates' deviations."""
    K = len(D)
    return (std * z1 + z2 @ D / max(1, K - 1) ** 0.5) / 2**0.5


@dataclass(kw_only=True)
class SWAG(Fitted):
    """Gaussians that are fitted to the path of SGD.

    Args:
        lr: SGD's rate for the log-posterior of all the rows, or `auto`.
        rank: How many of the last iterates make up the covariance's low-rank half.
        holdout: The fraction of the rows that picks the MAP fit's best epoch, since SGD does not
            undo an overfit.
        resample: Whether SGD's batches are drawn with replacement, and hold an eighth of the rows
            at most.
        temperature: It aims at the posterior to the power 1 / temperature.
    """

    lr: Any = setting("auto", auto_or_positive)
    rank: int = setting(20, at_least, 2)
    holdout: float = setting(0.1, fraction)
    resample: bool = True
    temperature: float = setting(1.0, positive)

    kind = "swag"
    title = "SWAG"
    version = 3
    map_fraction = 0.5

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
        return replace(state, tuned=TunedStep.at(state.theta))

    def begin(self, state: FitState) -> None:
        measured, theta, lr = self.measure_curvature(state), state.theta, self.lr
        rate = (_STIFFEST / measured.max_eigenvalue).clamp(
            max=2 * self._batch_size / (self.problem.rows * self.problem.typical_weight)
        )
        step = rate * measured.variances if lr == "auto" else torch.full_like(theta, lr)
        state.tuned = replace(TunedStep.at(theta), step=step)
        rank = min(self.rank, self.fitting_epochs(state))
        state.fit = {
            "count": 0,
            "mean": theta.clone(),
            "squares": torch.zeros_like(theta),
            "last": theta.new_zeros(len(theta), rank, theta.shape[1]),
        }

    def run_epoch(self, state: FitState, epoch: int) -> None:
        assert state.tuned
        theta, before, row_fits = state.theta, state.theta.clone(), []
        for rows in self._batches(state.training.chains, epoch):
            log_likelihood, gradient = self.batches.repeated.with_likelihood(theta, rows)
            theta.addcmul_(state.tuned.step, gradient)
            row_fits.append(log_likelihood / self._batch_size)
        problem, tuned = self.problem, state.tuned
        total = problem.rows * torch.stack(row_fits).mean(0)
        if self.resample and not tuned.are_stable(problem, theta, before, total, 1).all():
            # The epoch may only have drawn an outlier that the last one missed, so all rows decide.
            total, total_before = (
                problem.log_likelihood(at, problem.inputs, problem.targets, counted=False)
                for at in (theta, tuned.last_stable)
            )
            tuned.log_density = total_before + problem.prior.log_density(tuned.last_stable)
        tuned.undo_divergences(problem, theta, before, total, 1)
        self.collect(state)

    def collect(self, state: FitState) -> None:
        """Adds the iterate to the moments, and to the ring of the last `rank` iterates."""
        fit, theta = state.fit, state.theta
        fit["last"][:, fit["count"] % fit["last"].shape[1]] = theta
        fit["count"] += 1
        fit["mean"], fit["squares"] = update_moments(
            fit["mean"], fit["squares"], theta, fit["count"]
        )

    def means(self, state: FitState) -> Tensor:
        return state.fit["mean"]

    def deviations(
        self, state: FitState, chain: int, count: int, rng: np.random.Generator
    ) -> Tensor:
        fit = state.fit
        last = fit["last"][chain, : fit["count"]] - fit["mean"][chain]
        z1, z2 = self.normal(rng, count, self.problem.size), self.normal(rng, count, len(last))
        return swag_deviations(self._stds(state)[chain], last, z1, z2)

    def _stds(self, state: FitState) -> Tensor:
        return (state.fit["squares"].clamp(min=0) / max(1, state.fit["count"])).sqrt()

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
        metrics = self.spread_metrics(self._stds(state)) | {"blow_ups": state.tuned.divergences}
        return Report(metrics=metrics, notes=notes, warnings=warnings)
