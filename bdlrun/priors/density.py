"""A prior laid over one network's flat vector of parameters."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from bdlrun.checks import flatten
from bdlrun.core.devices import precise
from bdlrun.core.kernel_layout import KernelForm
from bdlrun.core.network import shared_noise
from bdlrun.core.network.flat import FlatNetwork
from bdlrun.core.network.slots import Slot
from bdlrun.core.wording import listed
from bdlrun.errors import UsageError
from bdlrun.priors.base import Prior
from bdlrun.priors.families import Gaussian


@dataclass(frozen=True)
class PriorDensity(ABC):
    """What methods know of the prior. `family` is the weights' distribution."""

    family: Prior
    mean: Tensor

    @abstractmethod
    def log_prob(self, theta: Tensor) -> Tensor:
        """By coordinate, so that Gibbs can sum a block."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> Tensor:
        """One float32 vector, on the CPU."""

    @abstractmethod
    def add_gradient(
        self, total: Tensor, theta: Tensor, weight: float, anchors: Tensor | None
    ) -> None:
        """Add `weight` times the log-density's gradient. `anchors` take the place of the mean."""

    @abstractmethod
    def of_some(self, count: int) -> "PriorDensity":
        """The prior of `count` evenly spread coordinates, on the CPU."""

    @abstractmethod
    def with_variances(self, variances: Tensor) -> "PriorDensity":
        """The same with these variances, by coordinate. A shared noise keeps its own."""

    @abstractmethod
    def tempered(self, temperature: float) -> "PriorDensity":
        """This density to the power 1 / temperature."""

    @property
    @abstractmethod
    def relative_std(self) -> Tensor | float:
        """Each coordinate's deviation over `std`."""

    @property
    def variance(self) -> float:
        return self.family.variance

    @property
    def std(self) -> float:
        return math.sqrt(self.variance)

    @property
    def kernel_form(self) -> KernelForm | None:
        """None keeps away every kernel that would compute the prior itself."""
        return None

    def variances(self) -> Tensor:
        """By coordinate."""
        return self.variance * self.relative_std**2 * torch.ones_like(self.mean)

    def log_density(self, theta: Tensor) -> Tensor:
        """Summed over the last dimension, up to a constant."""
        return self.log_prob(precise(theta)).sum(-1)

    def log_ratio(self, proposed: Tensor, current: Tensor) -> Tensor:
        """log p(proposed) - log p(current), by coordinate."""
        return self.log_prob(proposed) - self.log_prob(current)


@dataclass(frozen=True)
class Weights(PriorDensity):
    # Each coordinate's deviation over `std`. None is 1 for all.
    spread: Tensor | None = None

    def __post_init__(self) -> None:
        _ = self._stds  # now, and not inside a step that is being recorded

    @cached_property
    def _stds(self) -> Tensor:
        return self.std * self.relative_std * torch.ones_like(self.mean)

    @property
    def relative_std(self) -> Tensor | float:
        return 1.0 if self.spread is None else self.spread

    @property
    def kernel_form(self) -> KernelForm | None:
        return self.family.kernel_form

    def log_prob(self, theta: Tensor) -> Tensor:
        return self.family.standard_log_prob((theta - self.mean) / self._stds) - self._stds.log()

    def sample(self, rng: np.random.Generator) -> Tensor:
        draws = torch.from_numpy(self.family.standard_sample(len(self.mean), rng)).float()
        return self.mean.cpu() + self._stds.cpu() * draws

    def add_gradient(
        self, total: Tensor, theta: Tensor, weight: float, anchors: Tensor | None
    ) -> None:
        z = (theta - (self.mean if anchors is None else anchors)) / self._stds
        total.addcdiv_(self.family.standard_slope(z), self._stds, value=weight)

    def of_some(self, count: int) -> Self:
        chosen = np.linspace(0, len(self.mean) - 1, count).astype(int)
        spread = None if self.spread is None else self.spread.cpu()[chosen]
        return replace(self, mean=self.mean.cpu()[chosen], spread=spread)

    def with_variances(self, variances: Tensor) -> "Weights":
        return Weights(self.family, self.mean, (variances / self.variance).sqrt())

    def tempered(self, temperature: float) -> Self:
        return replace(self, family=self.family.tempered(temperature))


class CentredGaussian(Weights):
    """With one variance and no mean, fewer operations do."""

    @property
    def kernel_form(self) -> KernelForm:
        return KernelForm("centred_gaussian", 1 / self.variance)

    def sample(self, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self.family.standard_sample(len(self.mean), rng)) * self.std

    def log_density(self, theta: Tensor) -> Tensor:
        # Checkpoints hold such values, so the constant has to stay out.
        return precise(theta).square().sum(-1) / (-2 * self.variance)

    def log_ratio(self, proposed: Tensor, current: Tensor) -> Tensor:
        return (current - proposed) * (current + proposed) / (2 * self.variance)

    def add_gradient(
        self, total: Tensor, theta: Tensor, weight: float, anchors: Tensor | None
    ) -> None:
        total.sub_(theta, alpha=weight / self.variance)
        if anchors is not None:
            total.add_(anchors, alpha=weight / self.variance)


