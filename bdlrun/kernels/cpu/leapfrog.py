"""HMC's inner leapfrog steps for a small MLP, where Python between gradients costs too much."""

import numpy as np

from bdlrun.kernels.cpu.gradients import Workspace, add_full_gradients
from bdlrun.kernels.layout import Mlp
from bdlrun.kernels.simd.jit import kernel

# The name of the one `KernelForm` of a prior that it computes. The value is the precision.
PRIOR = "centred_gaussian"


@kernel
def leapfrog(
    mlp: Mlp,
    chains: tuple[np.ndarray, ...],
    precision: np.float32,
    steps: int,
    all_rows: tuple[np.ndarray, np.ndarray, int],
    scratch: tuple[Workspace, np.ndarray, np.ndarray],
) -> None:
    thetas, momenta, step_sizes, position_steps = chains
    inputs, targets, rows = all_rows
    work, log_likelihoods, gradients = scratch
    for c in range(len(thetas)):
        theta, momentum, position_step, gradient = (
            thetas[c],
            momenta[c],
            position_steps[c],
            gradients[0],
        )
        step_size = step_sizes[c, 0]
        for _ in range(steps):
            for i in range(len(theta)):
                gradient[i] = -precision * theta[i]
            add_full_gradients(
                mlp, thetas[c : c + 1], inputs, targets, rows, work, log_likelihoods, gradients
            )
            for i in range(len(theta)):
                momentum[i] += step_size * gradient[i]
                theta[i] += position_step[i] * momentum[i]
