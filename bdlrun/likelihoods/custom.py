"""A user's own function from the outputs, `[..., outputs]`, to a distribution for each row."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from bdlrun.checks import positive, setting
from bdlrun.core import user_code
from bdlrun.core.network.definition import object_digest
from bdlrun.core.user_distributions import (
    checked_distribution,
    is_unbounded,
    log_prob_in_support,
    require_complete,
    sample_with,
    unvalidated,
    values_digest,
    without_validation,
)
from bdlrun.errors import UsageError
from bdlrun.likelihoods.base import ClassLikelihood, Likelihood, ValueLikelihood

_SAMPLES_FOR_A_QUANTILE = 20_000


@dataclass(kw_only=True)
class Custom(Likelihood):
    """Your own function from the outputs to the target's `torch.distributions` object.

    `Custom.of(function)` takes it as an object.

    Args:
        function: Its name, as `file.py:function`.
        outputs: How many outputs the network has for each target.
        options: Passed to the function by name.
    """

    function: str | None = None
    outputs: int = setting(1, positive)
    options: dict[str, Any] = field(default_factory=dict)
    # Not a field, since a stored run cannot hold it.
    given = cast(Any, None)

    @classmethod
    def of(cls, function: Callable[..., Distribution], **keys: Any) -> "Custom":
        likelihood = cls(**keys)
        likelihood.given = function
        return likelihood

    @classmethod
    def of_any(cls, likelihood: Any, outputs: int) -> Likelihood:
        if isinstance(likelihood, Likelihood):
            return likelihood
        if not callable(likelihood) or isinstance(likelihood, type):
            raise UsageError(
                f"likelihood={likelihood!r} is not valid: it must be an object such as "
                "bdlrun.likelihoods.Gaussian(), or a function from the outputs to a distribution."
            )
        return cls.of(likelihood, outputs=max(1, outputs))

    def classes(self) -> int:
        """How many its distribution has, if that is one over classes. Else 0."""
        trial = CustomLikelihood(self._function(), self.outputs).trial
        if isinstance(trial, distributions.Categorical):
            return trial.probs.shape[-1]
        return 2 if isinstance(trial, distributions.Bernoulli) else 0

    def for_one_target(self, classes: int) -> Likelihood:
        if classes:
            return CustomClasses(self._function(), self.outputs, classes)
        return CustomValues(self._function(), self.outputs)

    def _function(self) -> Callable[[Tensor], Any]:
        function = self.given
        if function is None and self.function is None:
            raise UsageError(
                "likelihood=custom needs likelihood.function=file.py:function, from the outputs to "
                "the target's distribution. In Python, you may give the function as likelihood=."
            )
        if function is None:
            module, name = user_code.split_function(str(self.function))
            function = user_code.function_in(user_code.load_module(module), name)
        return partial(function, **self.options)


class CustomLikelihood(Likelihood):
    def __init__(self, function: Callable[[Tensor], Any], outputs: int) -> None:
        self.function, self.outputs = function, outputs
        with user_code.blamed_on(f"Your likelihood, with likelihood.outputs={outputs},"):
            self.trial = self._own(torch.linspace(-1, 1, 6 * outputs).view(2, 3, outputs))
        shape = [*self.trial.batch_shape, *self.trial.event_shape]
        if (self.trial.batch_shape, self.trial.event_shape) != ((2, 3), ()):
            raise UsageError(
                f"For outputs of shape [2, 3, {outputs}], your likelihood must give one target for "
                f"each of the [2, 3] rows, not {shape}. "
                "Take each output as outputs[..., 0], and set likelihood.outputs to their number."
            )

    def _own(self, outputs: Tensor) -> Distribution:
        with without_validation():
            own = checked_distribution(self.function(outputs), "What your likelihood returns")
        return unvalidated(own)


class CustomClasses(CustomLikelihood, ClassLikelihood):
    def __init__(self, function: Callable[[Tensor], Any], outputs: int, classes: int) -> None:
        super().__init__(function, outputs)
        self._classes = classes
        with user_code.blamed_on(f"Your likelihood, for {classes} classes and {outputs} outputs,"):
            mass = self.logits(torch.linspace(-1, 1, outputs)[None]).exp().sum()
        if not (mass - 1).abs() < 1e-3:
            raise UsageError(
                f"Your likelihood's probabilities for the target's {classes} classes add up to "
                f"{mass:.3g}. If the target is a quantity or a count, use dataset.task=regression."
            )

    def logits(self, outputs: Tensor) -> Tensor:
        own, rows = self._own(outputs), outputs[..., 0]
        with without_validation():
            each = [own.log_prob(torch.full_like(rows, label)) for label in range(self._classes)]
        return torch.stack(each, -1)


class CustomValues(CustomLikelihood, ValueLikelihood):
    def __init__(self, function: Callable[[Tensor], Any], outputs: int) -> None:
        super().__init__(function, outputs)
        require_complete(self.trial, "Your likelihood")
        self.is_unbounded = is_unbounded(self.trial)
        self.is_discrete = getattr(self.trial.support, "is_discrete", False)
        has_moments, self.has_cdf = False, False
        with suppress(NotImplementedError):
            has_moments = bool((self.trial.mean + self.trial.variance).isfinite().all())
            self.has_cdf = self.is_unbounded and self.trial.cdf(self.trial.mean) is not None
        if not has_moments:
            raise UsageError(
                "Your likelihood has no finite mean and variance, from which predictions and their "
                "uncertainty are made. Use one that has, or for heavy tails likelihood=student_t."
            )

    def allows(self, targets: Tensor) -> Tensor:
        outputs = torch.zeros(*targets.shape, self.outputs, dtype=targets.dtype)
        return self.log_prob(outputs, targets).isfinite()

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return log_prob_in_support(self._own(outputs), targets)

    def parameters(self, outputs: Tensor) -> Tensor:
        return outputs.movedim(-1, 0)

    def from_parameters(self, parameters: Tensor) -> Distribution:
        return self._own(parameters.movedim(0, -1))

    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return sample_with(self.from_parameters(torch.from_numpy(parameters)), rng).numpy()

    def cdf(self, parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        return self.from_parameters(torch.from_numpy(parameters)).cdf(torch.tensor(values)).numpy()

    def mixture_quantile(self, parameters: np.ndarray, level: float) -> np.ndarray:
        if self.has_cdf:
            return super().mixture_quantile(parameters, level)
        draws = parameters.shape[2]
        picks = np.arange(draws * -(-_SAMPLES_FOR_A_QUANTILE // draws)) % draws
        rows = (
            self.sample(row[:, picks], np.random.default_rng(0))
            for row in parameters.swapaxes(0, 1)
        )
        return np.array([np.quantile(each, level, method="inverted_cdf") for each in rows], float)


def likelihood_digest(likelihood: Likelihood) -> str:
    own: Any = likelihood.of_one_target
    return object_digest(own.function)


def likelihood_values_digest(likelihood: Likelihood) -> str:
    """Of what it computes, which can change while its code does not, as when it reads a file."""
    own: Any = likelihood.of_one_target
    outputs = torch.cat([_probe_outputs(own) * scale for scale in (0.1, 1.0, 3.0)])
    if isinstance(own, CustomClasses):
        return values_digest(own.logits(outputs))
    each = own.distribution(outputs)
    targets = each.mean + each.variance.sqrt() * torch.linspace(-4, 4, 9)[:, None]
    log_probs = own.log_prob(outputs, targets.round() if own.is_discrete else targets)
    return values_digest(torch.vstack([each.mean, each.variance, log_probs]))


def _probe_outputs(likelihood: Likelihood) -> Tensor:
    return 3 * torch.arange(16.0 * likelihood.outputs, dtype=torch.float64).sin().view(16, -1)


def likelihood_probe(likelihood: Likelihood) -> list[float] | None:
    """For a custom one, some values by which a stored posterior can recognise it."""
    own = likelihood.of_one_target
    if not isinstance(own, CustomLikelihood):
        return None
    outputs = _probe_outputs(own)
    if isinstance(own, CustomClasses):
        return own.logits(outputs).exp().flatten().tolist()
    each = own.distribution(outputs)
    with without_validation():
        values = torch.cat([each.mean, each.variance, each.log_prob(torch.ones_like(each.mean))])
    return values.nan_to_num(0, 0, 0).tolist()
