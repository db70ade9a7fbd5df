"""The plain route, and the oracle of the others."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from bdlrun.backends import compiling
from bdlrun.backends.base import Route, agrees_on_batch
from bdlrun.backends.compiling import Tensors
from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.core.devices import float32_precision, precise, side_by_side
from bdlrun.core.precision import in_bfloat16


class Autograd(Route):
    """Works for any model on any device."""

    def __init__(self, problem: LogLikelihood, group_size: int) -> None:
        self.problem, self.group_size, self._precision = problem, group_size, problem.precision
        # vmap would make grouped convolutions of images, which cuDNN computes slowly.
        self._on_streams = problem.device.type == "cuda" and any(
            len(slot.shape) > 3 for slot in problem.network.slots
        )
        self._piece: Callable[..., Tensors] = self._by_autograd
        if self._precision != "float32" and not self._agrees_in_its_precision():
            self._precision = "float32"
        self.description = "autograd"
        self.description += "" if self._precision == "float32" else f" in {self._precision}"

    def compiled(self) -> "Autograd":
        problem = self.problem
        if not problem.network.swaps_weights:
            problem.network.declined[compiling.NAME] = "the module's weights cannot be swapped"
        elif not compiling.has_a_compiler():
            problem.network.declined[compiling.NAME] = "no C++ compiler was found"
        if compiling.NAME in problem.network.declined:
            return self
        own = copy.copy(self)
        own._piece = compiling.Compiled(problem, self._by_autograd)
        own.description = self.description.replace("autograd", "compiled autograd")
        # A graph holds neither the switch to TF32 nor the reading of rows.
        own.fuses = self._precision == "float32" and not problem.is_streamed
        return own

    def _by_autograd(self, theta: Tensor, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        network, is_lower = self.problem.network, self._precision == "bfloat16"
        with torch.enable_grad():
            theta = theta.detach().requires_grad_()
            with in_bfloat16(self.problem.device) if is_lower else nullcontext():
                outputs = network.run(network.whole, theta, inputs).float()
            values = self.problem.likelihood.log_prob(outputs, targets)
            (gradient,) = torch.autograd.grad(values.sum(), theta)
        return precise(values.detach()).sum(-1), gradient

    def _differentiate(
        self, theta: Tensor, inputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        with float32_precision(tf32_on_cuda=True) if self._precision == "tf32" else nullcontext():
            log_likelihood, gradient = self._piece(theta, inputs, targets)
        return log_likelihood, gradient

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
        def compute(group: slice) -> tuple[Tensor, Tensor]:
            inputs = self.problem.inputs[rows[group]]
            return self._differentiate(theta[group], inputs, targets[group])

        return self._by_group(len(theta), compute)

    def _agrees_in_its_precision(self) -> bool:
        problem, name = self.problem, f"precision={self._precision}"
        theta = problem.network.trial_draws()
        rows = torch.arange(len(problem.network.example), device=problem.device)
        rows = rows.expand(len(theta), -1)
        return agrees_on_batch(problem, name, self.on_batch, theta, rows, self._precision)

    def on_all_rows(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        def compute(group: slice) -> tuple[Tensor, Tensor]:
            members = theta[group]
            total, gradient = precise(members.new_zeros(len(members))), torch.zeros_like(members)
            size = self.problem.network.rows_at_once(len(members))
            chunks = self.problem.inputs.split(size), self.problem.targets.split(size)
            for inputs, targets in zip(*chunks, strict=True):
                chunk = self._differentiate(members, inputs[None], targets)
                total += chunk[0]
                gradient += chunk[1]
            return total, gradient

        return self._by_group(len(theta), compute)
