"""What every route to the log-likelihood's gradient offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from bdlrun.kernels.layout import KernelForm

# Takes theta, momentum, their steps for each chain, and a number of steps. Works in place.
Leapfrog = Callable[[Tensor, Tensor, Tensor, Tensor, int], None]


class Route(ABC):
    """Both gradients come after the summed log-likelihood, `[members]`."""

    group_size: int  # how many members are best computed together
    description: str
    has_own_threads = False

    @abstractmethod
    def on_batch(self, theta: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each member on its own training rows: `rows` and `targets` are `[members, batch]`."""

    @abstractmethod
    def on_all_rows(self, theta: Tensor) -> tuple[Tensor, Tensor]: ...

    def leapfrog_under(self, prior: KernelForm) -> Leapfrog | None:
        """A kernel for whole trajectories, if there is one that computes this prior."""
        return None
