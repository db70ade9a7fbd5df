"""The log-posterior's gradient: the likelihood, its factor N / n and the prior, in one place."""

from collections.abc import Callable, Sequence

from torch import Tensor

from bdlrun.bayes.problem import Problem
from bdlrun.bayes.replay import Replay
from bdlrun.bayes.routes.base import Route


class PosteriorGradients:
    """Every call is counted in the problem's `rows_seen`."""

    def __init__(self, problem: Problem, route: Route, population: int) -> None:
        self.problem, self.route, self._population = problem, route, population
        self.kernels = route.steps_under(problem.prior)
        self._leapfrog_steps = self.replayed(self._leapfrog_step)

    def __call__(
        self, theta: Tensor, rows: Tensor | None = None, *, beta: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """log prior + beta * N / n * log-likelihood, up to a constant, and its gradient.

        `rows` is `[members, n]`, or None for all the training rows.
        """
        log_likelihood, gradient = self.ascent(theta, rows, beta=beta)
        log_prior = self.problem.prior.log_density(theta)
        return beta * self._factor(rows) * log_likelihood + log_prior, gradient

    def ascent(
        self,
        theta: Tensor,
        rows: Tensor | None = None,
        *,
        beta: float = 1.0,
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
        if weight != 1:
            gradient.mul_(weight)
        problem.prior.add_gradient(gradient, theta, prior_weight, anchors)
        return log_likelihood, gradient

    def leapfrog(
        self,
        theta: Tensor,
        momentum: Tensor,
        step_size: Tensor,
        position_step: Tensor,
        steps: int,
        beta: float = 1.0,
    ) -> None:
        """Whole steps of the momentum and then of the position, in place, on all rows."""
        if self.kernels:
            self.problem.rows_seen += steps * len(theta) * self.problem.rows
            self.kernels.leapfrog([theta, momentum, step_size, position_step], steps, beta)
            return
        inputs = [step_size, position_step, theta.new_full((), beta)]
        self._leapfrog_steps([theta, momentum], inputs, steps)

    def microcanonical(self, chains: Sequence[Tensor], steps: int, limit: float) -> None:
        """Whole steps of MCLMC, where there are `kernels`."""
        assert self.kernels
        self.problem.rows_seen += steps * len(chains[0]) * self.problem.rows
        self.kernels.microcanonical(chains, limit)

    def _leapfrog_step(
        self,
        theta: Tensor,
        momentum: Tensor,
        step_size: Tensor,
        position_step: Tensor,
        beta: Tensor,
    ) -> None:
        gradient = self.route.on_all_rows(theta)[1].mul_(beta)
        self.problem.rows_seen += len(theta) * self.problem.rows
        self.problem.prior.add_gradient(gradient, theta, 1.0, None)
        momentum.addcmul_(step_size, gradient)
        theta.addcmul_(position_step, momentum)

    def replayed(self, step: Callable[..., object]) -> Replay:
        """A step that takes these gradients. A compiled route is a CUDA graph already."""
        return Replay(self.problem, step, wanted=not self.route.is_compiled)

    def _factor(self, rows: Tensor | None) -> float:
        return 1.0 if rows is None else self._population / rows.shape[1]
