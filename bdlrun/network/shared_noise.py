"""One inferred noise for each target, as a last layer that adds it to every row's outputs."""

import torch
from torch import Tensor, nn

NAME = "shared_noise.log_std"
# Of the logarithm of its deviation: 95% of this prior lies between 0.02 and 7.
PRIOR_MEAN, PRIOR_VARIANCE = -1.0, 1.5**2


class SharedNoise(nn.Module):
    def __init__(self, targets: int) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((targets,), PRIOR_MEAN))

    def forward(self, means: Tensor) -> Tensor:
        return torch.cat([means, self.log_std.expand(means.shape)], -1)
