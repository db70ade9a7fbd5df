"""The log-likelihood of the training rows, which is all that a route has to compute."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bdlrun.compute.devices import precise
from bdlrun.likelihoods import Likelihood
from bdlrun.network.flat import FlatNetwork


@dataclass(kw_only=True)
class LogLikelihood:
    """Parameters are always a batch of flat vectors, `theta[members, parameters]`."""

    network: FlatNetwork
    likelihood: Likelihood
    # The training rows, on the device. Behind a frozen body, the inputs are its features.
    inputs: Tensor
    targets: Tensor
    # Rows that went through the network, summed over members. Over `rows`, these are the passes.
    rows_seen: int = 0
    # Of the network's passes in a gradient.
    precision: str = "float32"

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

    def log_likelihood(
        self, theta: Tensor, inputs: Tensor, targets: Tensor, *, counted: bool = True
    ) -> Tensor:
        """Summed over rows that all members share."""
        before, outputs = self.network.rows_computed, self.network.outputs(theta, inputs)
        self.network.rows_computed = before  # so that they are not counted twice
        if counted:
            self.rows_seen += len(theta) * len(inputs)
        return precise(self.likelihood.log_prob(outputs, targets)).sum(-1)
