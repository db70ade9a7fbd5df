"""ResNet-20 with filter response normalisation and swish (Izmailov et al. 2021)."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from bdlrun.models.images import same_padding


class FilterResponseNorm(nn.Module):
    """max(weight * x / rms(x) + bias, threshold), for each image and channel.

    Unlike batch normalisation it keeps rows independent, which a likelihood requires.
    """

    epsilon = 1e-6

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.threshold = nn.Parameter(torch.zeros(channels))

    def forward(self, images: Tensor) -> Tensor:
        mean_square = (images * images).mean((-2, -1), keepdim=True)
        scale = self.weight[:, None, None] * torch.rsqrt(mean_square + self.epsilon)
        threshold = self.threshold[:, None, None]
        # max(y, t) = relu(y - t) + t, whose gradient takes far fewer passes over the images.
        excess = images * scale + (self.bias[:, None, None] - threshold)
        return torch.relu(excess) + threshold


class ResidualBlock(nn.Module):
    """Two normalised convolutions and a shortcut. A block that widens also halves the sides."""

    def __init__(self, channels: int, filters: int, height: int, width: int) -> None:
        super().__init__()
        self.pad: nn.Module = nn.Identity()
        if filters == channels:
            self.conv1 = nn.Conv2d(channels, filters, 3, padding=1)
        else:
            self.pad = same_padding(height, width, kernel=3, stride=2)
            self.conv1 = nn.Conv2d(channels, filters, 3, stride=2)
        self.norm1 = FilterResponseNorm(filters)
        self.conv2 = nn.Conv2d(filters, filters, 3, padding=1)
        self.norm2 = FilterResponseNorm(filters)
        self.shortcut = nn.Sequential()
        if filters != channels:
            self.shortcut.add_module("conv", nn.Conv2d(channels, filters, 1, stride=2))
            self.shortcut.add_module("norm", FilterResponseNorm(filters))

    def forward(self, images: Tensor) -> Tensor:
        residual = functional.silu(self.norm1(self.conv1(self.pad(images))))
        residual = self.norm2(self.conv2(residual))
        return functional.silu(residual + self.shortcut(images))


class GlobalAverage(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.mean((-2, -1))


class ResNet(nn.Sequential):
    # The starting weights are scaled as in He initialisation.
    init_gain = math.sqrt(2)


def resnet20(input_shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    input_channels, height, width = input_shape
    channels = 16
    stages: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(input_channels, channels, 3, padding=1),
        norm=FilterResponseNorm(channels),
        swish=nn.SiLU(),
    )
    for stage, filters in enumerate((16, 32, 64), start=1):
        for block in (1, 2, 3):
            stages[f"stage{stage}_block{block}"] = ResidualBlock(channels, filters, height, width)
            if filters != channels:
                channels, height, width = filters, math.ceil(height / 2), math.ceil(width / 2)
    stages["average"] = GlobalAverage()
    stages["output"] = nn.Linear(channels, outputs)
    return ResNet(stages)
