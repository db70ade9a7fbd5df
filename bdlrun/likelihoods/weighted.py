"""A likelihood in which each row counts by a weight of its own."""

import numpy as np
import torch
from torch import Tensor, distributions

from bdlrun.core.kernel_layout import KernelForm
from bdlrun.likelihoods.base import Likelihood


class Weighted(Likelihood):
    """Each row's log-likelihood is multiplied by its weight.

    The weight is kept as a last column of the row's targets. So it goes wherever they go, into
    any batch and any user's own method, and nothing that sums over rows can miss it.
    """

    def __init__(self, plain: Likelihood, targets: Tensor, weights: Tensor) -> None:
        self.plain, self.weights = plain, weights.to(targets.device, torch.float32)
        self.outputs, self.shared_noises = plain.outputs, plain.shared_noises
        self.is_unbounded, self.task = plain.is_unbounded, plain.task  # type: ignore[misc]
        self._dtype, self._is_single = targets.dtype, targets.ndim == 1
        self.targets = torch.column_stack([targets.float(), self.weights])

    @property
    def unweighted(self) -> Likelihood:
        return self.plain

    @property
    def of_one_target(self) -> Likelihood:
        return self.plain.of_one_target

    @property
    def kernel_form(self) -> KernelForm | None:
        return self.plain.kernel_form

    def without_weights(self, targets: Tensor) -> Tensor:
        return (targets[..., 0] if self._is_single else targets[..., :-1]).to(self._dtype)

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        return self.plain.distribution(outputs)

    def log_prob(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return targets[..., -1] * self.plain.log_prob(outputs, self.without_weights(targets))

    def target_noise(self, rows: int, rng: np.random.Generator) -> np.ndarray | None:
        """A row with the weight w gets 1 / w of the noise's variance, and its weight gets none."""
        if (noise := self.plain.target_noise(rows, rng)) is None:
            return None
        weights = self.weights[:rows, None].cpu()
        factors = weights.rsqrt().where(weights > 0, 0).numpy()
        return np.pad(noise.reshape(rows, -1) * factors, ((0, 0), (0, 1)))
