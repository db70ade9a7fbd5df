"""The config keys of the methods that follow gradients on minibatches."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bdlrun.checks import at_least, positive, setting, share
from bdlrun.methods.adaptation.arrival import ArrivingMethod
from bdlrun.methods.base import State
from bdlrun.methods.training.batches import Batching


@dataclass(kw_only=True)
class Adam:
    """Adam, with a cosine schedule over a training's steps.

    Args:
        lr: The first learning rate.
        final_lr: The last one.
        beta1: The decay of the mean gradient.
        beta2: The decay of the mean squared gradient.
    """

    lr: float = setting(1e-2, positive)
    final_lr: float = setting(1e-5, at_least, 0)
    beta1: float = setting(0.9, share)
    beta2: float = setting(0.999, share)

    def rates(self, steps: range, total: int) -> Tensor:
        """The learning rates of these among a training's `total` steps."""
        remaining = [(1 + math.cos(math.pi * step / total)) / 2 for step in steps]
        drop = self.lr - self.final_lr
        return self.final_lr + drop * torch.tensor(remaining, dtype=torch.float64, device="cpu")


@dataclass(kw_only=True)
class MinibatchMethod(ArrivingMethod[State]):
    """A method that trains on minibatches.

    Args:
        batch_size: The most rows in a batch. None is all of them.
        optimizer: An `Adam`, for a training that starts from an initialisation.
        group_size: How many members or chains are computed at once. None chooses by the device.
        compile: Whether to compile its steps. None does so if the run is long enough to repay it.
    """

    batch_size: int | None = setting(64, positive)
    optimizer: Adam = field(default_factory=Adam)
    group_size: int | None = setting(None, positive)
    compile: bool | None = None

    @property
    def batching(self) -> Batching:
        return Batching(self.batch_size, self.group_size, self.compile)
