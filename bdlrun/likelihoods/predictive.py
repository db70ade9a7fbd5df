"""The posterior predictive of draws that are at hand, as a `torch.distributions` object."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, distributions

from bdlrun.likelihoods.base import ClassLikelihood, Likelihood, Several, ValueLikelihood

# A round number has at most so many digits after the first of the targets' deviation.
_DIGITS_OF_THE_SCALE = 3
# A standardised value that has passed through float32 may be off by this fraction.
_FLOAT32_ROUNDING = 3e-7


def over_classes(likelihood: Likelihood, groups: Iterable[Tensor]) -> distributions.Distribution:
    """Averages the draws' class probabilities. Each group is `[some draws, rows, outputs]`."""
    single = cast(ClassLikelihood, likelihood.of_one_target)
    log_total = None
    for outputs in groups:
        if isinstance(likelihood, Several):
            outputs = likelihood.by_target(outputs)
        log_sum = single.logits(outputs).log_softmax(-1).logsumexp(0)
        log_total = log_sum if log_total is None else log_total.logaddexp(log_sum)
    assert log_total is not None
    if log_total.shape[-1] == 2 and (single.kind == "bernoulli" or isinstance(likelihood, Several)):
        return _Bernoulli(logits=log_total[..., 1] - log_total[..., 0])
    return _Categorical(logits=log_total)


def in_target_units(standard: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Gives `shift + scale * standard`, in which a count of 3 is 3 and a bound of 0 is 0 again.

    A value moves to a round number only if it lies within its own rounding error of that.
    """
    values = shift + scale * standard
    per_unit = 10 ** (_DIGITS_OF_THE_SCALE - scale.log10().floor())
    rounded = (values * per_unit).round() / per_unit
    error = _FLOAT32_ROUNDING * scale * standard.abs().clamp(min=1)
    return rounded.where((values - rounded).abs() < error, values)


def _as_targets(value: Any, shape: torch.Size, like: Tensor) -> Tensor:
    """Flattens a column of targets, which would otherwise be broadcast against every row."""
    value = torch.as_tensor(value).to(like)
    return value[..., 0] if value.shape == (*shape, 1) and shape[-1] != 1 else value


class _Bernoulli(distributions.Bernoulli):
    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(_as_targets(value, self.batch_shape, self.logits))


class _Categorical(distributions.Categorical):
    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(_as_targets(value, self.batch_shape, self.logits))


class PredictiveMixture(distributions.Distribution):
    """For each row, the equal mixture over the draws of `shift + scale * target`."""

    def __init__(
        self, likelihood: Likelihood, outputs: Tensor, shift: Any = 0.0, scale: Any = 1.0
    ) -> None:
        """`outputs` is `[draws, rows, outputs]`."""
        self._likelihood = likelihood
        self._outputs = outputs
        self._components = likelihood.distribution(outputs)
        self._shift = torch.as_tensor(shift).to(outputs)
        self._scale = torch.as_tensor(scale).to(outputs)
        batch_shape = self._components.batch_shape[1:]
        super().__init__(batch_shape, self._components.event_shape, validate_args=False)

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
        return self.data_variance + self.model_variance

    @property
    def data_variance(self) -> Tensor:
        """The mean, over the draws, of the noise's variance."""
        return self._scale**2 * self._components.variance.mean(0)

    @property
    def model_variance(self) -> Tensor:
        """The variance of the draws' means."""
        return self._scale**2 * self._components.mean.var(0, correction=0)

    def log_prob(self, value: Tensor) -> Tensor:
        by_draw = self._likelihood.log_prob(self._outputs, self._for_each_draw(value))
        log_draws = by_draw.new_tensor(len(self._outputs)).log()
        log_scale = self._scale.log().expand(self.event_shape).sum()
        return by_draw.logsumexp(-1 - len(self.batch_shape)) - log_draws - log_scale

    def cdf(self, value: Tensor) -> Tensor:
        return self._components.cdf(self._for_each_draw(value)).mean(-1 - len(self.batch_shape))

    def solve_quantile(self, level: float) -> np.ndarray:
        """Solves for each row's quantile, for one target and outputs on the CPU."""
        likelihood = cast(ValueLikelihood, self._likelihood)
        parameters = likelihood.parameters(self._outputs.transpose(0, 1).contiguous())
        standard = likelihood.mixture_quantile(parameters.numpy(), level)
        return in_target_units(torch.from_numpy(standard), self._shift, self._scale).numpy()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Each row picks a draw of its own. For joint samples, start from the draws' outputs."""
        outputs = self._outputs.detach().flatten(1, -2)
        draws, rows = outputs.shape[:2]
        count = torch.Size(sample_shape).numel()
        picks = torch.randint(draws, (count, rows), device=outputs.device)
        picked = outputs[picks, torch.arange(rows, device=outputs.device)]
        values = self._likelihood.distribution(picked).sample()
        return in_target_units(
            values.reshape(self._extended_shape(sample_shape)), self._shift, self._scale
        )

    def _for_each_draw(self, value: Tensor) -> Tensor:
        """Standardises targets, and gives them a dimension that broadcasts against the draws."""
        shape = self.batch_shape + self.event_shape
        standard = (_as_targets(value, shape, self._outputs) - self._shift) / self._scale
        for_all_rows = standard.expand(torch.broadcast_shapes(standard.shape, shape))
        return for_all_rows.unsqueeze(-1 - len(shape))
