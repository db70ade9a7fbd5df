"""The plain route to a gradient, which the tests compare all others with."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from bdlrun.backends.base import Route, agrees_on_batch
from bdlrun.backends.compiling import ONNX, Compiled, Compiler, usable
from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.backends.verification import Tensors
from bdlrun.core.devices import float32_precision, in_bfloat16, precise, side_by_side
from bdlrun.core.network.stages import with_channels_last


class Autograd(Route):
    """Torch's own differentiation, which works for any model on any device."""

    def __init__(self, problem: LogLikelihood, group_size: int) -> None:
        self.problem, self.group_size, self.precision = problem, group_size, problem.precision
        # On a GPU, each member of a convolutional network gets a stream of its own. vmap would
        # make grouped convolutions, which cuDNN computes slowly.
        self._on_streams = problem.device.type == "cuda" and any(
            len(slot.shape) > 3 for slot in problem.network.slots
        )
        self._on_chunk: Callable[..., Tensors] = self._by_autograd
        self._on_all_rows: Compiled | None = None
        if self.precision != "float32" and not self._agrees_in_its_precision():
            self.precision = "float32"
        self.description = "autograd"
        self.description += "" if self.precision == "float32" else f" in {self.precision}"

    def compiled(self, compilers: tuple[Compiler, ...]) -> "Autograd":
        problem = self.problem
        if not (compilers := usable(compilers, problem)):
            return self
        route = copy.copy(self)
        route._on_chunk = Compiled(problem, compilers, "chunks of rows", self._by_autograd)
        route.description = self.description.replace("autograd", "compiled autograd")
        # A compiled step can hold neither the switch to TF32 nor the reading of streamed rows.
        if self.precision == "float32" and not problem.is_streamed:
            route.compilers_of_steps = compilers
            if compilers[0] == ONNX:
                # With the rows as constants, what depends only on them is computed once.
                route._on_all_rows = Compiled(problem, [ONNX], "all rows", route._chunk_by_chunk)
        return route

    def _by_autograd(self, theta: Tensor, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        network, is_bfloat16 = self.problem.network, self.precision == "bfloat16"
        if self.precision != "float32" and network.takes_channels_last and not inputs.is_cpu:
            inputs = with_channels_last(inputs)  # Tensor cores convolve in this layout.
        with torch.enable_grad():
            theta = theta.detach().requires_grad_()
            with in_bfloat16(self.problem.device) if is_bfloat16 else nullcontext():
                outputs = network.run(network.whole, theta, inputs).float()
            values = self.problem.likelihood.log_prob(outputs, targets)
            (gradient,) = torch.autograd.grad(values.sum(), theta)
        return precise(values.detach()).sum(-1), gradient

    def _differentiate(
        self, theta: Tensor, inputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        with float32_precision(tf32_on_cuda=True) if self.precision == "tf32" else nullcontext():
            log_likelihood, gradient = self._on_chunk(theta, inputs, targets)
        return log_likelihood, gradient

    def _by_group(
        self, members: int, compute: Callable[[slice], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        """Calls `compute` for each group of members, and joins the results."""
        size = min(members, self.group_size)
        if size > 1 and not self.problem.network.can_batch:
            size = 1
        if size > 1 and self._on_streams:
            tasks = [partial(compute, slice(member, member + 1)) for member in range(members)]
            results = []
            for first in range(0, members, size):
                results += side_by_side(self.problem.device, tasks[first : first + size])
        elif size == members:
            return compute(slice(None))
        else:
            results = [compute(slice(first, first + size)) for first in range(0, members, size)]
        values, gradients = zip(*results, strict=True)
        return torch.cat(values), torch.cat(gradients)

    def on_batch(self, theta: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        def compute(group: slice) -> tuple[Tensor, Tensor]:
            inputs = self.problem.inputs[rows[group]]
            return self._differentiate(theta[group], inputs, targets[group])

        return self._by_group(len(theta), compute)

    def _agrees_in_its_precision(self) -> bool:
        problem, name = self.problem, f"precision={self.precision}"
        theta = problem.network.trial_draws()
        rows = torch.arange(len(problem.network.example), device=problem.device)
        rows = rows.expand(len(theta), -1)
        return agrees_on_batch(problem, name, self.on_batch, theta, rows, self.precision)

    def on_all_rows(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        log_likelihood, gradient = (self._on_all_rows or self._chunk_by_chunk)(theta)
        return log_likelihood, gradient

    def _chunk_by_chunk(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        def compute(group: slice) -> tuple[Tensor, Tensor]:
            members = theta[group]
            total, gradient = precise(members.new_zeros(len(members))), torch.zeros_like(members)
            size = self.problem.network.rows_at_once(len(members))
            chunks = self.problem.inputs.split(size), self.problem.targets.split(size)
            for inputs, targets in zip(*chunks, strict=True):
                chunk_total, chunk_gradient = self._differentiate(members, inputs[None], targets)
                total += chunk_total
                gradient += chunk_gradient
            return total, gradient

        return self._by_group(len(theta), compute)
