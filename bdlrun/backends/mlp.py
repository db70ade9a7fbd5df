"""Gradients of a small MLP on the CPU, where autograd would spend most of its time on overhead."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bdlrun.backends.base import Route, StepKernels
from bdlrun.backends.kernels.cpu import gradients as kernels
from bdlrun.backends.kernels.cpu import leapfrog, microcanonical, minibatches
from bdlrun.backends.kernels.cpu.gradients import CHUNK, CHUNK_STRIDE, Workspace
from bdlrun.backends.kernels.cpu.priors import KernelPrior
from bdlrun.backends.kernels.simd.buffers import aligned_zeros, share_out
from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.core.kernel_layout import PRIORS, Mlp
from bdlrun.priors.density import PriorDensity

# Fewer multiplications than this are done before another thread has woken up.
_WORK_PER_THREAD = 2_000_000
_PARAMETERS_PER_GROUP = 1_000_000


class DenseGradients(Route):
    description = "compiled MLP kernel"
    has_own_threads = True

    def __init__(self, problem: LogLikelihood, mlp: Mlp, group_size: int | None = None) -> None:
        self.group_size = group_size or max(1, _PARAMETERS_PER_GROUP // problem.size)
        self.mlp = mlp
        self.table, self.weights = problem.table.numpy(), problem.row_weights.numpy()
        self._without_weights = problem.likelihood.without_weights
        self._targets = self.plain(problem.targets).numpy()
        self.workspaces = [
            Workspace.for_rows(mlp, CHUNK_STRIDE) for _ in range(torch.get_num_threads())
        ]

    def plain(self, targets: Tensor) -> Tensor:
        """As the kernels take them: `[..., targets]`, without the rows' weights."""
        values = self._without_weights(targets).float().contiguous()
        return values[..., None] if self.mlp.targets == 1 else values

    @cached_property
    def all_rows(self) -> tuple[np.ndarray, np.ndarray, int]:
        """The inputs and the weighted targets in chunks, and the number of rows."""
        starts = range(0, len(self.table), CHUNK)
        inputs = aligned_zeros(len(starts), self.table.shape[1], CHUNK_STRIDE)
        targets = aligned_zeros(len(starts), self.mlp.targets + 1, CHUNK_STRIDE)
        for chunk, start in enumerate(starts):
            rows = self.table[start : start + CHUNK]
            inputs[chunk, :, : len(rows)] = rows.T
            targets[chunk, :-1, : len(rows)] = self._targets[start : start + CHUNK].T
            targets[chunk, -1, : len(rows)] = self.weights[start : start + CHUNK]
        return inputs, targets, len(self.table)

    def on_all_rows(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        data = self.all_rows
        return self._run(kernels.add_full_gradients, theta, len(self.table), lambda _: data)

    def on_batch(self, theta: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        indices, values = rows.contiguous().numpy(), self.plain(targets).numpy()
        return self._run(
            kernels.add_batch_gradients,
            theta,
            indices.shape[1],
            lambda members: (self.table, self.weights, indices[members], values[members]),
        )

    def steps_under(self, prior: PriorDensity) -> StepKernels | None:
        if (form := prior.kernel_form) is None or form.name not in PRIORS:
            return None
        numbers = np.float32(form.value), np.float32(form.df)
        arrays = prior.mean.numpy(), prior.variances().rsqrt().numpy()
        return _DenseSteps(self, KernelPrior(PRIORS[form.name], *numbers, *arrays))

    def _run(
        self, add: Callable[..., None], theta: Tensor, rows: int, data_of: Callable[[slice], tuple]
    ) -> tuple[Tensor, Tensor]:
        thetas = theta.contiguous().numpy()
        log_likelihoods, gradients = np.zeros(len(thetas)), np.zeros_like(thetas)

        def work(worker: int, members: slice) -> None:
            results = (self.workspaces[worker], log_likelihoods[members], gradients[members])
            add(self.mlp, thetas[members], *data_of(members), *results)

        workers = min(len(self.workspaces), max(1, thetas.size * rows // _WORK_PER_THREAD))
        share_out(len(thetas), workers, work)
        return torch.from_numpy(log_likelihoods), torch.from_numpy(gradients)


@dataclass
class _DenseSteps(StepKernels):
    route: DenseGradients
    prior: KernelPrior

    def leapfrog(self, chains: Sequence[Tensor], steps: int, beta: float) -> None:
        self._run(leapfrog.leapfrog, chains, steps, np.float32(beta), self.route.all_rows)

    def microcanonical(self, chains: Sequence[Tensor], limit: float) -> None:
        self._run(microcanonical.advance, chains, limit, self.route.all_rows)

    def langevin(
        self, chains: Sequence[Tensor], steps: Sequence[Tensor], numbers: Sequence[float]
    ) -> None:
        rows, targets, noise, shares = steps
        chains = *chains, *self._by_chain(rows, targets), noise.transpose(0, 1).contiguous()
        self._on_batches(minibatches.langevin, chains, shares, tuple(map(np.float32, numbers)))

    def adam(
        self, chains: Sequence[Tensor], steps: Sequence[Tensor], numbers: Sequence[float]
    ) -> None:
        rows, targets, rates = steps
        chains = *chains, *self._by_chain(rows, targets)
        self._on_batches(minibatches.adam, chains, rates, tuple(map(float, numbers)))

    def _by_chain(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return rows.transpose(0, 1).contiguous(), self.route.plain(targets.transpose(0, 1))

    def _on_batches(
        self, kernel: Callable[..., None], chains: Sequence[Tensor], by_step: Tensor, numbers: tuple
    ) -> None:
        self._run(kernel, chains, by_step.numpy(), numbers, (self.route.table, self.route.weights))

    def _run(self, kernel: Callable[..., None], chains: Sequence[Tensor], *shared: object) -> None:
        route, arrays = self.route, [each.numpy() for each in chains]

        def work(worker: int, some: slice) -> None:
            room = np.empty((3, arrays[0].shape[1]), np.float32)
            scratch = route.workspaces[worker], np.zeros(1), room
            kernel(route.mlp, tuple(a[some] for a in arrays), self.prior, *shared, scratch)

        share_out(len(chains[0]), len(route.workspaces), work)
