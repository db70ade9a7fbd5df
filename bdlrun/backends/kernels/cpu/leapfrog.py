"""HMC's leapfrog steps for a small MLP. `methods/mcmc/hmc_transition.py` has the same in torch."""

import numpy as np

from bdlrun.backends.kernels.cpu import priors
from bdlrun.backends.kernels.cpu.gradients import Workspace, add_full_gradients
from bdlrun.backends.kernels.simd.jit import kernel
from bdlrun.core.kernel_layout import Mlp


@kernel
def leapfrog(
    mlp: Mlp,
    chains: tuple[np.ndarray, ...],
    prior: priors.KernelPrior,
    steps: int,
    beta: np.float32,
    all_rows: tuple[np.ndarray, np.ndarray, int],
    scratch: tuple[Workspace, np.ndarray, np.ndarray],
) -> None:
    """Takes the steps in place. `beta` is the likelihood's power."""
    thetas, momenta, step_sizes, position_steps = chains
    inputs, targets, rows = all_rows
    work, log_likelihoods, gradients = scratch
    for c in range(len(thetas)):
        theta, momentum, position_step = thetas[c], momenta[c], position_steps[c]
        gradient = gradients[0]
        # The kernel adds the likelihood's gradient unscaled, so beta is taken out of the whole sum.
        step_size = step_sizes[c, 0] * beta
        for _ in range(steps):
            priors.set_gradient(prior, theta, gradient)
            if beta != 1:
                for i in range(len(theta)):
                    gradient[i] /= beta
            add_full_gradients(
                mlp, thetas[c : c + 1], inputs, targets, rows, work, log_likelihoods, gradients
            )
            for i in range(len(theta)):
                momentum[i] += step_size * gradient[i]
                theta[i] += position_step[i] * momentum[i]
