"""How a network's outputs, `[..., rows, outputs]`, give a distribution over the target."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, distributions

from bdlrun import checks
from bdlrun.checks import Checked, setting
from bdlrun.core.kernel_layout import KernelForm
from bdlrun.errors import UsageError

_PROBABILITY_TOLERANCE = 1e-10


def _noise(key: str, value: Any) -> None:
    if value not in (None, "shared", "auto"):
        checks.require(checks.is_number(value), key, value, "a number, auto, shared or null")
        checks.positive(key, value)


@dataclass(kw_only=True)
class Likelihood(Checked):
    """`for_targets` gives the copy that computes, once the kind of target is known.

    Args:
        noise_std: Leave it None. Only `Gaussian` and `StudentT` have a noise.
    """

    prefix = "likelihood."
    kind: str = field(default="custom", init=False, repr=False)
    # Every likelihood has this key, so that a sweep over likelihoods can set it.
    noise_std: Any = setting(None, _noise)

    # `classification` or `regression`, which picks the scorer. None serves both.
    task: ClassVar[str | None] = None
    # How many outputs it takes for a row.
    outputs = 1
    # So many of the last outputs are a noise that all rows share, and do not come from the model.
    shared_noises = 0
    # Whether any number may be a target, so that the targets may be standardised.
    is_unbounded = False

    def for_targets(self, classes: int, count: int = 1, outputs: int | None = None) -> "Likelihood":
        """For `count` targets with so many `classes` each, or with none for quantities.

        `outputs` are those of the network, if it was given.
        """
        task = "classification" if classes else "regression"
        if self.task not in (None, task):
            raise UsageError(
                f"likelihood={self.kind} is for {self.task}, and this is a {task} task. Use "
                f"likelihood={'categorical' if classes else 'gaussian'}."
            )
        each = self.for_one_target(classes)
        if self.noise_std == "auto":
            each = each.with_noise("shared" if each.has_noise and outputs == count else None)
        elif self.noise_std is not None and not each.has_noise:
            raise UsageError(
                "likelihood.noise_std is for regression with Gaussian or Student's t noise, and "
                f"this is {task} with likelihood={self.kind}. Use likelihood.noise_std=null."
            )
        return each if count == 1 else Several(each, count)

    def for_one_target(self, classes: int) -> "Likelihood":
        return copy.copy(self)

    def with_noise(self, noise_std: Any) -> "Likelihood":
        own = copy.copy(self)
        own.noise_std = noise_std
        return own

    @property
    def has_noise(self) -> bool:
        """Whether its first output is a mean, around which `noise_std` applies."""
        return False

    @property
    def kernel_form(self) -> KernelForm | None:
        """None keeps every kernel away."""
        return None

    @property
    def of_one_target(self) -> "Likelihood":
        return self

    @property
    def unweighted(self) -> "Likelihood":
        return self

    def without_weights(self, targets: Tensor) -> Tensor:
        """From the targets that `log_prob` takes."""
        return targets

    @property
    def model_outputs(self) -> int:
        return self.outputs - self.shared_noises

    def allows(self, targets: Tensor) -> Tensor:
        """Which of them are in its support."""
        return torch.ones_like(targets, dtype=torch.bool)

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        """Built with `validate_args=False`, since checking would make a GPU wait for the host."""
        raise NotImplementedError

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.distribution(outputs).log_prob(targets)

    def target_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray | None:
        """Fresh noise to add to the targets. None unless its distribution is known beforehand."""
        return None


class Several(Likelihood):
    """Several targets that are independent, given the network's outputs.

    The outputs are the first of each target, such as all the means, and then the second of each.
    """

    def __init__(self, each: Likelihood, count: int) -> None:
        self.each, self.count = each, count
        self.outputs, self.shared_noises = count * each.outputs, count * each.shared_noises
        self.is_unbounded = each.is_unbounded

    @property
    def of_one_target(self) -> Likelihood:
        return self.each

    @property
    def kernel_form(self) -> KernelForm | None:
        form = self.each.kernel_form
        return form and form._replace(targets=self.count)

    def by_target(self, outputs: Tensor) -> Tensor:
        """`[..., targets, outputs of one]`."""
        return outputs.unflatten(-1, (self.each.outputs, self.count)).mT

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        each = self.each.distribution(self.by_target(outputs))
        return distributions.Independent(each, 1, validate_args=False)

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.each.log_prob(self.by_target(outputs), targets).sum(-1)

    def allows(self, targets: Tensor) -> Tensor:
        return self.each.allows(targets)

    def target_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray | None:
        noise = self.each.target_noise(rows * self.count, rng)
        return None if noise is None else noise.reshape(rows, self.count)


class ClassLikelihood(Likelihood, ABC):
    task: ClassVar[str | None] = "classification"

    @abstractmethod
    def logits(self, outputs: Tensor) -> Tensor:
        """One for each class."""

    def distribution(self, outputs: Tensor) -> distributions.Categorical:
        return distributions.Categorical(logits=self.logits(outputs), validate_args=False)

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        chosen = targets.expand(outputs.shape[:-1]).unsqueeze(-1)
        return self.logits(outputs).log_softmax(-1).gather(-1, chosen).squeeze(-1)


class ValueLikelihood(Likelihood, ABC):
    task: ClassVar[str | None] = "regression"
    # Whether the targets are whole numbers.
    is_discrete = False
    # If `cdf` is not known, samples have to stand in.
    has_cdf = True

    @abstractmethod
    def parameters(self, outputs: Tensor) -> Tensor:
        """The numbers that settle each row's distribution, stacked in front."""

    @abstractmethod
    def from_parameters(self, parameters: Tensor) -> distributions.Distribution: ...

    @abstractmethod
    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def cdf(self, parameters: np.ndarray, values: np.ndarray) -> np.ndarray: ...

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        return self.from_parameters(self.parameters(outputs))

    def mixture_quantile(self, parameters: np.ndarray, level: float) -> np.ndarray:
        """Of each row's equal mixture over draws. `parameters` is `[numbers, rows, draws]`."""
        from scipy.optimize.elementwise import find_root

        def excess(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return np.mean(self.cdf(parameters[:, rows], points[:, None]), 1) - level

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
