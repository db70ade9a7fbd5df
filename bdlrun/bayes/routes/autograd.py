"""The plain route, and the oracle of the others."""

from collections.abc import Callable

import torch
from torch import Tensor

from bdlrun.bayes.problem import Problem
from bdlrun.bayes.routes.base import Route, agrees_on_batch
from bdlrun.support.devices import precise


class Autograd(Route):
    """Works for any model on any device."""

    def __init__(self, problem: Problem, group_size: int, compiled: bool = False) -> None:
        self.problem = problem
        self.group_size = group_size
        self.description = "torch.compile" if compiled else "autograd"
        self._compiled = self._compile() if compiled else None
        self._verified: dict[torch.Size, bool] = {}

    def _by_row(self, theta: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        network = self.problem.network
        outputs = network.run(network.whole, theta, inputs)
        return self.problem.likelihood.log_prob(outputs, targets)

    def _compile(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        # All runs of a process share this function, and torch compiles one only so many times.
        torch.compiler.reset()
        on_cuda = self.problem.device.type == "cuda"
        return torch.compile(
            self._by_row, dynamic=False, mode="reduce-overhead" if on_cuda else None
        )

    def _differentiate(
        self, by_row: Callable[..., Tensor], theta: Tensor, inputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            theta = theta.detach().requires_grad_()
            values = by_row(theta, inputs, targets)
            (gradient,) = torch.autograd.grad(values.sum(), theta)
        return precise(values.detach()).sum(-1), gradient

    def _by_group(
        self, members: int, compute: Callable[[slice], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        size = (
            self.group_size
            if min(members, self.group_size) > 1 and self.problem.network.can_batch
            else 1
        )
        if members <= size:
            return compute(slice(None))
        results = [compute(slice(first, first + size)) for first in range(0, members, size)]
        values, gradients = zip(*results, strict=True)
        return torch.cat(values), torch.cat(gradients)

    def on_batch(self, theta: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        def compute(group: slice) -> tuple[Tensor, Tensor]:
            if self._compiled and self._is_verified(rows[group]):
                return self._on_compiled(theta[group], rows[group], targets[group])
            inputs = self.problem.inputs[rows[group]]
            return self._differentiate(self._by_row, theta[group], inputs, targets[group])

        return self._by_group(len(theta), compute)

    def _on_compiled(self, theta: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        assert self._compiled is not None
        inputs = self.problem.inputs[rows]
        total, gradient = self._differentiate(self._compiled, theta, inputs, targets)
        return total, gradient.clone()  # a CUDA graph reuses its output's memory at the next call

    def _is_verified(self, rows: Tensor) -> bool:
        """Each shape is a graph of its own, which is compiled and checked when it is first met."""
        if rows.shape not in self._verified:
            draws = self.problem.network.trial_draws()
            trials = torch.cat([draws] * len(rows)).split(len(rows))[: -(-len(draws) // len(rows))]
            self._verified[rows.shape] = all(
                agrees_on_batch(self.problem, "torch.compile", self._on_compiled, theta, rows)
                for theta in trials
            )
        return self._verified[rows.shape]

    def on_all_rows(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        def compute(group: slice) -> tuple[Tensor, Tensor]:
            members = theta[group]
            total, gradient = precise(members.new_zeros(len(members))), torch.zeros_like(members)
            size = self.problem.network.rows_at_once(len(members))
            chunks = self.problem.inputs.split(size), self.problem.targets.split(size)
            for inputs, targets in zip(*chunks, strict=True):
                chunk = self._differentiate(self._by_row, members, inputs[None], targets)
                total += chunk[0]
                gradient += chunk[1]
            return total, gradient

        return self._by_group(len(theta), compute)
