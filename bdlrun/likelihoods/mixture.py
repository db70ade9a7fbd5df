"""The flexible likelihood: a mixture of Gaussians on a warped scale, for a recorded target."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self, final

import numpy as np
import torch
from torch import Tensor, distributions
from torch.nn import functional
from torch.special import ndtr, ndtri

from bdlrun import checks
from bdlrun.checks import positive, setting
from bdlrun.core.devices import precise
from bdlrun.core.kernel_layout import LOG_ROOT_TWO_PI, NARROW_INTERVAL, KernelForm
from bdlrun.likelihoods.base import Level, Likelihood, root_of_cdf
from bdlrun.likelihoods.noise import MIN_NOISE_STD, MeanAndNoise, log_normal_cdf
from bdlrun.likelihoods.target_map import TargetMap
from bdlrun.likelihoods.warp import Warp

# The normal's mass beyond so many deviations counts for nothing, and its slope would overflow.
_FAR = 40.0


def log_mean_density(a: Tensor, b: Tensor) -> Tensor:
    """The logarithm of the standard normal density's mean from a to b, which may be equal."""
    dtype, a, b = a.dtype, precise(a), precise(b)
    t, half_width = (a + b) / 2, (b - a) / 2
    is_narrow = half_width * t.abs().clamp(min=1) < NARROW_INTERVAL
    # Each form gets harmless values where the other is used, or its gradient would be NaN there.
    t, half_width = t.where(is_narrow, 0), half_width.where(is_narrow, 0)
    by_series = half_width.square() * (t.square() - 1) / 6 - t.square() / 2 - LOG_ROOT_TWO_PI
    a, b = a.where(~is_narrow, -1), b.where(~is_narrow, 1)
    # Mirrored into the left tail, both probabilities are small, and keep their digits.
    near = b.minimum(-a)
    far = a.minimum(-b).maximum(near.clamp(max=0) - _FAR)
    log_far, log_near = log_normal_cdf(far), log_normal_cdf(near)
    log_ratio = (log_far - log_near).clamp(max=-NARROW_INTERVAL / 10)
    by_difference = log_near + (-log_ratio.expm1()).log() - (b - a).log()
    return by_series.where(is_narrow, by_difference).to(dtype)