@dataclass(frozen=True)
class WithNoise(PriorDensity):
    """The weights' prior, followed by that of a noise which all rows share."""

    weights: PriorDensity
    noise: PriorDensity

    @classmethod
    def of(cls, weights: PriorDensity, noise: PriorDensity) -> "WithNoise":
        return cls(weights.family, torch.cat([weights.mean, noise.mean]), weights, noise)

    def _parts(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.tensor_split([len(self.weights.mean)], -1)

    def log_prob(self, theta: Tensor) -> Tensor:
        weights, noise = self._parts(theta)
        return torch.cat([self.weights.log_prob(weights), self.noise.log_prob(noise)], -1)

    def sample(self, rng: np.random.Generator) -> Tensor:
        return torch.cat([self.weights.sample(rng), self.noise.sample(rng)])

    def add_gradient(
        self, total: Tensor, theta: Tensor, weight: float, anchors: Tensor | None
    ) -> None:
        centres = (None, None) if anchors is None else self._parts(anchors)
        parts = (self.weights, self.noise), self._parts(total), self._parts(theta), centres
        for prior, own_total, own_theta, centre in zip(*parts, strict=True):
            prior.add_gradient(own_total, own_theta, weight, centre)

    @property
    def relative_std(self) -> Tensor:
        return (
            torch.cat([self.weights.variances(), self.noise.variances()]) / self.variance
        ).sqrt()

    @property
    def kernel_form(self) -> KernelForm | None:
        """The noise's prior is Gaussian, and a kernel computes one family."""
        return self.family.kernel_form if isinstance(self.family, Gaussian) else None

    def of_some(self, count: int) -> PriorDensity:
        if count < len(self.mean):
            return self.weights.of_some(count)
        weights = self.weights.of_some(count - len(self.noise.mean))
        return WithNoise.of(weights, self.noise.of_some(len(self.noise.mean)))

    def with_variances(self, variances: Tensor) -> PriorDensity:
        return WithNoise.of(self.weights.with_variances(self._parts(variances)[0]), self.noise)

    def tempered(self, temperature: float) -> PriorDensity:
        return WithNoise.of(self.weights.tempered(temperature), self.noise.tempered(temperature))


def density_on(network: FlatNetwork, prior: Prior) -> PriorDensity:
    """A variance that is yet to be learned counts as 1."""
    prior, device = prior.loaded(), network.device
    prior = replace(prior, variance=1.0) if prior.variance == "auto" else prior
    slots = _own_slots(network)
    size, fresh_layer = slots[-1].span.stop, f"{getattr(network.module, 'fresh_layer', '')}."
    mean, spread = torch.zeros(size), None
    for slot in slots:
        if prior.mean == "weights" and not slot.name.startswith(fresh_layer):
            mean[slot.span] = network.given[slot.span]
    if prior.layers or prior.scaling != "none":
        spread = (_variances(prior, slots, network.module) / prior.variance).sqrt().to(device)
    is_centred = isinstance(prior, Gaussian) and spread is None and not mean.any()
    form = CentredGaussian if is_centred else Weights
    weights = form(prior, (mean + prior.centre).to(device), spread)
    if size == network.size:
        return weights
    centre = torch.full((network.size - size,), shared_noise.PRIOR_MEAN, device=device)
    return WithNoise.of(weights, Weights(Gaussian(variance=shared_noise.PRIOR_VARIANCE), centre))


def _variances(prior: Prior, slots: list[Slot], module: nn.Module) -> Tensor:
    variances = torch.full((slots[-1].span.stop,), prior.variance)
    for slot in slots if prior.scaling == "fan_in" else ():
        # An embedding takes one input at a time, and a bias has none to be divided by.
        if not isinstance(module.get_submodule(slot.owner), nn.Embedding):
            variances[slot.span] /= slot.shape[1:].numel()
    # The longer of two names is the more particular, and wins.
    for name, variance in sorted(flatten(prior.layers), key=lambda pair: len(pair[0])):
        named = [slot for slot in slots if _is_named(slot, name)]
        if not named:
            layers = list(dict.fromkeys(slot.owner or slot.name for slot in slots))
            raise UsageError(
                f"prior.layers.{name} names nothing that is inferred. The layers are "
                f"{listed(layers, 30)}. Name one, as in +prior.layers.{layers[-1]}={variance}."
            )
        for slot in named:
            try:
                variances[slot.span] = torch.tensor(variance).expand(slot.shape).flatten()
            except RuntimeError:
                raise UsageError(
                    f"prior.layers.{name} has the shape {list(np.shape(variance))}, which does not "
                    f"broadcast to the {list(slot.shape)} of {slot.name}. Give one number, or a "
                    "list with one for each input of a weight matrix."
                ) from None
    return variances


def open_slots(network: FlatNetwork, prior: Prior) -> list[Slot]:
    """Those that have no variance in `prior.layers`."""
    names = dict(flatten(prior.layers))
    return [s for s in _own_slots(network) if not any(_is_named(s, name) for name in names)]


def _own_slots(network: FlatNetwork) -> list[Slot]:
    return [slot for slot in network.slots if slot.name != shared_noise.NAME]


def _is_named(slot: Slot, name: str) -> bool:
    return f"{slot.name}.".startswith(f"{name}.")
