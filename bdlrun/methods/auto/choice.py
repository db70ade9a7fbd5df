"""Which method suits a problem, and how many passes it can afford."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bdlrun.core import effort
from bdlrun.methods.approximate.laplace import Laplace
from bdlrun.methods.base import Method
from bdlrun.methods.mcmc.gibbs.sampler import Gibbs
from bdlrun.methods.mcmc.hmc import HMC
from bdlrun.methods.mcmc.mclmc import MCLMC
from bdlrun.methods.pace import seconds_for_a_step, seconds_for_an_epoch
from bdlrun.methods.sgmcmc.sghmc import SGHMC
from bdlrun.methods.warm_start import mode_is_typical
from bdlrun.priors import Gaussian
from bdlrun.problem import Problem

# If a chain cannot afford this many full gradients, a minibatch sampler does better.
_FEWEST_STEPS = 1000
# A budget counts passes and not seconds, and by that measure MCLMC wins from this many steps on.
_FEWEST_STEPS_IN_A_BUDGET = 100
# MCLMC gets more chains only while each of them can still take this many steps.
_STEPS_BEFORE_MORE_CHAINS = 10_000
# R-hat needs two chains.
_FEWEST_CHAINS = 2
# More chains than this add little to the ensemble.
_MOST_CHAINS = 8
# A minibatch method gets at least this many epochs, even if they take longer than `seconds`.
_FEWEST_EPOCHS = 100
# It gets at most this many, even if there is time for more.
_MOST_EPOCHS = 6000


@dataclass(frozen=True)
class Choice:
    method: Method[Any]
    problem: Problem
    reason: str
    # If this is above 0, each chain begins with so many steps of the wide start.
    wide_steps: int = 0


def choose(problem: Problem, seconds: float, budget: int | None, seed: int) -> Choice:
    """The method at its longest, which is the `budget`, or else what takes so many `seconds`."""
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
    fewest_steps = _FEWEST_STEPS_IN_A_BUDGET if budget else _FEWEST_STEPS
    if not problem.is_streamed and steps_of(_FEWEST_CHAINS) >= fewest_steps:
        chains = _MOST_CHAINS
        while chains > _FEWEST_CHAINS and steps_of(chains) < _STEPS_BEFORE_MORE_CHAINS:
            chains //= 2
        steps, wide_steps = min(int(steps_of(chains)), effort.current().auto_steps), 0
        if problem.starts_wide and not problem.is_started:
            wide_steps = effort.current().wide_steps
            # Under a budget, the start takes at most a third of it.
            wide_steps = min(wide_steps, budget // chains // 3) if budget else wide_steps
        method = MCLMC(
            budget=budget - chains * wide_steps if budget else chains * steps,
            chains=chains,
        )
        if not budget:
            # `Auto` adds a burn-in of its own, and thins the draws itself.
            method.warmup, method.most_draws, method.arrival = 0.1, 4096, "extra"
        if not is_linear and not mode_is_typical(problem):
            method.arrival = "none"  # The mode would fit the noise.
        # Far outside a narrow prior, a chain would give up its fit in order to get inside.
        starts = problem.initial_within(problem.prior, seed, range(chains))
        problem = replace(problem, starts=starts)
        return Choice(method, problem, f"full gradients are cheap with {size}", wide_steps)
    budget = budget or _affordable_epochs(problem, seconds)
    if is_linear and isinstance(problem.prior.family, Gaussian):
        reason = f"one layer is inferred, whose posterior is nearly Gaussian with {size}"
        return Choice(
            Laplace(budget=min(budget, 3 * _FEWEST_EPOCHS), chains=1, draws=1000), problem, reason
        )
    return Choice(SGHMC(budget=budget), problem, f"full gradients are too expensive with {size}")


def _affordable_epochs(problem: Problem, seconds: float) -> int:
    """The epochs that fit in so many seconds, summed over two chains."""
    epochs = 2 * seconds / seconds_for_an_epoch(problem, 2, SGHMC.batch_size or problem.rows)
    return int(np.clip(epochs, _FEWEST_EPOCHS, _MOST_EPOCHS))
