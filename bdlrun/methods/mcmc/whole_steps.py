"""Old names, until the pilot chains and the references use the new ones."""

from typing import Any

from bdlrun.methods.mcmc.hmc_transition import Integrator, PhasePoint, Transition
from bdlrun.methods.mcmc.mclmc import Chains  # noqa: F401


class RepeatedLeapfrog:
    def __init__(self, gradients: Any, _: Any) -> None:
        self._steps = Transition(gradients).leapfrog_steps

    def __call__(self, theta: Any, p: Any, eps: Any, M_inv: Any, beta: float, times: int) -> Any:
        integrator = Integrator(eps, M_inv, eps.new_full((), beta))
        return self._steps(PhasePoint(theta, p), None, integrator, times)[0]
