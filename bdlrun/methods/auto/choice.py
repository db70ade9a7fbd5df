"""Which method suits a problem, and how many passes it can afford."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bdlrun.backends.pace import seconds_for_a_step, seconds_for_an_epoch
from bdlrun.core import effort
from bdlrun.methods.adaptation.arrival import mode_is_near_the_bulk
from bdlrun.methods.approximate.laplace import Laplace
from bdlrun.methods.base import Method
from bdlrun.methods.mcmc.gibbs.sampler import Gibbs
from bdlrun.methods.mcmc.hmc import HMC
from bdlrun.methods.mcmc.mclmc import MCLMC
from bdlrun.methods.sgmcmc.sghmc import SGHMC
from bdlrun.priors import Gaussian
from bdlrun.problem import Problem

# Of each chain of MCLMC. With fewer than the fewest, minibatches get further.
_FEWEST_STEPS, _STEPS_BEFORE_MORE_CHAINS = 1000, 10_000
_FEWEST_CHAINS, _MOST_CHAINS = 2, 8
_FEWEST_EPOCHS, _MOST_EPOCHS, _BATCH_SIZE = 100, 6000, 64


@dataclass(frozen=True)
class Choice:
    method: Method[Any]
    problem: Problem
    reason: str


def choose(problem: Problem, seconds: float, budget: int | None, seed: int) -> Choice:
    """At its longest: the `budget`, or else what takes so many `seconds`."""
    size = f"{problem.size:,} parameters and {problem.rows:,} rows"
    if problem.prior.family.is_bounded:
        gibbs = Gibbs().with_budget(budget) if budget else Gibbs()
        return Choice(gibbs, problem, "it alone stays within the prior's bounds")
    if problem.source.are_augmented:
        method: Method[Any] = SGHMC(budget=budget or _affordable_epochs(problem, seconds))
        return Choice(method, problem, "it follows a random augmentation")
    if problem.size == 1:
        hmc = HMC().with_budget(budget) if budget else HMC()
        return Choice(hmc, problem, "it is exact, and there is one parameter")

    def steps_of(chains: int) -> float:
        return budget / chains if budget else seconds / seconds_for_a_step(problem, chains)

    is_linear = sum(len(slot.shape) > 1 for slot in problem.network.slots) <= 1
    if not problem.is_streamed and steps_of(_FEWEST_CHAINS) >= (100 if budget else _FEWEST_STEPS):
        chains = _MOST_CHAINS
        while chains > _FEWEST_CHAINS and steps_of(chains) < _STEPS_BEFORE_MORE_CHAINS:
            chains //= 2
        method = MCLMC(
            budget=budget or chains * min(int(steps_of(chains)), effort.current().auto_steps),
            chains=chains,
        )
        if not budget:
            method.warmup, method.most_draws, method.arrival = 0.1, 4096, "extra"
        if not is_linear and not mode_is_near_the_bulk(problem):
            method.arrival = "none"
            problem = replace(
                problem, starts=problem.initial_within(problem.prior, seed, range(chains))
            )
        return Choice(method, problem, f"full gradients are cheap with {size}")
    budget = budget or _affordable_epochs(problem, seconds)
    if is_linear and isinstance(problem.prior.family, Gaussian):
        reason = f"one layer is inferred, whose posterior is nearly Gaussian with {size}"
        return Choice(
            Laplace(budget=min(budget, 3 * _FEWEST_EPOCHS), chains=1, draws=1000), problem, reason
        )
    return Choice(SGHMC(budget=budget), problem, f"full gradients are too dear with {size}")


def _affordable_epochs(problem: Problem, seconds: float) -> int:
    """Summed over two chains."""
    epochs = 2 * seconds / seconds_for_an_epoch(problem, 2, _BATCH_SIZE)
    return int(np.clip(epochs, _FEWEST_EPOCHS, _MOST_EPOCHS))
