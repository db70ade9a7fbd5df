"""The plain route, and the oracle of the others."""

from collections.abc import Callable

import torch
from torch import Tensor

from bdlrun.bayes.problem import Problem
from bdlrun.bayes.routes.base import Route
from bdlrun.support.devices import precise


class Autograd(Route):
    """Works for any model on any device."""

    def __init__(self, problem: Problem, group_size: int, compiled: bool = False) -> None:
        self.problem = problem
        self.group_size = group_size
        self.description = "torch.compile" if compiled else "autograd"
        self._on_a_batch = self._compile() if compiled else self._by_row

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
        size = self.group_size if self.problem.network.can_batch else 1
        if members <= size:
            return compute(slice(None))
        results = [compute(slice(first, first + size)) for first in range(0, members, size)]
        values, gradients = zip(*results, strict=True)
        return torch.cat(values), torch.cat(gradients)

    def on_batch(self, theta: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        def compute(group: slice) -> tuple[Tensor, Tensor]:
            inputs = self.problem.inputs[rows[group]]
            total, gradient = self._differentiate(
                self._on_a_batch, theta[group], inputs, targets[group]
            )
            # A CUDA graph reuses its output's memory at the next call.
            return total, gradient if self._on_a_batch == self._by_row else gradient.clone()

        return self._by_group(len(theta), compute)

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
