"""How long gradients take on two ordinary cores.

It goes by counting, and not by the clock, so that every machine and device decides alike.
"""

from bdlrun.backends.recognition import recognise
from bdlrun.problem import Problem

# Forward multiplications in a second, with the backward pass included.
_KERNEL_RATE, _AUTOGRAD_RATE = 2e10, 1e10
_MULTIPLICATIONS_FOR_AN_ACTIVATION = 8
_SECONDS_FOR_A_PARAMETER, _SECONDS_FOR_AUTOGRAD = 1e-8, 1e-3


def seconds_for_a_step(problem: Problem, chains: int, rows: int | None = None) -> float:
    """Of so many chains at once, on so many rows or on all."""
    cost = problem.network.row_cost
    of_row = cost.multiplications + _MULTIPLICATIONS_FOR_AN_ACTIVATION * cost.values
    multiplications = chains * (rows or problem.rows) * of_row
    update = chains * problem.size * _SECONDS_FOR_A_PARAMETER
    if recognise(problem.network, problem.likelihood) and problem.prior.kernel_form:
        return update + multiplications / _KERNEL_RATE
    return update + multiplications / _AUTOGRAD_RATE + _SECONDS_FOR_AUTOGRAD


def seconds_for_an_epoch(problem: Problem, chains: int, batch_size: int) -> float:
    return max(1, problem.rows / batch_size) * seconds_for_a_step(problem, chains, batch_size)
