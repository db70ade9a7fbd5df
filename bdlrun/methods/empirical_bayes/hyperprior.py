"""What is believed of the groups' log-variances before the rows are seen.

A layer's is Gaussian around its usual value. Those of the inputs are Student's t around a common
centre, which is fitted with their scale. So a few inputs may stand far out, as in a sparse problem,
and all may draw together, as in a dense one.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_LAYER_STD, _CENTRE_STD = 2.0, 3.0
_DF, _WIDEST_SCALE = 2.0, 2.0


@dataclass
class Hyperprior:
    """It works on offsets: log-variances less their usual values."""

    is_of_input: Tensor
    centre: float = 0.0
    scale: float = 1.0

    def slope(self, offsets: Tensor) -> Tensor:
        """Of its log-density."""
        of_input = self._weights(offsets) * (self.centre - offsets)
        return torch.where(self.is_of_input, of_input, -offsets / _LAYER_STD**2)

    def information(self) -> Tensor:
        """The mean square of that slope."""
        of_input = (_DF + 1) / (_DF + 3) / self.scale**2
        return torch.where(self.is_of_input, of_input, 1 / _LAYER_STD**2)

    def refit(self, offsets: Tensor) -> None:
        """A step of EM. Two made-up inputs of the scale 1 keep a few real ones from merging."""
        own = offsets[self.is_of_input]
        weights = self._weights(own)
        self.centre = float(weights @ own / (weights.sum() + 1 / _CENTRE_STD**2))
        squares = self.scale**2 * float(weights @ (own - self.centre).square())
        self.scale = min(_WIDEST_SCALE, ((squares + 2) / (len(own) + 2)) ** 0.5)

    def _weights(self, offsets: Tensor) -> Tensor:
        return (_DF + 1) / (_DF * self.scale**2 + (offsets - self.centre).square())