@final
@dataclass(kw_only=True)
class Mixture(MeanAndNoise):
    """A mixture of Gaussians for a latent value, from which the recorded target follows.

    The target is that value unwarped, rounded to its step and clipped to its bounds, all of which
    are read off the training rows. So it serves long tails, piles at zero, counts, proportions and
    several branches. Its likelihood is the probability of the target's interval, divided by the
    step, so no density can spike on a tie.

    It takes three outputs for each component. First come the means, of which the second and later
    ones are relative to the first. Then come the deviations before a softplus, and then the logits
    of the weights. The later means stay within the range of the training targets, unless the first
    has left it, and no deviation exceeds a quarter of that range. A single component takes the
    outputs of a `Gaussian`.

    Args:
        components: The number of Gaussians.
        noise_std: As for `Gaussian`, with a single component. Several predict their deviations.
        min_std: This is added to each inferred deviation.
        maps: For each target, its bounds, step and warp. Leave it empty, and bdlrun fits them.
    """

    kind = "mixture"
    components: int = setting(3, positive)
    min_std: float = setting(MIN_NOISE_STD, positive)
    maps: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.components > 1:
            is_predicted = self.noise_std in (None, "auto")
            expected = "null with several components, whose deviations the network predicts"
            checks.require(is_predicted, "likelihood.noise_std", self.noise_std, expected)
            self.outputs, self.has_noise = 3 * self.components, False
        self._maps = [TargetMap.from_dict(stored) for stored in self.maps] or [TargetMap()]
        lowest, highest, widest = zip(*(each.confines for each in self._maps), strict=True)
        self._confines = min(lowest), max(highest), max(widest)
        self.are_targets_points = not any(each.recording.step for each in self._maps)
        self.step = self._maps[0].recording.step

    @property
    def target_map(self) -> TargetMap:
        """The map of its first target, for where there is only one."""
        return self._maps[0]

    def with_maps(self, maps: list[TargetMap]) -> Self:
        return replace(self, maps=[asdict(target_map) for target_map in maps])

    def as_one_gaussian(self) -> Self:
        """An unwarped Gaussian for the same recorded targets, whose scores compare with its own."""
        maps = [replace(target_map, warp=Warp()) for target_map in self._maps]
        return type(self)(components=1).with_maps(maps)

    def of_target(self, index: int) -> Likelihood:
        single = replace(self, maps=self.maps[index : index + 1])
        single._confines = self._confines  # All targets were fitted within the same ones.
        return single

    def allows(self, targets: Tensor) -> Tensor:
        return self.by_map(TargetMap.is_within_bounds, targets)

    @property
    def kernel_form(self) -> KernelForm:
        form = self._kernel_form(df=0.0)
        return form._replace(components=self.components, confines=self._confines)

    def kernel_columns(self, targets: Tensor) -> tuple[Tensor, ...]:
        return self.by_map(TargetMap.intervals, targets)

    def by_map(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """Applies a method of each target's map. Several targets are the tensors' last axis."""
        if len(self._maps) == 1:
            return function(self._maps[0], *tensors)
        results = [
            function(target_map, *(tensor[..., index] for tensor in tensors))
            for index, target_map in enumerate(self._maps)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results, -1)
        return tuple(torch.stack(parts, -1) for parts in zip(*results, strict=True))

    def parameters(self, outputs: Tensor) -> Tensor:
        """The components' means, then their deviations, and then their weights' logarithms."""
        if self.components == 1:
            mean, std = self.mean_and_std(outputs)
            return torch.stack([mean, std, torch.zeros_like(mean)])
        means, stds, logits = outputs[..., : self.outputs].movedim(-1, 0).chunk(3)
        first, (lowest, highest, widest) = means[:1], self._confines
        later = (first + means[1:]).clamp(first.clamp(max=lowest), first.clamp(min=highest))
        stds = (functional.softplus(stds) + self.min_std).clamp(max=widest)
        return torch.cat(
            [first, later, self.with_known_noise(stds, outputs), logits.log_softmax(0)]
        )

    def log_survival(self, outputs: Tensor, targets: Tensor) -> Tensor:
        means, stds, log_weights = self.parameters(outputs).chunk(3)
        limit = self.target_map.limit_of_censored(targets.to(means.dtype))
        return (log_weights + log_normal_cdf((means - limit) / stds)).logsumexp(0)

    def from_parameters(self, parameters: Tensor) -> "RecordedMixture":
        return RecordedMixture(self, parameters)

    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        shape, dtype = parameters.shape[1:], parameters.dtype
        uniform, normal = rng.random(shape).astype(dtype), rng.standard_normal(shape).astype(dtype)
        mixture = self.from_parameters(torch.tensor(parameters))
        return mixture.from_noise(torch.from_numpy(uniform), torch.from_numpy(normal)).numpy()

    def cdf(self, parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        return self.from_parameters(torch.as_tensor(parameters)).cdf(torch.tensor(values)).numpy()

    def mixture_quantile(self, parameters: np.ndarray, level: Level) -> np.ndarray:
        """The target rises with the latent value, whose distribution function has no jumps."""
        by_row = torch.as_tensor(parameters)

        def cdf(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
            mixtures = self.from_parameters(by_row[:, rows])
            return mixtures.latent_cdf(torch.tensor(points)[:, None]).mean(1).numpy()

        means, stds, _ = by_row.chunk(3)
        quantiles = means + ndtri(torch.tensor(level, dtype=torch.float64)).reshape(-1, 1) * stds
        bracket = (quantiles - stds).amin((0, 2)).numpy(), (quantiles + stds).amax((0, 2)).numpy()
        latent = torch.from_numpy(root_of_cdf(cdf, level, *bracket))
        return self.target_map.target_of(latent).numpy()


class RecordedMixture(distributions.Distribution):
    """Each row's distribution under a `Mixture`. The components are its parameters' first axis."""

    def __init__(self, likelihood: Mixture, parameters: Tensor) -> None:
        self._by_map, self._are_points = likelihood.by_map, likelihood.are_targets_points
        self.means, self.stds, self.log_weights = parameters.chunk(3)
        super().__init__(parameters.shape[1:], validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, Any]:
        return {}

    @property
    def support(self) -> Any:
        return distributions.constraints.real

    @property
    def mean(self) -> Tensor:
        return self._moments[0].to(self.means.dtype)

    @property
    def variance(self) -> Tensor:
        first, second = self._moments
        return (second - first.square()).clamp(min=MIN_NOISE_STD**2).to(self.means.dtype)

    @cached_property
    def _moments(self) -> tuple[Tensor, ...]:
        # The variance is a small difference of large moments, so they are taken in float64.
        weights = precise(self.log_weights).softmax(0)
        moments = self._by_map(TargetMap.moments, precise(self.means), precise(self.stds))
        return tuple((weights * moment).sum(0) for moment in moments)

    def log_prob(self, value: Tensor) -> Tensor:
        lower, upper, offset = self._by_map(TargetMap.intervals, value.to(self.means.dtype))
        means, stds, log_weights = self._parameters_against(value)
        if self._are_points:
            log_densities = -0.5 * ((lower - means) / stds).square() - LOG_ROOT_TWO_PI
        else:
            log_densities = log_mean_density((lower - means) / stds, (upper - means) / stds)
        return (log_weights + log_densities - stds.log()).logsumexp(0) + offset

    def cdf(self, value: Tensor) -> Tensor:
        return self.latent_cdf(self._by_map(TargetMap.latent_limit, value))

    def latent_cdf(self, latent: Tensor) -> Tensor:
        means, stds, log_weights = self._parameters_against(latent)
        return (log_weights.exp() * ndtr((latent - means) / stds)).sum(0).clamp(max=1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        like = self.means.new_empty(self._extended_shape(sample_shape))
        with torch.no_grad():
            return self.from_noise(torch.rand_like(like), torch.randn_like(like))

    def from_noise(self, uniform: Tensor, normal: Tensor) -> Tensor:
        """The targets that follow if `uniform` picks a component, and `normal` a value in it."""
        means, stds, log_weights = self._parameters_against(uniform)
        latent, before = means[0] + stds[0] * normal, log_weights[0].exp()
        for mean, std, log_weight in zip(means[1:], stds[1:], log_weights[1:], strict=True):
            latent = latent.where(uniform < before, mean + std * normal)
            before = before + log_weight.exp()
        return self._by_map(TargetMap.target_of, latent)

    def _parameters_against(self, values: Tensor) -> list[Tensor]:
        """Gives the parameters so many axes that the values broadcast behind the components."""
        added = [1] * max(0, values.ndim - len(self.batch_shape))
        shape = (-1, *added, *self.batch_shape)
        return [part.reshape(shape) for part in (self.means, self.stds, self.log_weights)]
