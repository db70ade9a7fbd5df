"""One posterior, shared by all methods."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bdlrun.bayes.likelihoods import Categorical, Gaussian, Likelihood
from bdlrun.bayes.network import FlatNetwork
from bdlrun.bayes.prior import GaussianPrior
from bdlrun.data.dataset import Dataset, Split
from bdlrun.devices import precise
from bdlrun.errors import UsageError


@dataclass(frozen=True)
class Problem:
    """Parameters are always a batch of flat vectors, `theta[members, parameters]`.

    `inputs` and `targets` are the training rows, standardised and on the device.
    """

    dataset: Dataset
    network: FlatNetwork
    prior: GaussianPrior
    likelihood: Likelihood
    inputs: Tensor
    targets: Tensor

    @classmethod
    def build(
        cls,
        dataset: Dataset,
        module: nn.Module,
        prior: GaussianPrior,
        likelihood: Likelihood,
        device: torch.device,
    ) -> "Problem":
        inputs = torch.from_numpy(dataset.network_inputs(dataset.train.inputs)).to(device)
        targets = standardised_targets(dataset, dataset.train)
        assert targets is not None, "training rows always have targets"
        targets = targets.float() if targets.is_floating_point() else targets
        return cls(
            dataset, FlatNetwork(module, inputs), prior, likelihood, inputs, targets.to(device)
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

    def log_likelihood(self, theta: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        """Summed over rows that all members share."""
        outputs = self.network.outputs(theta, inputs)
        return precise(self.likelihood.log_prob(outputs, targets)).sum(-1)

    def log_posterior(self, theta: Tensor) -> Tensor:
        """On all training rows, up to a constant. Autograd can differentiate it."""
        return self.log_likelihood(theta, self.inputs, self.targets) + self.prior.log_density(theta)


def likelihood_for(dataset: Dataset, noise_std: float | None) -> Likelihood:
    if dataset.task == "regression":
        return Gaussian(noise_std)
    if noise_std is not None:
        raise UsageError(
            f"likelihood.noise_std is for regression, but {dataset.name} is a classification "
            "task. Leave the key out."
        )
    return Categorical(len(dataset.class_names))


def standardised_targets(dataset: Dataset, split: Split) -> Tensor | None:
    if split.targets is None:
        return None
    if dataset.task == "classification":
        return torch.tensor(split.targets, dtype=torch.int64, device="cpu")
    scaling = dataset.target_scaling
    return torch.tensor((split.targets - scaling.mean) / scaling.std, device="cpu").double()
