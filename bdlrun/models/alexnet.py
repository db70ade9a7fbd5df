"""The small AlexNet behind the published reference for corrupted CIFAR-10."""

from collections import OrderedDict

from torch import nn

from bdlrun.core.network.mlp import dense_stages
from bdlrun.models.images import require_side, same_padding


class AlexNet(nn.Sequential):
    channels_last = True
    eager_on_cpu = True


def alexnet(input_shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    channels, height, width = input_shape
    require_side("alexnet", height, width, smallest=4)
    stages: OrderedDict[str, nn.Module] = OrderedDict()
    for number, filters in ((1, 64), (2, 128)):
        stages[f"conv{number}"] = nn.Conv2d(channels, filters, 3, padding=1)
        stages[f"conv{number}_swish"] = nn.SiLU()
        stages[f"pool{number}"] = nn.MaxPool2d(2)
        channels, height, width = filters, height // 2, width // 2
    for number, filters in ((3, 256), (4, 128), (5, 64)):
        stages[f"pad{number}"] = same_padding(height, width, kernel=2)
        stages[f"conv{number}"] = nn.Conv2d(channels, filters, 2)
        stages[f"conv{number}_swish"] = nn.SiLU()
        channels = filters
    features = channels * height * width
    return AlexNet(stages | dense_stages(features, [256, 256], "swish", outputs))
