"""A user's own distribution of one weight, which every weight then follows."""

import contextlib
import copy
import inspect
import math
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast, final

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from bdlrun.core import user_code
from bdlrun.core.user_distributions import (
    checked_distribution,
    is_unbounded,
    log_prob_in_support,
    moved_to,
    plain_options,
    require_complete,
    sample_with,
    unvalidated,
    values_digest,
)
from bdlrun.errors import UsageError
from bdlrun.priors.base import Prior

# A distribution without moments gets its median and its quartiles from this many draws.
_DRAWS_FOR_A_SCALE = 100_001
# The distance between the quartiles of a standard normal.
_QUARTILES_OF_A_NORMAL = 1.349
# A custom prior is never learned, so its factory gets this for `variance=auto`.
_AUTO_VARIANCE = 0.2


@final
@dataclass(kw_only=True)
class Custom(Prior):
    """Your own distribution of one weight. `Custom.of(distribution)` takes it as an object.

    Args:
        factory: `file.py:function`, which returns the distribution.
        options: Passed to the factory by name.
        variance: Passed to the factory, if that has such an argument. Your distribution is never
            learned, so `auto` is 0.2.
        mean: `zero`, or `weights` to add the module's own weights to the distribution's mean.
    """

    factory: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    # These are not fields, since a stored run cannot hold them.
    distribution = _by_device = cast(Any, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.options = plain_options(self.options)
        if self.variance == "auto":
            self.variance = _AUTO_VARIANCE

    @classmethod
    def of(cls, distribution: Distribution, **keys: Any) -> "Custom":
        prior = cls(**keys)
        prior.distribution = checked_distribution(distribution, "A custom prior")
        return prior

    @classmethod
    def of_any(cls, prior: Any) -> Prior:
        """Takes whatever a user may pass as `prior=`: one of our objects, or a distribution."""
        if isinstance(prior, Prior):
            return prior
        if not isinstance(prior, Distribution):
            raise UsageError(
                f"prior={prior!r} is not valid: it must be an object such as "
                "bdlrun.priors.Gaussian(), or a torch.distributions.Distribution of one weight."
            )
        return cls.of(prior)

    def loaded(self) -> Self:
        """A copy that has the distribution, and that distribution's variance and centre."""
        given = self.distribution or _from_factory(self)
        distribution = copy.copy(checked_distribution(given, "A custom prior"))
        if distribution.batch_shape.numel() != 1 or distribution.event_shape:
            raise UsageError(
                "A custom prior must be the distribution of one weight, such as Cauchy(0.0, 0.1). "
                "To give a layer another width, use +prior.layers.NAME=VARIANCE."
            )
        require_complete(distribution, "Your prior")
        if getattr(distribution.support, "is_discrete", False):
            raise UsageError("A custom prior must be continuous. Give one with a density.")
        distribution._validate_args = False
        loaded = replace(self, variance=_variance_of(distribution))
        loaded.distribution, loaded._by_device = distribution, {}
        # A bounded distribution is widened about 0, so that positive weights stay positive.
        loaded.centre = _centre_of(distribution) if is_unbounded(distribution) else 0.0
        return loaded

    @property
    def is_bounded(self) -> bool:
        return not is_unbounded(self.distribution)

    def standard_log_prob(self, z: Tensor) -> Tensor:
        if z.device not in self._by_device:
            self._by_device[z.device] = moved_to(z.device, unvalidated(self.distribution))
        std = math.sqrt(self.variance)
        return log_prob_in_support(self._by_device[z.device], z * std + self.centre) + math.log(std)

    def standard_sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        draws = sample_with(self.distribution, rng, size).flatten().cpu().numpy()
        return (draws - self.centre) / math.sqrt(self.variance)

    def values_digest(self) -> str:
        """A hash of what it computes, which can change while its code does not, as by a file."""
        reach = torch.logspace(-3, 1, 17, dtype=torch.float64)
        values = self.centre + math.sqrt(self.variance) * torch.cat([-reach, reach])
        # This works on a copy. A distribution caches results, which would change its own digest.
        return values_digest(log_prob_in_support(unvalidated(self.distribution), values))


def _from_factory(prior: Custom) -> Any:
    if prior.factory is None:
        raise UsageError(
            "prior=custom needs prior.factory=file.py:function, which returns the distribution of "
            "one weight. In Python, you may give the distribution itself as prior=."
        )
    factory = user_code.load_function(prior.factory)
    takes_variance = "variance" in inspect.signature(factory).parameters
    arguments = {"variance": prior.variance} if takes_variance else {}
    with user_code.blamed_on(f"Calling {prior.factory}"):
        return factory(**arguments | prior.options)


def _centre_of(distribution: Any) -> float:
    """Its mean, or where it has none its mode, or else its median."""
    for name in ("mean", "mode"):
        with contextlib.suppress(NotImplementedError):
            if np.isfinite(centre := float(getattr(distribution, name))):
                return centre
    return float(np.median(_many_draws(distribution)))


def _variance_of(distribution: Any) -> float:
    """Its variance, or where it has none that of the normal with the same quartiles."""
    with contextlib.suppress(NotImplementedError):
        if 0 < (variance := float(distribution.variance)) < np.inf:
            return variance
    quartiles = np.quantile(_many_draws(distribution), (0.25, 0.75))
    return float(np.ptp(quartiles) / _QUARTILES_OF_A_NORMAL) ** 2


def _many_draws(distribution: Any) -> np.ndarray:
    return sample_with(distribution, np.random.default_rng(0), _DRAWS_FOR_A_SCALE).cpu().numpy()
