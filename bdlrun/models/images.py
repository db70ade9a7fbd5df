"""Geometry that the convolutional networks share."""

import math

from torch import nn

from bdlrun.errors import UsageError


def require_side(model: str, height: int, width: int, smallest: int) -> None:
    if min(height, width) < smallest:
        raise UsageError(
            f"model={model} needs images of at least {smallest} x {smallest} pixels, and these "
            f"are {height} x {width}. Use model=mlp."
        )


def same_padding(height: int, width: int, kernel: int, stride: int = 1) -> nn.ZeroPad2d:
    """Padding that leaves ceil(side / stride) outputs, with the odd pixel at the end."""

    def before_and_after(side: int) -> tuple[int, int]:
        total = max((math.ceil(side / stride) - 1) * stride + kernel - side, 0)
        return total // 2, total - total // 2

    return nn.ZeroPad2d((*before_and_after(width), *before_and_after(height)))
