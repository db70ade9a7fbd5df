"""One posterior, shared by all methods."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from bdlrun.backends.choice import choose_route
from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.compute.randomness import derive
from bdlrun.core.gradients import PosteriorGradients
from bdlrun.core.rows import Rows
from bdlrun.errors import UsageError
from bdlrun.likelihoods import Likelihood
from bdlrun.network.flat import CHECKED_ROWS, FlatNetwork
from bdlrun.priors import Prior
from bdlrun.priors.density import PriorDensity, density_on


@dataclass(kw_only=True)
class Problem(LogLikelihood):
    """The likelihood of the training rows, times the prior."""

    prior: PriorDensity
    source: Rows
    # Where the chains start, if they go on from an earlier posterior.
    starts: Tensor | None = None

    @classmethod
    def build(
        cls,
        rows: Rows,
        module: nn.Module,
        prior: Prior,
        likelihood: Likelihood,
        device: torch.device,
        kept: Collection[str] = (),
        other_rows: int = 0,
    ) -> "Problem":
        """The parameters named in `kept` start from the module's own values.

        The features of so many `other_rows` must fit in memory beside those of the training rows.
        """
        example = torch.from_numpy(rows.scaled(rows.inputs[:CHECKED_ROWS])).to(device)
        held = len(rows.inputs) + other_rows
        network = FlatNetwork(module, example, kept, held, likelihood.shared_noises)
        targets = torch.tensor(rows.targets, device="cpu")
        return cls(
            network=network,
            likelihood=likelihood,
            inputs=network.features(rows.inputs, rows.scaled),
            targets=(targets.float() if targets.is_floating_point() else targets).to(device),
            prior=density_on(network, prior),
            source=rows,
        )

    @property
    def is_started(self) -> bool:
        """Whether the chains start from weights that the user gave."""
        return self.starts is not None or bool(self.network.kept)

    def initial(self, seed: int, chains: Iterable[int]) -> Tensor:
        """Where these chains or members start."""
        if self.starts is not None:
            return self.starts[[chain % len(self.starts) for chain in chains]]
        starts = [self.network.initial(derive(seed, "initial", chain)) for chain in chains]
        return torch.stack(starts).to(self.device)

    def from_prior(self, seed: int, purpose: str, chains: Iterable[int]) -> Tensor:
        draws = [self.prior.sample(derive(seed, purpose, chain)) for chain in chains]
        return torch.stack(draws).to(self.device)

    def log_posterior(self, theta: Tensor) -> Tensor:
        """On all training rows, up to a constant. Autograd can differentiate it."""
        return self.log_likelihood(theta, self.inputs, self.targets) + self.prior.log_density(theta)

    def value_and_gradient(
        self, theta: Tensor, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The log-posterior, up to a constant, and its gradient, by the fastest route.

        Args:
            theta: `[chains, size]`.
            rows: The numbers of a batch of n training rows: `[n]` for all chains, or `[chains, n]`.
                Their log-likelihood is multiplied by N / n. None is all N rows.

        Returns:
            The values, `[chains]` in float64, and the gradients, `[chains, size]`.
        """
        if theta.ndim != 2 or theta.shape[1] != self.size:
            raise UsageError(
                f"theta has the shape {list(theta.shape)}. Give it as [chains, {self.size}]."
            )
        if rows is not None:
            # The kernels check no bounds, and this lookup does.
            numbers = self._row_numbers[torch.as_tensor(rows, device=self.device)]
            rows = numbers.expand(len(theta), -1)
        return self._any_gradients(theta.detach().to(self.device, torch.float32), rows)

    @cached_property
    def _row_numbers(self) -> Tensor:
        return torch.arange(self.rows, device=self.device)

    @cached_property
    def _any_gradients(self) -> PosteriorGradients:
        return self.full_gradients(1)

    def gradients(
        self,
        batch_size: int,
        group_size: int | None = None,
        compiled: bool = False,
        population: int | None = None,
    ) -> PosteriorGradients:
        """By the fastest route for such batches. They stand for `population` rows, or for all."""
        route = choose_route(self, batch_size, group_size, compiled)
        return PosteriorGradients(self, self.prior, route, population or self.rows)

    def full_gradients(self, members: int) -> PosteriorGradients:
        """For so many members at once, on all the training rows."""
        return self.gradients(min(self.rows, self.network.rows_at_once(members)))
