"""The log-likelihood of the training rows, which is all that a route has to compute."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bdlrun.core.devices import precise
from bdlrun.core.network.flat import FlatNetwork
from bdlrun.core.network.streamed_inputs import Inputs
from bdlrun.likelihoods import Likelihood
from bdlrun.likelihoods.weighted import Weighted


@dataclass(kw_only=True)
class LogLikelihood:
    """Parameters are always a batch of flat vectors, `theta[members, parameters]`."""

    network: FlatNetwork
    likelihood: Likelihood
    # The training rows, on the device. Behind a frozen body, the inputs are its features.
    inputs: Inputs
    # Where rows have weights, those are the last column, and `likelihood` applies them.
    targets: Tensor
    # Rows that went through the network, summed over members. Over `rows`, these are the passes.
    rows_seen: int = 0
    # Of the network's passes in a gradient.
    precision: str = "float32"
    # Among so many, the rows of a gradient are divided.
    processes: int = 1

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

    @property
    def is_streamed(self) -> bool:
        """Kernels and recorded graphs need all the rows at hand."""
        return not isinstance(self.inputs, Tensor)

    @property
    def table(self) -> Tensor:
        """The inputs as a matrix, for a kernel."""
        assert isinstance(self.inputs, Tensor)
        return self.inputs.flatten(1).contiguous()

    @property
    def row_weights(self) -> Tensor:
        """Each training row's factor in the log-likelihood."""
        if isinstance(self.likelihood, Weighted):
            return self.likelihood.weights
        return torch.ones(self.rows, device=self.device)

    @cached_property
    def typical_weight(self) -> float:
        """The variance of the rows' gradients over their curvature, for a model that fits."""
        if not isinstance(self.likelihood, Weighted):
            return 1.0
        weights = self.row_weights.cpu().double()
        return float(weights.square().sum() / weights.sum())

    def log_likelihood(
        self, theta: Tensor, inputs: Inputs, targets: Tensor, *, counted: bool = True
    ) -> Tensor:
        """Summed over rows that all members share."""
        before, outputs = self.network.rows_computed, self.network.outputs(theta, inputs)
        self.network.rows_computed = before  # so that they are not counted twice
        if counted:
            self.rows_seen += len(theta) * len(inputs)
        return precise(self.likelihood.log_prob(outputs, targets)).sum(-1)
