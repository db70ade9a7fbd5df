"""Choosing the fastest route that can compute a problem."""

import torch

from bdlrun.backends.autograd import Autograd
from bdlrun.backends.base import Route, agrees_on_batch
from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.backends.recognition import KERNEL, recognise, recognise_convolutional

# Parameters, or values for one row. Our kernels rely on a network that fits in the CPU's cache.
_KERNEL_LIMIT = 200_000
# Saved activations, their gradients and workspace; and weights, anchor, moments, gradient, best.
_COPIES_OF_ACTIVATIONS, _COPIES_OF_PARAMETERS = 4, 8


def choose_route(problem: LogLikelihood, batch_size: int, group_size: int | None = None) -> Route:
    network = problem.network
    is_small = max(problem.size, network.row_cost.values) <= _KERNEL_LIMIT
    if problem.device.type == "cpu" and is_small and not problem.is_streamed:
        kernel = _kernel_for(problem, group_size)
        rows = torch.arange(len(network.example)).expand(len(theta := network.trial_draws()), -1)
        if kernel and agrees_on_batch(problem, KERNEL, kernel.on_batch, theta, rows):
            if problem.precision != "float32":
                network.declined[f"precision={problem.precision}"] = "the float32 kernel is faster"
            return kernel
    return Autograd(problem, group_size or _members_that_fit(problem, batch_size))


def _kernel_for(problem: LogLikelihood, group_size: int | None) -> Route | None:
    if mlp := recognise(problem.network, problem.likelihood):
        from bdlrun.backends.mlp import DenseGradients

        return DenseGradients(problem, mlp, group_size)
    if net := recognise_convolutional(problem.network, problem.likelihood):
        from bdlrun.backends.convolution import ConvolutionGradients

        return ConvolutionGradients(problem, net, group_size)
    return None


def _members_that_fit(problem: LogLikelihood, batch_size: int) -> int:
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
