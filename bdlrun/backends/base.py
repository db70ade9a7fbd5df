"""What every route to the log-likelihood's gradient offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.core.devices import precise
from bdlrun.core.network.own_pass import with_gradient
from bdlrun.core.precision import ROUNDING
from bdlrun.priors.density import PriorDensity


class StepKernels(ABC):
    """Whole steps of a method, in place, for one prior. `steps` have a step in front."""

    @abstractmethod
    def leapfrog(self, chains: Sequence[Tensor], steps: int, beta: float) -> None:
        """For theta, the momentum, and the steps of the momentum and of the position."""

    @abstractmethod
    def microcanonical(self, chains: Sequence[Tensor], limit: float) -> None:
        """For theta, the velocity, the log-likelihood, its gradient and that one's squares; the
        scale and the step; each step's noise, which its position replaces; and its two readings.
        """

    @abstractmethod
    def langevin(
        self, chains: Sequence[Tensor], steps: Sequence[Tensor], numbers: Sequence[float]
    ) -> None:
        """For theta, the momentum, the summed log-likelihood, the last gradient and the peak step;
        rows, targets, noise and shares of that peak; N / n, the friction and the temperature.
        """

    @abstractmethod
    def adam(
        self, chains: Sequence[Tensor], steps: Sequence[Tensor], numbers: Sequence[float]
    ) -> None:
        """For theta, the two moments, the summed log-likelihood and the anchors; rows, targets and
        learning rates; N / n, the two betas and the number of earlier steps.
        """


class Route(ABC):
    """Both gradients come after the summed log-likelihood, `[members]`."""

    group_size: int  # how many members are best computed together
    description: str
    has_own_threads = False
    # Whether a method's whole step is compiled with its gradients.
    fuses = False

    @abstractmethod
    def on_batch(self, theta: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each member on its own training rows: `rows` and `targets` are `[members, batch]`."""

    @abstractmethod
    def on_all_rows(self, theta: Tensor) -> tuple[Tensor, Tensor]: ...

    def compiled(self) -> "Route":
        """Its like for a call that is made many times, if torch's compiler can speed that up."""
        return self

    def steps_under(self, prior: PriorDensity) -> StepKernels | None:
        """If there are kernels that compute this prior."""
        return None


def agrees_on_batch(
    problem: LogLikelihood,
    name: str,
    on_batch: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
    theta: Tensor,
    rows: Tensor,
    precision: str = "float32",
) -> bool:
    """Whether a route gives the module's own log-likelihoods and gradients for these members."""
    network, targets = problem.network, problem.targets[rows]

    def log_likelihoods(at: Tensor) -> Tensor:
        members = zip(at.split(1), rows, strict=True)
        outputs = torch.cat([network.own_outputs(one, problem.inputs[own]) for one, own in members])
        return precise(problem.likelihood.log_prob(outputs, targets)).sum(-1)

    truth = with_gradient(log_likelihoods)
    return network.accepts(
        name, lambda at: on_batch(at, rows, targets), truth, theta, ROUNDING[precision]
    )
