"""The posterior predictive, as a `torch.distributions` object."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, distributions

from bdlrun.likelihoods.base import ClassLikelihood, Likelihood, Several


def over_classes(likelihood: Likelihood, groups: Iterable[Tensor]) -> distributions.Distribution:
    """The draws' mean probabilities. Each group of outputs is `[some draws, rows, outputs]`."""
    each, total = cast(ClassLikelihood, likelihood.of_one_target), None
    for outputs in groups:
        own = likelihood.by_target(outputs) if isinstance(likelihood, Several) else outputs
        log_sum = each.logits(own).log_softmax(-1).logsumexp(0)
        total = log_sum if total is None else total.logaddexp(log_sum)
    assert total is not None
    if total.shape[-1] == 2 and (each.kind == "bernoulli" or isinstance(likelihood, Several)):
        return _Bernoulli(logits=total[..., 1] - total[..., 0])
    return _Categorical(logits=total)


def _as_targets(value: Any, shape: torch.Size, like: Tensor) -> Tensor:
    """A column of targets would otherwise be set against every row."""
    value = torch.as_tensor(value).to(like)
    return value[..., 0] if value.shape == (*shape, 1) and shape[-1] != 1 else value


class _Bernoulli(distributions.Bernoulli):
    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(_as_targets(value, self.batch_shape, self.logits))


class _Categorical(distributions.Categorical):
    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(_as_targets(value, self.batch_shape, self.logits))


class Mixture(distributions.Distribution):
    """For each row, the equal mixture over the draws of `shift + scale * target`."""

    def __init__(
        self, likelihood: Likelihood, outputs: Tensor, shift: Any = 0.0, scale: Any = 1.0
    ) -> None:
        self._likelihood, self._outputs = likelihood, outputs
        self._components = likelihood.distribution(outputs)
        self._shift, self._scale = (torch.as_tensor(each).to(outputs) for each in (shift, scale))
        batch_shape, event_shape = self._components.batch_shape[1:], self._components.event_shape
        super().__init__(batch_shape, event_shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, Any]:
        return {}

    @property
    def support(self) -> Any:
        return self._components.support

    @property
    def mean(self) -> Tensor:
        return self._shift + self._scale * self._components.mean.mean(0)

    @property
    def variance(self) -> Tensor:
        """The noise's, plus that of the draws' means."""
        each = self._components
        return self._scale**2 * (each.variance.mean(0) + each.mean.var(0, correction=0))

    def log_prob(self, value: Tensor) -> Tensor:
        axis = -1 - len(self.batch_shape)
        by_draw = self._likelihood.log_prob(self._outputs, self._for_each_draw(value))
        log_scale = self._scale.log().expand(self.event_shape).sum()
        return by_draw.logsumexp(axis) - by_draw.new_tensor(len(self._outputs)).log() - log_scale

    def cdf(self, value: Tensor) -> Tensor:
        return self._components.cdf(self._for_each_draw(value)).mean(-1 - len(self.batch_shape))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Each row picks a draw of its own. For joint samples, start from the draws' outputs."""
        by_row, count = self._outputs.flatten(1, -2), torch.Size(sample_shape).numel()
        draws, rows = by_row.shape[:2]
        picks = torch.randint(draws, (count, rows), device=by_row.device)
        chosen = by_row.detach()[picks, torch.arange(rows, device=by_row.device)]
        values = self._likelihood.distribution(chosen).sample()
        return self._shift + self._scale * values.reshape(self._extended_shape(sample_shape))

    def _for_each_draw(self, value: Tensor) -> Tensor:
        shape = self.batch_shape + self.event_shape
        standard = (_as_targets(value, shape, self._outputs) - self._shift) / self._scale
        whole = standard.expand(torch.broadcast_shapes(standard.shape, shape))
        return whole.unsqueeze(-1 - len(shape))
