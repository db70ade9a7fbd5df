"""Working with a `torch.distributions` object of the user's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from bdlrun.errors import UsageError


def checked_distribution(value: Any, whose: str) -> Distribution:
    if not isinstance(value, Distribution):
        raise UsageError(
            f"{whose} must be a torch.distributions.Distribution, not a {type(value).__name__}."
        )
    return value


def is_unbounded(distribution: Distribution) -> bool:
    support = distribution.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint  # type: ignore[union-attr]
    return support is constraints.real


def sample_with(distribution: Distribution, rng: np.random.Generator, *shape: int) -> Tensor:
    """Torch draws only from its global generator, which is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**63)))
        return distribution.sample(torch.Size(shape))
