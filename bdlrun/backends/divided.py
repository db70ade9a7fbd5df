"""A gradient whose rows are divided among the processes of a job.

The first process runs the method, and so draws all the random numbers. For each gradient it sends
the weights to the others, each takes its share of the rows by its own fastest route, and the shares
are summed.
"""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count

import torch
from torch import Tensor, distributed

from bdlrun.backends import processes
from bdlrun.backends.base import Route
from bdlrun.backends.choice import choose_route
from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.core.devices import precise
from bdlrun.likelihoods.weighted import Weighted

_numbers = count()


@dataclass(frozen=True)
class Order:
    """All that a helper needs to make its share of a route, given the problem."""

    batch_size: int
    group_size: int | None
    precision: str
    row_weights: Tensor | None
    is_compiled: bool = False
    number: int = field(default_factory=_numbers.__next__)


class Share:
    """One process's part."""

    def __init__(self, problem: LogLikelihood, order: Order) -> None:
        self._whole, self._order = problem, order
        self.problem = self._of_rows(slice(None))
        self.on_batches = self._route(self.problem)

    def _of_rows(self, rows: slice) -> LogLikelihood:
        whole, weights = self._whole, self._order.row_weights
        targets = whole.likelihood.without_weights(whole.targets)[rows]
        likelihood = whole.likelihood.unweighted
        if weights is not None:
            likelihood = Weighted(likelihood, targets, weights[rows])
            targets = likelihood.targets
        own = replace(whole, likelihood=likelihood, inputs=whole.inputs[rows], targets=targets)
        return replace(own, precision=self._order.precision)

    def _route(self, problem: LogLikelihood) -> Route:
        route = choose_route(problem, self._order.batch_size, self._order.group_size)
        return route.compiled() if self._order.is_compiled else route

    @cached_property
    def _on_own_rows(self) -> Route:
        return self._route(self._of_rows(processes.share_of(self._whole.rows)))

    def summed(self, theta: Tensor, *batch: Tensor) -> tuple[Tensor, Tensor]:
        """Every process calls it. The first gives the arguments, and gets the sums."""
        with processes.talking():
            for each in (theta, *batch):
                distributed.broadcast(each, 0)
        own = [each[:, processes.share_of(each.shape[1])] for each in batch]
        if not own:
            found = self._on_own_rows.on_all_rows(theta)
        elif own[0].numel():
            found = self.on_batches.on_batch(theta, *own)
        else:
            found = precise(theta.new_zeros(len(theta))), torch.zeros_like(theta)
        # As one message, since each costs more than its length does.
        both = torch.column_stack([found[0], precise(found[1])])
        with processes.talking():
            distributed.reduce(both, 0)
        return both[:, 0], both[:, 1:].float()

    def help_with(self, members: int, batch_size: int) -> None:
        problem, shape = self.problem, (members, batch_size)
        rows = torch.empty(shape, dtype=torch.int64, device=problem.device)
        batch = rows, problem.targets.new_empty(*shape, *problem.targets.shape[1:])
        theta = torch.empty(members, problem.size, device=problem.device)
        self.summed(theta, *(batch if batch_size else ()))


class Divided(Route):
    """In the first process."""

    def __init__(self, problem: LogLikelihood, batch_size: int, group_size: int | None) -> None:
        weights = problem.row_weights.cpu() if isinstance(problem.likelihood, Weighted) else None
        self._problem = problem
        self._place(Order(batch_size, group_size, problem.precision, weights))

    def _place(self, order: Order) -> None:
        processes.send(order)
        self._order, self._share = order, Share(self._problem, order)
        own = self._share.on_batches
        self.group_size, self.has_own_threads = own.group_size, own.has_own_threads
        self.description = f"{own.description} in {self._problem.processes} processes"

    def compiled(self) -> "Divided":
        own = copy.copy(self)
        own._place(replace(self._order, is_compiled=True, number=next(_numbers)))
        return own

    def on_batch(self, theta: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        processes.call(self._order.number, *rows.shape)
        return self._share.summed(*(each.contiguous() for each in (theta, rows, targets)))

    def on_all_rows(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        processes.call(self._order.number, len(theta), 0)
        return self._share.summed(theta.contiguous())
