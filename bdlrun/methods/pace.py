"""Estimating how long gradients take on two ordinary cores, for the defaults that depend on it.

The estimate counts operations and never reads a clock, so that every machine decides alike.
"""

from bdlrun.problem import Problem

# The MLP kernel gets through this many forward multiplications a second, backward pass included.
_KERNEL_RATE = 2e10
# Autograd gets through half as many.
_AUTOGRAD_RATE = 1e10
# Autograd also has this overhead for each gradient.
_SECONDS_FOR_AUTOGRAD = 1e-3
# A user's factor is computed for one chain at a time, and usually takes second derivatives.
_SECONDS_FOR_A_FACTOR = 1e-3
# An activation function takes as long as this many multiplications.
_MULTIPLICATIONS_FOR_AN_ACTIVATION = 8
# A method's update takes this long for each parameter.
_SECONDS_FOR_A_PARAMETER = 1e-8


def seconds_for_a_step(problem: Problem, chains: int, rows: int | None = None) -> float:
    """The time for one gradient step of all chains, on this many rows or by default on all."""
    cost = problem.network.row_cost
    per_row = cost.multiplications + _MULTIPLICATIONS_FOR_AN_ACTIVATION * cost.values
    multiplications = chains * (rows or problem.rows) * per_row
    update = chains * problem.size * _SECONDS_FOR_A_PARAMETER
    update += chains * _SECONDS_FOR_A_FACTOR if problem.factor else 0
    if problem.has_mlp_kernel and problem.prior.kernel_form:
        return update + multiplications / _KERNEL_RATE
    return update + multiplications / _AUTOGRAD_RATE + _SECONDS_FOR_AUTOGRAD


def seconds_for_an_epoch(problem: Problem, chains: int, batch_size: int) -> float:
    return max(1, problem.rows / batch_size) * seconds_for_a_step(problem, chains, batch_size)
