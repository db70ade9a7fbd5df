"""HMC's inner leaps for a small MLP on the CPU, where Python between gradients costs too much."""

import numpy as np
from torch import Tensor

from bdlrun.bayes.dense.gradient_kernels import Workspace, add_full_gradients
from bdlrun.bayes.dense.gradients import DenseGradients
from bdlrun.bayes.dense.layout import Mlp
from bdlrun.simd.buffers import share_out
from bdlrun.simd.jit import kernel


def compiled_leaps(
    gradients: DenseGradients,
    theta: Tensor,
    momentum: Tensor,
    step_size: Tensor,
    stride: Tensor,
    precision: float,
    leaps: int,
) -> None:
    """What `hmc.plain_leaps` does, with whole trajectories shared out among the threads."""
    arrays = [each.numpy() for each in (theta, momentum, step_size, stride)]
    rows = gradients.all_rows

    def work(worker: int, chains: slice) -> None:
        own = tuple(each[chains] for each in arrays)
        scratch = gradients.workspaces[worker], np.zeros(1), np.empty_like(own[0][:1])
        _leap(gradients.mlp, own, np.float32(precision), leaps, rows, scratch)

    share_out(len(theta), len(gradients.workspaces), work)


@kernel
def _leap(
    mlp: Mlp,
    chains: tuple[np.ndarray, ...],
    precision: np.float32,
    leaps: int,
    all_rows: tuple[np.ndarray, np.ndarray, int],
    scratch: tuple[Workspace, np.ndarray, np.ndarray],
) -> None:
    thetas, momenta, step_sizes, strides = chains
    inputs, targets, rows = all_rows
    work, fits, gradients = scratch
    for c in range(len(thetas)):
        theta, momentum, stride, gradient = thetas[c], momenta[c], strides[c], gradients[0]
        step_size = step_sizes[c, 0]
        for _ in range(leaps):
            for i in range(len(theta)):
                gradient[i] = -precision * theta[i]
            add_full_gradients(mlp, thetas[c : c + 1], inputs, targets, rows, work, fits, gradients)
            for i in range(len(theta)):
                momentum[i] += step_size * gradient[i]
                theta[i] += stride[i] * momentum[i]
