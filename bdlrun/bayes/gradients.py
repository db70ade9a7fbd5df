"""The log-likelihood and its gradient for a batch of members, by the fastest way there is."""

import logging
import os
import shutil
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from bdlrun.bayes.dense.layout import recognise, recognise_convolutional
from bdlrun.bayes.problem import Problem
from bdlrun.devices import precise

log = logging.getLogger(__name__)

# Parameters, or values for one row. Our kernels rely on a network that fits in the CPU's cache.
_KERNEL_LIMIT = 200_000
# Saved activations, their gradients and workspace; and weights, anchor, moments, gradient, best.
_COPIES_OF_ACTIVATIONS, _COPIES_OF_PARAMETERS = 4, 8


class Gradients(Protocol):
    """Both methods return the summed log-likelihood `[members]` and its gradient."""

    group_size: int  # how many members are best computed together
    description: str
    has_own_threads: bool

    def on_batch(self, theta: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each member on its own training rows: `rows` and `targets` are `[members, batch]`."""

    def on_all_rows(self, theta: Tensor) -> tuple[Tensor, Tensor]: ...


class Autograd:
    """Works for any model on any device."""

    has_own_threads = False

    def __init__(self, problem: Problem, group_size: int, compiled: bool = False) -> None:
        self.problem = problem
        self.group_size = group_size
        self.description = "torch.compile" if compiled else "autograd"
        self._batch_fit = self._compile() if compiled else self._fit

    def _fit(self, theta: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        network = self.problem.network
        outputs = network.run(network.whole, theta, inputs)
        return self.problem.likelihood.log_prob(outputs, targets)

    def _compile(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        # All runs of a process share this function, and torch compiles one only so many times.
        torch.compiler.reset()
        on_cuda = self.problem.device.type == "cuda"
        return torch.compile(self._fit, dynamic=False, mode="reduce-overhead" if on_cuda else None)

    def _differentiate(
        self, fit: Callable[..., Tensor], theta: Tensor, inputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            theta = theta.detach().requires_grad_()
            row_fits = fit(theta, inputs, targets)
            (gradient,) = torch.autograd.grad(row_fits.sum(), theta)
        return precise(row_fits.detach()).sum(-1), gradient

    def _by_group(
        self, members: int, compute: Callable[[slice], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        size = self.group_size if self.problem.network.can_batch else 1
        if members <= size:
            return compute(slice(None))
        results = [compute(slice(first, first + size)) for first in range(0, members, size)]
        return torch.cat([fit for fit, _ in results]), torch.cat([grad for _, grad in results])

    def on_batch(self, theta: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        def compute(group: slice) -> tuple[Tensor, Tensor]:
            inputs = self.problem.inputs[rows[group]]
            fit, gradient = self._differentiate(
                self._batch_fit, theta[group], inputs, targets[group]
            )
            # A CUDA graph reuses its output's memory at the next call.
            return fit, gradient if self._batch_fit == self._fit else gradient.clone()

        return self._by_group(len(theta), compute)

    def on_all_rows(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        def compute(group: slice) -> tuple[Tensor, Tensor]:
            members = theta[group]
            fit, gradient = precise(members.new_zeros(len(members))), torch.zeros_like(members)
            size = self.problem.network.rows_at_once(len(members))
            chunks = self.problem.inputs.split(size), self.problem.targets.split(size)
            for inputs, targets in zip(*chunks, strict=True):
                chunk = self._differentiate(self._fit, members, inputs[None], targets)
                fit += chunk[0]
                gradient += chunk[1]
            return fit, gradient

        return self._by_group(len(theta), compute)


def choose_gradients(
    problem: Problem, batch_size: int, group_size: int | None = None, compiled: bool = False
) -> Gradients:
    network = problem.network
    if problem.device.type == "cpu" and max(problem.size, network.row_cost.values) <= _KERNEL_LIMIT:
        if mlp := recognise(network, problem.likelihood):
            from bdlrun.bayes.dense.gradients import DenseGradients

            return DenseGradients(problem, mlp, group_size)
        if net := recognise_convolutional(network, problem.likelihood):
            from bdlrun.bayes.dense.convolution_gradients import ConvolutionGradients

            return ConvolutionGradients(problem, net, group_size)
    if compiled and (obstacle := _obstacle_to_compiling(problem.device)):
        log.warning("%s, so the model runs eagerly, without torch.compile.", obstacle)
        compiled = False
    return Autograd(problem, group_size or _members_that_fit(problem, batch_size), compiled)


def _obstacle_to_compiling(device: torch.device) -> str | None:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++", "cl"]
    if not any(shutil.which(name) for name in names):
        return "No C++ compiler was found"
    try:
        torch.compile(lambda x: x * x + 1)(torch.ones(2, device=device))
    except RuntimeError as error:  # such as for want of Python's headers, or of triton
        return f"A trial compilation failed ({str(error).strip().splitlines()[0]})"
    return None


def _members_that_fit(problem: Problem, batch_size: int) -> int:
    if not problem.network.batches_well:
        return 1
    activations = batch_size * problem.network.row_cost.values
    each = 4 * (_COPIES_OF_ACTIVATIONS * activations + _COPIES_OF_PARAMETERS * problem.size)
    # From the total, not from what is free, so that the same machine always groups alike.
    if problem.device.type == "cuda":
        budget = torch.cuda.get_device_properties(problem.device).total_memory // 2
    else:
        budget = 2**27 if problem.device.type == "cpu" else 2**31
    return max(1, budget // each)
