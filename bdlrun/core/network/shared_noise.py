"""One inferred noise for each target, as a last layer that adds it to every row's outputs."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

NAME = "shared_noise.log_std"
# The logarithm of the noise's deviation has a Gaussian prior, whose median deviation is 0.37.
PRIOR_MEAN = -1.0
# With this variance, 95% of the prior's deviations lie between 0.02 and 7.
PRIOR_VARIANCE = 1.5**2


class SharedNoise(nn.Module):
    def __init__(self, targets: int) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((targets,), PRIOR_MEAN))

    def forward(self, means: Tensor) -> Tensor:
        # This is a sum, since a `cat` under `vmap` would fix an exported number of rows.
        targets = len(self.log_std)
        return pad(means, (0, targets)) + pad(self.log_std, (targets, 0))
