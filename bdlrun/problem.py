"""The posterior that every method is handed: a network, its training rows and a prior."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun.backends.choice import choose_route
from bdlrun.backends.divided import Divided
from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.backends.recognition import recognise
from bdlrun.core.network.element_layout import ElementLayout
from bdlrun.core.network.flat import CHECKED_ROWS, FlatNetwork
from bdlrun.core.network.held_values import HeldValues
from bdlrun.core.network.streamed_inputs import StreamedInputs, subset_of
from bdlrun.core.randomness import derive, random_subset
from bdlrun.core.rows import Rows
from bdlrun.errors import UsageError
from bdlrun.likelihoods import Likelihood
from bdlrun.likelihoods.elements import for_training
from bdlrun.likelihoods.facts import Facts, WithFacts, as_tensors, with_facts
from bdlrun.priors import Prior
from bdlrun.priors.density import PriorDensity, density_on


@dataclass(kw_only=True)
class Problem(LogLikelihood):
    """The likelihood of the training rows, times the prior."""

    prior: PriorDensity
    source: Rows
    # Where the chains start, if they go on from an earlier posterior.
    starts: Tensor | None = None
    # Whether held-out rows preferred a start from wide weights. Chains then start from the prior.
    starts_wide: bool = False
    # A short run of this model gave held-out rows at least this mean log-density, if one was made.
    least_fit: float | None = None
    # What `expect_gradients` was told, from which `value_and_gradient` decides whether to compile.
    expected: tuple[int, int, bool | None] = (0, 0, False)

    @classmethod
    def build(
        cls,
        rows: Rows,
        module: nn.Module,
        prior: Prior,
        likelihood: Likelihood,
        device: torch.device,
        kept: Collection[str] = (),
        held: HeldValues | None = None,
        layout: ElementLayout | None = None,
    ) -> "Problem":
        """The parameters named in `kept` start from the module's own values."""
        example = torch.from_numpy(rows.scaled(rows.inputs[:CHECKED_ROWS])).to(device)
        network = FlatNetwork(module, example, kept, likelihood.shared_noises, held, layout)
        targets = torch.tensor(rows.targets, device="cpu")
        problem = cls(
            network=network,
            likelihood=for_training(likelihood, layout, targets),
            inputs=network.features(rows.inputs, rows.scaled, rows.are_augmented),
            targets=(targets.float() if targets.is_floating_point() else targets).to(device),
            prior=density_on(network, prior),
            source=rows,
        )
        weights = None if rows.weights is None else torch.tensor(rows.weights)
        return problem._holding(
            problem.likelihood, problem.targets, weights, as_tensors(rows.facts)
        )

    def _holding(
        self, plain: Likelihood, targets: Tensor, weights: Tensor | None, facts: Facts
    ) -> "Problem":
        """This problem with these targets, to which the rows' facts and weights are joined."""
        if weights is not None and not weights.any():
            raise UsageError("Every training row has the weight 0. Give some a higher one.")
        likelihood, joined = with_facts(plain, targets, weights, facts)
        return replace(self, likelihood=likelihood, targets=joined)

    def weighted(self, weights: Tensor) -> "Problem":
        """This problem with these row weights, in place of any that it has."""
        targets = self.likelihood.without_weights(self.targets)
        return self._holding(self.likelihood.unweighted, targets, weights, self.facts)

    def with_likelihood(self, likelihood: Likelihood) -> "Problem":
        """This problem with another likelihood for the same outputs."""
        targets = self.likelihood.without_weights(self.targets)
        likelihood = for_training(likelihood, self.network.layout, targets)
        weights = self.row_weights if isinstance(self.likelihood, WithFacts) else None
        return self._holding(likelihood, targets, weights, self.facts)

    def on_rows(self, rows: np.ndarray, weights: np.ndarray) -> "Problem":
        """A copy with only these rows. `weights` has one for each of all the rows."""
        chosen, likelihood = rows.tolist(), self.likelihood
        inputs = self.inputs if len(rows) == self.rows else subset_of(self.inputs, chosen)
        return replace(self, inputs=inputs)._holding(
            likelihood.unweighted,
            likelihood.without_weights(self.targets[chosen]),
            None if (weights[rows] == 1).all() else torch.tensor(weights[rows]),
            likelihood.facts_in(self.targets[chosen]),
        )

    def under(self, prior: Prior) -> "Problem":
        """This problem with another prior."""
        return replace(self, prior=density_on(self.network, prior))

    def tempered(self, temperature: float) -> "Problem":
        """This posterior, with its prior, to the power 1 / temperature."""
        if temperature == 1:
            return self
        weighted = self.weighted(self.row_weights / temperature)
        factor = self.factor and self.factor.tempered(temperature)
        return replace(weighted, prior=self.prior.tempered(temperature), factor=factor)

    @property
    def is_started(self) -> bool:
        """Whether the chains start from weights that the user gave."""
        return self.starts is not None or bool(self.network.kept)

    @property
    def has_one_layer(self) -> bool:
        """Whether only one matrix of weights is inferred, as in a linear model or a last layer."""
        return sum(len(slot.shape) > 1 for slot in self.network.slots) == 1

    @cached_property
    def has_mlp_kernel(self) -> bool:
        """Whether the kernels know the network and the likelihood. Finding out takes a check."""
        return recognise(self.network, self.likelihood) is not None

    @cached_property
    def total_weight(self) -> float:
        """The sum of the observations' weights."""
        return float((self.row_weights.cpu().double() * self.observed_in_row).sum())

    def some_rows(self, most: int) -> tuple[Tensor, Tensor]:
        """At most so many random rows of a weight above 0, in memory, and their targets."""
        counted = np.arange(self.rows)
        if isinstance(self.likelihood, WithFacts):
            counted = np.flatnonzero(self.row_weights.cpu().numpy())
        counted = counted[self.observed_in_row.numpy()[counted] > 0]
        rows = counted[random_subset(len(counted), most)].tolist()
        return torch.cat([*subset_of(self.inputs, rows).split(most)]), self.targets[rows]

    def require_fixed_rows(self) -> None:
        if self.source.are_augmented:
            raise UsageError(
                "The dataset draws a random augmentation for each batch, so there is no one "
                "log-posterior, and this method needs one. Leave the augmentation out, or use a "
                "method that works on minibatches, such as method=sghmc."
            )

    def draw_augmentation(self, *draw: int) -> None:
        """Fixes the random augmentation, so that a batch keeps its values until the next call."""
        if isinstance(self.inputs, StreamedInputs):
            self.inputs.set_draw(draw)

    def read_ahead(self, batches: Iterable[np.ndarray]) -> None:
        """Lets streamed inputs start reading the batches whose gradients come next."""
        if isinstance(self.inputs, StreamedInputs):
            self.inputs.read_ahead(batches)

    def initial(self, seed: int, chains: Iterable[int]) -> Tensor:
        """Where these chains or members start."""
        if self.starts is not None:
            return self.starts[[chain % len(self.starts) for chain in chains]]
        if self.starts_wide:
            return self.from_prior(seed, "initial", chains)
        starts = [self.network.initial(derive(seed, "initial", chain)) for chain in chains]
        return torch.stack(starts).to(self.device)

    def initial_within(self, prior: PriorDensity, seed: int, chains: Iterable[int]) -> Tensor:
        """Like `initial`, with fresh weights clipped to two of the prior's standard deviations.

        A learned prior can be far narrower than the usual initialisation.
        """
        theta, reach = self.initial(seed, chains), 2 * prior.variances().sqrt()
        return theta if self.is_started else theta.clamp(prior.mean - reach, prior.mean + reach)

    def from_prior(self, seed: int, purpose: str, chains: Iterable[int]) -> Tensor:
        """A draw from the prior for each chain. Each `purpose` has its own random numbers."""
        draws = [self.prior.sample(derive(seed, purpose, chain)) for chain in chains]
        return torch.stack(draws).to(self.device)

    def log_posterior(self, theta: Tensor) -> Tensor:
        """The log-posterior on all rows, up to a constant. Autograd can differentiate it."""
        self.require_fixed_rows()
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
        theta = theta.detach().to(self.device, torch.float32)
        if rows is None:
            self.require_fixed_rows()
            value, gradient = self._gradient_function(theta)
        else:
            # The kernels check no bounds, and this lookup does.
            numbers = self._row_numbers[torch.as_tensor(rows, device=self.device)]
            value, gradient = self._gradient_function(theta, numbers.expand(len(theta), -1))
        return value, gradient

    def expect_gradients(self, calls: int, rows: int, compile: bool | None = None) -> None:
        """Says how much `value_and_gradient` will be used, so that it is compiled if that pays."""
        self.expected = calls, rows, compile
        vars(self).pop("_gradient_function", None)

    @cached_property
    def _row_numbers(self) -> Tensor:
        return torch.arange(self.rows, device=self.device)

    @cached_property
    def _gradient_function(self) -> Callable[..., Sequence[Tensor]]:
        gradients = self.gradients(min(self.rows, self.network.rows_at_once(1)))
        gradients = gradients.repeated(*self.expected)
        return gradients.compiled_with(gradients)

    def gradients(
        self, batch_size: int, group_size: int | None = None, population: int | None = None
    ) -> PosteriorGradients:
        """Gradients by the fastest route for such batches, which stand for `population` rows."""
        choose = choose_route if self.processes == 1 else Divided
        route = choose(self, batch_size, group_size)
        return PosteriorGradients(self, self.prior, route, population or self.rows)

    def full_gradients(self, members: int) -> PosteriorGradients:
        """Gradients on all the training rows, for so many members at once."""
        self.require_fixed_rows()
        return self.gradients(min(self.rows, self.network.rows_at_once(members)))
