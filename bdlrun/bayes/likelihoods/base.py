"""How a network's outputs, `[..., rows, outputs]`, give a distribution over the target."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor, distributions

from bdlrun.data.dataset import Task
from bdlrun.kernels.layout import KernelForm


class Likelihood(ABC):
    outputs: int
    # It picks the scorer.
    task: Task
    # None keeps every kernel away.
    kernel_form: KernelForm | None = None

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

    @abstractmethod
    def parameters(self, outputs: Tensor) -> Tensor:
        """The numbers that settle each row's distribution, stacked in front."""

    @abstractmethod
    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def mixture_quantile(self, parameters: np.ndarray, level: float) -> np.ndarray:
        """Of each row's equal mixture over draws. `parameters` is `[numbers, rows, draws]`."""
