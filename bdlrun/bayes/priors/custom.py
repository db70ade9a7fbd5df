"""A user's own distribution of one weight, as it is, for each of them."""

import contextlib
import copy
import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from bdlrun.bayes.distributions import (
    checked_distribution,
    is_unbounded,
    log_prob_in_support,
    require_complete,
    sample_with,
    unvalidated,
    values_digest,
)
from bdlrun.bayes.priors.base import Family, Prior
from bdlrun.errors import UsageError
from bdlrun.support import user_code

_DRAWS_FOR_A_SCALE = 100_001
_QUARTILES_OF_A_NORMAL = 1.349


@final
@dataclass(frozen=True)
class CustomPrior(Family):
    """`variance` is the distribution's own, or where it has none that of a like normal."""

    distribution: Any = None
    # The part of `mean` that is the distribution's own. An anchor takes the place of all of it.
    centre: float = 0.0

    @classmethod
    def of(cls, settings: Any, mean: Tensor, given: Any = None) -> Family:
        own = copy.copy(checked_distribution(given or _from_factory(settings), "A custom prior"))
        if own.batch_shape.numel() * own.event_shape.numel() != 1 or own.event_shape:
            raise UsageError(
                "A custom prior must be the distribution of one weight, such as Cauchy(0.0, 0.1). "
                "To give a layer another width, use +prior.layers.NAME=VARIANCE."
            )
        require_complete(own, "Your prior")
        if getattr(own.support, "is_discrete", False):
            raise UsageError("A custom prior must be continuous. Give one with a density.")
        own._validate_args = False
        # A bounded one is widened about 0, so that positive weights stay positive.
        centre = _centre_of(own) if is_unbounded(own) else 0.0
        return cls(_variance_of(own), mean + centre, distribution=own, centre=centre)

    @cached_property
    def _unvalidated(self) -> Any:
        return unvalidated(self.distribution)

    @property
    def is_bounded(self) -> bool:
        return not is_unbounded(self.distribution)

    def standard_log_prob(self, values: Tensor) -> Tensor:
        own = values * self.std + self.centre
        return log_prob_in_support(self._unvalidated, own) + np.log(self.std)

    def standard_sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        draws = sample_with(self.distribution, rng, size).flatten().cpu().numpy()
        return (draws - self.centre) / self.std


def prior_values_digest(prior: Prior) -> str:
    """Of what it computes, which can change while its code does not, as when it reads a file."""
    own: Any = getattr(prior, "weights", prior)
    reach = torch.logspace(-3, 1, 17, dtype=torch.float64)
    # On a copy, since a distribution keeps what it has computed, and counts by what it holds.
    values = own.centre + own.std * torch.cat([-reach, reach])
    return values_digest(log_prob_in_support(unvalidated(own.distribution), values))


def _from_factory(settings: Any) -> Any:
    if settings.factory is None:
        raise UsageError(
            "prior=custom needs prior.factory=file.py:function, which returns the distribution of "
            "one weight. In Python, you may give the distribution itself as prior=."
        )
    module, name = user_code.split_function(settings.factory)
    factory = user_code.function_in(user_code.load_module(module), name)
    asked = (
        {"variance": settings.variance}
        if "variance" in inspect.signature(factory).parameters
        else {}
    )
    with user_code.blamed_on(f"Calling {settings.factory}"):
        return factory(**asked | settings.options)


def _centre_of(distribution: Any) -> float:
    """Its mean, or where it has none its mode, or else its median."""
    for name in ("mean", "mode"):
        with contextlib.suppress(NotImplementedError):
            if np.isfinite(centre := float(getattr(distribution, name))):
                return centre
    return float(np.median(_many_draws(distribution)))


def _variance_of(distribution: Any) -> float:
    with contextlib.suppress(NotImplementedError):
        if 0 < (variance := float(distribution.variance)) < np.inf:
            return variance
    quartiles = np.quantile(_many_draws(distribution), (0.25, 0.75))
    return float(np.ptp(quartiles) / _QUARTILES_OF_A_NORMAL) ** 2


def _many_draws(distribution: Any) -> np.ndarray:
    return sample_with(distribution, np.random.default_rng(0), _DRAWS_FOR_A_SCALE).cpu().numpy()
