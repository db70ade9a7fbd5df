"""How a network's outputs, `[..., rows, outputs]`, give a distribution over the target."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions

from bdlrun.data.dataset import Task
from bdlrun.kernels.layout import KernelForm

_PROBABILITY_TOLERANCE = 1e-10


class Likelihood(ABC):
    outputs: int
    # It picks the scorer.
    task: Task
    # None keeps every kernel away.
    kernel_form: KernelForm | None = None
    # So many of the last outputs are a noise that all rows share, and do not come from the model.
    shared_noises = 0
    # Whether any number may be a target, so that the targets may be standardised.
    is_unbounded = False

    @classmethod
    def of(cls, settings: Any, classes: int, given: Any = None) -> "Likelihood":
        """For one target with so many classes, or with none."""
        raise NotImplementedError

    @property
    def model_outputs(self) -> int:
        return self.outputs - self.shared_noises

    def allows(self, targets: Tensor) -> Tensor:
        """Which of them are in its support."""
        return torch.ones_like(targets, dtype=torch.bool)

    @abstractmethod
    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        """Built with `validate_args=False`, since checking would make a GPU wait for the host."""

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.distribution(outputs).log_prob(targets)

    def target_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray | None:
        """Fresh noise to add to the targets. None unless its distribution is known beforehand."""
        return None


class ClassLikelihood(Likelihood):
    task: Task = "classification"

    @abstractmethod
    def logits(self, outputs: Tensor) -> Tensor:
        """One for each class."""

    def distribution(self, outputs: Tensor) -> distributions.Categorical:
        return distributions.Categorical(logits=self.logits(outputs), validate_args=False)

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        chosen = targets.expand(outputs.shape[:-1]).unsqueeze(-1)
        return self.logits(outputs).log_softmax(-1).gather(-1, chosen).squeeze(-1)


class ValueLikelihood(Likelihood):
    task: Task = "regression"
    # Whether the targets are whole numbers.
    is_discrete = False

    @abstractmethod
    def parameters(self, outputs: Tensor) -> Tensor:
        """The numbers that settle each row's distribution, stacked in front."""

    @abstractmethod
    def from_parameters(self, parameters: Tensor) -> distributions.Distribution: ...

    @abstractmethod
    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def cdf(self, parameters: np.ndarray, values: np.ndarray) -> np.ndarray | None:
        """None if it is not known, so that samples have to stand in."""

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        return self.from_parameters(self.parameters(outputs))

    def mixture_quantile(self, parameters: np.ndarray, level: float) -> np.ndarray:
        """Of each row's equal mixture over draws. `parameters` is `[numbers, rows, draws]`."""
        from scipy.optimize.elementwise import find_root

        def excess(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return np.mean(self.cdf(parameters[:, rows], points[:, None]), 1) - level  # type: ignore[arg-type]

        (low, high), rows = self._around_quantile(parameters, level), np.arange(parameters.shape[1])
        if not self.is_discrete:
            tolerances = {"fatol": _PROBABILITY_TOLERANCE}
            return find_root(excess, (low, high), args=(rows,), tolerances=tolerances).x
        low, high = np.floor(low) - 1, np.ceil(high)
        while ((middle := np.floor((low + high) / 2)) > low)[middle < high].any():
            is_reached = excess(middle, rows) >= 0
            low, high = np.where(is_reached, low, middle), np.where(is_reached, middle, high)
        return high

    def _around_quantile(
        self, parameters: np.ndarray, level: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """By Chebyshev's inequality for each component."""
        each = self.from_parameters(torch.from_numpy(parameters))
        mean, reach = each.mean.numpy(), each.stddev.numpy() / min(level, 1 - level) ** 0.5
        return (mean - reach).min(1), (mean + reach).max(1)
