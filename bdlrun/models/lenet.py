"""LeNet-5, as behind the published DermaMNIST reference."""

from collections import OrderedDict

from torch import nn

from bdlrun.core.network.mlp import dense_stages
from bdlrun.models.images import require_side


def lenet(input_shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    channels, height, width = input_shape
    require_side("lenet", height, width, smallest=12)
    stages: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(channels, 6, 5, padding=2),
        conv1_relu=nn.ReLU(),
        pool1=nn.AvgPool2d(2),
        conv2=nn.Conv2d(6, 16, 5),
        conv2_relu=nn.ReLU(),
        pool2=nn.AvgPool2d(2),
    )
    features = 16 * ((height // 2 - 4) // 2) * ((width // 2 - 4) // 2)
    return nn.Sequential(stages | dense_stages(features, [120, 84], "relu", outputs))
