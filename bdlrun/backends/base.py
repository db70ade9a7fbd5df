"""What every route to the log-likelihood's gradient offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bdlrun.backends.compiling import Compiler
from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.core.devices import ROUNDING, precise
from bdlrun.core.network.own_pass import with_gradient
from bdlrun.priors.density import PriorDensity


class Route(ABC):
    """A way to compute each member's summed log-likelihood, `[members]`, and its gradient."""

    # How many members are best computed together.
    group_size: int
    description: str
    # The precision that the network's passes really have. A route may decline the problem's.
    precision = "float32"
    # Whether it runs on threads of its own, with which torch's would compete for the cores.
    has_own_threads = False
    # These may compile a method's whole step together with its gradient.
    compilers_of_steps: tuple[Compiler, ...] = ()

    @abstractmethod
    def on_batch(self, theta: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each member gets its own training rows: `rows` and `targets` are `[members, batch]`."""

    @abstractmethod
    def on_all_rows(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Each member gets all the training rows."""

    def compiled(self, compilers: tuple[Compiler, ...]) -> "Route":
        """This route through these compilers, or the route itself if they cannot speed it up."""
        return self

    def steps_under(self, prior: PriorDensity, population: int) -> Any:
        """Gives the `mlp.StepKernels` for whole steps under this prior, or None if it has none."""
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
        outputs = torch.cat(
            [
                network.own_outputs(member, problem.inputs[batch])
                for member, batch in zip(at.split(1), rows, strict=True)
            ]
        )
        return precise(problem.likelihood.log_prob(outputs, targets)).sum(-1)

    truth = with_gradient(log_likelihoods)
    return network.accepts(
        name, lambda at: on_batch(at, rows, targets), truth, theta, ROUNDING[precision]
    )
