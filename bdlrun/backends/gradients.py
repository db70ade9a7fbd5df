"""The log-posterior's gradient: the likelihood, its factor N / n and the prior, in one place."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from bdlrun.backends.base import Route
from bdlrun.backends.compiling import Compiled, Tensors, compiling_pays
from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.priors.density import PriorDensity


@dataclass
class Point:
    """The positions of all chains, with the log-posterior and its gradient there."""

    theta: Tensor
    log_density: Tensor
    gradient: Tensor

    def where(self, chosen: Tensor, other: "Point") -> "Point":
        """This one for the `chosen` chains, and the `other` for the rest."""
        return Point(
            self.theta.where(chosen[:, None], other.theta),
            self.log_density.where(chosen, other.log_density),
            self.gradient.where(chosen[:, None], other.gradient),
        )


class PosteriorGradients:
    """A batch of n rows stands for a `population` of N. Each call counts in `rows_seen`."""

    def __init__(
        self, problem: LogLikelihood, prior: PriorDensity, route: Route, population: int
    ) -> None:
        self.problem, self.prior, self.route, self._population = problem, prior, route, population
        self.kernels = route.steps_under(prior)

    def repeated(self, calls: int, rows: int, wish: bool | None = None) -> "PosteriorGradients":
        """For so many calls of one shape, on so many rows in all: compiled, where that pays."""
        pays = compiling_pays(self.problem, calls, rows) if wish is None else wish
        if not pays or (route := self.route.compiled()) is self.route:
            return self
        return PosteriorGradients(self.problem, self.prior, route, self._population)

    def fused(self, step: Callable[..., Tensors]) -> Callable[..., Tensors]:
        """A step that takes one of these gradients, compiled with it where they are."""
        return Compiled(self.problem, step) if self.route.fuses else step

    def __call__(
        self, theta: Tensor, rows: Tensor | None = None, *, beta: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """log prior + beta * N / n * log-likelihood, up to a constant, and its gradient.

        `rows` is `[members, n]`, or None for all the training rows.
        """
        log_likelihood, gradient = self.with_likelihood(theta, rows, beta=beta)
        return beta * self._factor(rows) * log_likelihood + self.prior.log_density(theta), gradient

    def with_likelihood(
        self,
        theta: Tensor,
        rows: Tensor | None = None,
        *,
        beta: float | Tensor = 1.0,
        targets: Tensor | None = None,
        anchors: Tensor | None = None,
        per_batch: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The rows' own log-likelihood, and the same gradient. It spares the prior's density.

        `targets` replace those of `rows`, and `anchors` the prior's mean. With `per_batch`, the
        gradient is divided by N / n.
        """
        problem, factor = self.problem, self._factor(rows)
        if rows is None:
            log_likelihood, gradient = self.route.on_all_rows(theta)
        else:
            targets = problem.targets[rows] if targets is None else targets
            log_likelihood, gradient = self.route.on_batch(theta, rows, targets)
        problem.rows_seen += len(theta) * problem.rows if rows is None else rows.numel()
        weight, prior_weight = (beta, 1 / factor) if per_batch else (beta * factor, 1.0)
        if isinstance(weight, Tensor) or weight != 1:
            gradient.mul_(weight)
        self.prior.add_gradient(gradient, theta, prior_weight, anchors)
        return log_likelihood, gradient

    def _factor(self, rows: Tensor | None) -> float:
        return 1.0 if rows is None else self._population / rows.shape[1]
