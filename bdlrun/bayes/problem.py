"""One posterior, shared by all methods."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bdlrun.bayes.likelihoods import Likelihood
from bdlrun.bayes.network import CHECKED_ROWS, FlatNetwork
from bdlrun.bayes.priors import Prior, build_prior
from bdlrun.data.dataset import Dataset
from bdlrun.settings import PriorSettings
from bdlrun.support.devices import precise
from bdlrun.support.randomness import derive

if TYPE_CHECKING:
    from bdlrun.bayes.gradients import PosteriorGradients


@dataclass
class Problem:
    """Parameters are always a batch of flat vectors, `theta[members, parameters]`.

    `inputs` and `targets` are the training rows, standardised and on the device. Behind a frozen
    body, the inputs are its features.
    """

    dataset: Dataset
    network: FlatNetwork
    prior: Prior
    likelihood: Likelihood
    inputs: Tensor
    targets: Tensor
    # Rows that went through the network, summed over members. Over `rows`, these are the passes.
    rows_seen: int = 0
    # Of the network's passes in `gradients`.
    precision: str = "float32"

    @classmethod
    def build(
        cls,
        dataset: Dataset,
        module: nn.Module,
        prior: PriorSettings,
        likelihood: Likelihood,
        device: torch.device,
        kept: Collection[str] = (),
        given_prior: Any = None,
    ) -> "Problem":
        """The parameters named in `kept` start from the module's own values."""
        example = torch.from_numpy(dataset.network_inputs(dataset.train.inputs[:CHECKED_ROWS]))
        rows = len(dataset.train) + len(dataset.test)
        network = FlatNetwork(module, example.to(device), kept, rows, likelihood.shared_noises)
        inputs = network.features(dataset.train.inputs, dataset.network_inputs)
        targets = torch.tensor(dataset.network_targets(dataset.train), device="cpu")
        targets = targets.float() if targets.is_floating_point() else targets
        return cls(
            dataset,
            network,
            build_prior(prior, network, given_prior),
            likelihood,
            inputs,
            targets.to(device),
        )

    @property
    def device(self) -> torch.device:
        return self.inputs.device

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.network.size

    @property
    def rows(self) -> int:
        return len(self.inputs)

    def initial(self, seed: int, chains: Iterable[int]) -> Tensor:
        """Where these chains or members start."""
        starts = [self.network.initial(derive(seed, "initial", chain)) for chain in chains]
        return torch.stack(starts).to(self.device)

    def from_prior(self, seed: int, purpose: str, chains: Iterable[int]) -> Tensor:
        draws = [self.prior.sample(derive(seed, purpose, chain)) for chain in chains]
        return torch.stack(draws).to(self.device)

    def log_likelihood(
        self, theta: Tensor, inputs: Tensor, targets: Tensor, *, counted: bool = True
    ) -> Tensor:
        """Summed over rows that all members share."""
        before, outputs = self.network.rows_computed, self.network.outputs(theta, inputs)
        self.network.rows_computed = before  # so that they are not counted twice
        self.rows_seen += counted * len(theta) * len(inputs)
        return precise(self.likelihood.log_prob(outputs, targets)).sum(-1)

    def log_posterior(self, theta: Tensor) -> Tensor:
        """On all training rows, up to a constant. Autograd can differentiate it."""
        return self.log_likelihood(theta, self.inputs, self.targets) + self.prior.log_density(theta)

    def gradients(
        self,
        batch_size: int,
        group_size: int | None = None,
        compiled: bool = False,
        population: int | None = None,
    ) -> "PosteriorGradients":
        """By the fastest route for such batches. They stand for `population` rows, or for all."""
        from bdlrun.bayes.gradients import PosteriorGradients
        from bdlrun.bayes.routes.choice import choose_route

        route = choose_route(self, batch_size, group_size, compiled)
        return PosteriorGradients(self, route, population or self.rows)

    def full_gradients(self, members: int) -> "PosteriorGradients":
        """For so many members at once, on all the training rows."""
        return self.gradients(min(self.rows, self.network.rows_at_once(members)))
