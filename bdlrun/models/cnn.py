"""One small convolution under a linear layer, for which HMC is affordable."""

from collections import OrderedDict

from torch import nn

from bdlrun.core.network.mlp import dense_stages
from bdlrun.models.images import require_side

_FILTERS = 4


def cnn(input_shape: tuple[int, ...], outputs: int) -> nn.Sequential:
    channels, height, width = input_shape
    require_side("cnn", height, width, smallest=4)
    stages: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(channels, _FILTERS, 3), conv_tanh=nn.Tanh(), pool=nn.AvgPool2d(2)
    )
    features = _FILTERS * ((height - 2) // 2) * ((width - 2) // 2)
    return nn.Sequential(stages | dense_stages(features, [], "tanh", outputs))
