"""One inferred noise for each target, as a last layer that adds it to every row's outputs."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

NAME = "shared_noise.log_std"
# Of the logarithm of its deviation: 95% of this prior lies between 0.02 and 7.
PRIOR_MEAN, PRIOR_VARIANCE = -1.0, 1.5**2


class SharedNoise(nn.Module):
    def __init__(self, targets: int) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((targets,), PRIOR_MEAN))

    def forward(self, means: Tensor) -> Tensor:
        # As a sum, since `torch.export` would fix the number of rows of a `cat` under `vmap`.
        targets = len(self.log_std)
        return pad(means, (0, targets)) + pad(self.log_std, (targets, 0))
