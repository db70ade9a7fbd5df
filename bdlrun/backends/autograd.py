"""The plain route, and the oracle of the others."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from bdlrun.backends.base import Route, agrees_on_batch
from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.compute.devices import float32_precision, precise, side_by_side
from bdlrun.compute.precision import in_bfloat16

ByRow = Callable[[Tensor, Tensor, Tensor], Tensor]


class Autograd(Route):
    """Works for any model on any device."""

    def __init__(self, problem: LogLikelihood, group_size: int, compiled: bool = False) -> None:
        self.problem, self.group_size, self.is_compiled = problem, group_size, compiled
        self._precision = problem.precision
        # vmap would make grouped convolutions of images, which cuDNN computes slowly.
        self._on_streams = problem.device.type == "cuda" and any(
            len(slot.shape) > 3 for slot in problem.network.slots
        )
        self._on_a_batch = self._compile() if compiled else self._by_row
        self._verified: dict[torch.Size, bool] = {}
        rows = torch.arange(len(problem.network.example), device=problem.device).expand(3, -1)
        if self._precision != "float32" and not self._agrees(
            f"precision={self._precision}", self._by_row, rows
        ):
            self._precision = "float32"
        self.description = "torch.compile" if compiled else "autograd"
        self.description += "" if self._precision == "float32" else f" in {self._precision}"

    def _by_row(self, theta: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        network = self.problem.network
        if self._precision == "bfloat16":
            with in_bfloat16(self.problem.device):
                outputs = network.run(network.whole, theta, inputs).float()
        else:
            outputs = network.run(network.whole, theta, inputs)
        return self.problem.likelihood.log_prob(outputs, targets)

    def _compile(self) -> ByRow:
        # All runs of a process share this function, and torch compiles one only so many times.
        torch.compiler.reset()
        return torch.compile(self._by_row, dynamic=False)

    def _differentiate(
        self, by_row: ByRow, theta: Tensor, inputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        products = (
            float32_precision(tf32_on_cuda=True) if self._precision == "tf32" else nullcontext()
        )
        with torch.enable_grad(), products:
            theta = theta.detach().requires_grad_()
            values = by_row(theta, inputs, targets)
            (gradient,) = torch.autograd.grad(values.sum(), theta)
        return precise(values.detach()).sum(-1), gradient

    def _by_group(
        self, members: int, compute: Callable[[slice], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        size = min(members, self.group_size)
        if size > 1 and not self.problem.network.can_batch:
            size = 1
        if size > 1 and self._on_streams:
            alone = [partial(compute, slice(member, member + 1)) for member in range(members)]
            groups = (alone[first : first + size] for first in range(0, members, size))
            results = [each for g in groups for each in side_by_side(self.problem.device, g)]
        elif size == members:
            return compute(slice(None))
        else:
            results = [compute(slice(first, first + size)) for first in range(0, members, size)]
        values, gradients = zip(*results, strict=True)
        return torch.cat(values), torch.cat(gradients)

    def on_batch(self, theta: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self._in_groups(None, theta, rows, targets)

    def _in_groups(
        self, by_row: ByRow | None, theta: Tensor, rows: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        def compute(group: slice) -> tuple[Tensor, Tensor]:
            chosen, inputs = (
                by_row or self._for_shape(rows[group]),
                self.problem.inputs[rows[group]],
            )
            return self._differentiate(chosen, theta[group], inputs, targets[group])

        return self._by_group(len(theta), compute)

    def _for_shape(self, rows: Tensor) -> ByRow:
        """Each shape is a graph of its own, which is compiled and checked when it is first met."""
        if self.is_compiled and rows.shape not in self._verified:
            self._verified[rows.shape] = self._agrees("torch.compile", self._on_a_batch, rows)
        return self._on_a_batch if self._verified.get(rows.shape) else self._by_row

    def _agrees(self, name: str, by_row: ByRow, rows: Tensor) -> bool:
        draws, route = self.problem.network.trial_draws(), partial(self._in_groups, by_row)
        trials = torch.cat([draws] * len(rows)).split(len(rows))[: -(-len(draws) // len(rows))]
        return all(
            agrees_on_batch(self.problem, name, route, theta, rows, self._precision)
            for theta in trials
        )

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
