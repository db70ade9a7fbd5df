"""Comparing one sweep with the torch engine's, before a kernel is trusted with a run.

The sweep has its own start and random numbers, so the run's chains are not touched by it.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.devices import exact_arithmetic
from bdlrun.core.randomness import derive
from bdlrun.methods.mcmc.gibbs.engine import Engine, SweepRule
from bdlrun.methods.mcmc.gibbs.torch_engine import TorchEngine

_CHAINS = 2
_STEP_STD = 0.05
# Float32 rounding, as a share of a row's log-likelihood and of the ratio itself.
_ROW_TOLERANCE, _RATIO_TOLERANCE = 1e-5, 1e-4


class Trial(NamedTuple):
    """The arguments of one sweep."""

    theta: Tensor
    proposal: Tensor
    log_uniforms: Tensor
    rows: Tensor | None

    @classmethod
    def draw(cls, rule: SweepRule, chains: int = _CHAINS, step_std: float = _STEP_STD) -> "Trial":
        """Near an ordinary initialisation, where no unit is saturated and every weight matters."""
        problem, rng = rule.problem, derive(0, "engine check")
        steps = step_std * rng.standard_normal((2, chains, problem.size), np.float32)
        offset, step = torch.from_numpy(steps).to(problem.device)
        starts = torch.stack([problem.network.initial(rng) for _ in range(chains)])
        theta = starts.to(problem.device) + offset
        log_uniforms = torch.from_numpy(-rng.standard_exponential((chains, len(rule.blocks))))
        rows = None
        if rule.batch_size < problem.rows:
            chosen = [rng.permutation(problem.rows)[: rule.batch_size] for _ in range(chains)]
            rows = torch.from_numpy(np.stack(chosen)).to(problem.device)
        return cls(theta, theta + step, log_uniforms.to(problem.device), rows)


@exact_arithmetic()
def disagreement(engine: Engine, rule: SweepRule, trial: Trial) -> str | None:
    """How the engine's sweep differs from the torch engine's by more than rounding, if it does."""
    expected = TorchEngine(rule).sweep(*trial)
    ratios, finite = expected.log_ratios, expected.log_ratios.isfinite()
    magnitude = expected.log_likelihood.abs().nan_to_num(0, posinf=0) + rule.batch_size
    # The rows' errors are independent, so their sum grows as the root of their number.
    rounding = _ROW_TOLERANCE * magnitude[:, None] / rule.batch_size**0.5
    tolerance = rule.likelihood_scale * rounding + _RATIO_TOLERANCE * ratios.abs()
    # Rounding could turn a near-tie, and all that follows it. Move those thresholds clear.
    margin = torch.where(expected.accepted, -2 * tolerance, 2 * tolerance)
    is_close = finite & ((trial.log_uniforms - ratios).abs() < margin.abs())
    thresholds = torch.where(is_close, ratios + margin, trial.log_uniforms)
    actual = engine.sweep(*trial._replace(log_uniforms=thresholds))

    is_near = (actual.log_ratios - ratios).abs() <= tolerance
    wrong = torch.where(finite, ~is_near, actual.log_ratios.isfinite())
    wrong |= actual.accepted != expected.accepted
    if wrong.any():
        return f"{int(wrong.sum())} of {wrong.numel()} proposals were scored or decided otherwise"
    if not torch.equal(actual.theta, expected.theta):
        return "the parameters after the sweep differ"
    error = (actual.log_likelihood - expected.log_likelihood).abs()
    if (expected.log_likelihood.isfinite() & ~(error <= _RATIO_TOLERANCE * magnitude)).any():
        return "the log-likelihood after the sweep differs"
    return None
