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
    """All that a method knows of the prior. `family` is the distribution of one weight."""

    family: Prior
    mean: Tensor

    @abstractmethod
    def log_prob(self, theta: Tensor) -> Tensor:
        """The log-density of each coordinate, so that Gibbs can sum those of a block."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> Tensor:
        """One draw, as a float32 vector on the CPU."""

    @abstractmethod
    def add_gradient(
        self, total: Tensor, theta: Tensor, weight: float, anchors: Tensor | None
    ) -> None:
        """Adds `weight` times the log-density's gradient. `anchors` take the place of the mean."""

    @abstractmethod
    def marginal(self, count: int) -> "PriorDensity":
        """The prior of `count` evenly spread coordinates, on the CPU."""

    @abstractmethod
    def with_variances(self, variances: Tensor) -> "PriorDensity":
        """This prior with a new variance for each coordinate. A shared noise keeps its own."""

    @abstractmethod
    def tempered(self, temperature: float) -> "PriorDensity":
        """This density to the power 1 / temperature."""

    @property
    @abstractmethod
    def relative_std(self) -> Tensor | float:
        """Each coordinate's standard deviation, divided by `std`."""

    @property
    def variance(self) -> float:
        return self.family.variance

    @property
    def std(self) -> float:
        return math.sqrt(self.variance)

    @property
    def kernel_form(self) -> KernelForm | None:
        """Names the formula to the kernels that take whole steps. With None, they are not used."""
        return None

    def variances(self) -> Tensor:
        """The variance of each coordinate."""
        return self.variance * self.relative_std**2 * torch.ones_like(self.mean)

    def log_density(self, theta: Tensor) -> Tensor:
        """The log-density of whole vectors, up to a constant."""
        return self.log_prob(precise(theta)).sum(-1)

    def log_ratio(self, proposed: Tensor, current: Tensor) -> Tensor:
        """log p(proposed) - log p(current), by coordinate."""
        return self.log_prob(proposed) - self.log_prob(current)


@dataclass(frozen=True)
class Weights(PriorDensity):
    """Independent weights of one family, each with its own mean and standard deviation."""

    # Each coordinate's standard deviation, divided by `std`. None is 1 for all.
    spread: Tensor | None = None

    def __post_init__(self) -> None:
        _ = self._stds  # computed now, so that it is not done inside a step that is being recorded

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

    def marginal(self, count: int) -> Self:
        chosen = np.linspace(0, len(self.mean) - 1, count).astype(int)
        spread = None if self.spread is None else self.spread.cpu()[chosen]
        return replace(self, mean=self.mean.cpu()[chosen], spread=spread)

    def with_variances(self, variances: Tensor) -> "Weights":
        return Weights(self.family, self.mean, (variances / self.variance).sqrt())

    def tempered(self, temperature: float) -> Self:
        return replace(self, family=self.family.tempered(temperature))


class CentredGaussian(Weights):
    """A Gaussian with mean 0 and one variance for all weights, which takes fewer operations."""

    @property
    def kernel_form(self) -> KernelForm:
        return KernelForm("centred_gaussian", 1 / self.variance)

    def sample(self, rng: np.random.Generator) -> Tensor:
        return torch.from_numpy(self.family.standard_sample(len(self.mean), rng)) * self.std

    def log_density(self, theta: Tensor) -> Tensor:
        # A resumed chain compares this with the value in its checkpoint, so add no constant.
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
        totals, thetas = self._parts(total), self._parts(theta)
        centres = (None, None) if anchors is None else self._parts(anchors)
        self.weights.add_gradient(totals[0], thetas[0], weight, centres[0])
        self.noise.add_gradient(totals[1], thetas[1], weight, centres[1])

    @cached_property
    def relative_std(self) -> Tensor:
        variances = torch.cat([self.weights.variances(), self.noise.variances()])
        return (variances / self.variance).sqrt()

    @property
    def kernel_form(self) -> KernelForm | None:
        """The noise's prior is Gaussian, and a kernel computes one family."""
        return self.family.kernel_form if isinstance(self.family, Gaussian) else None

    def marginal(self, count: int) -> PriorDensity:
        if count < len(self.mean):
            return self.weights.marginal(count)
        weights = self.weights.marginal(count - len(self.noise.mean))
        return WithNoise.of(weights, self.noise.marginal(len(self.noise.mean)))

    def with_variances(self, variances: Tensor) -> PriorDensity:
        return WithNoise.of(self.weights.with_variances(self._parts(variances)[0]), self.noise)

    def tempered(self, temperature: float) -> PriorDensity:
        return WithNoise.of(self.weights.tempered(temperature), self.noise.tempered(temperature))


def density_on(network: FlatNetwork, prior: Prior) -> PriorDensity:
    """The prior over this network's parameters. A variance that is yet to be learned is 1."""
    prior, device = prior.loaded(), network.device
    prior = replace(prior, variance=1.0) if prior.variance == "auto" else prior
    slots = _module_slots(network)
    size = slots[-1].span.stop
    # A last layer that was made anew has no pretrained weights to centre the prior on.
    fresh_layer = f"{getattr(network.module, 'fresh_layer', '')}."
    mean, spread = torch.zeros(size), None
    for slot in slots:
        if prior.mean == "weights" and not slot.name.startswith(fresh_layer):
            mean[slot.span] = network.given[slot.span]
    if prior.layers or prior.scaling != "none":
        spread = (_variances(prior, slots, network.module) / prior.variance).sqrt().to(device)
    is_centred = isinstance(prior, Gaussian) and spread is None and not mean.any()
    density_class = CentredGaussian if is_centred else Weights
    weights = density_class(prior, (mean + prior.centre).to(device), spread)
    if size == network.size:
        return weights
    centre = torch.full((network.size - size,), shared_noise.PRIOR_MEAN, device=device)
    return WithNoise.of(weights, Weights(Gaussian(variance=shared_noise.PRIOR_VARIANCE), centre))


def _variances(prior: Prior, slots: list[Slot], module: nn.Module) -> Tensor:
    """Each parameter's variance, after `prior.scaling` and `prior.layers`."""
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
    """The parameter tensors that have no variance in `prior.layers`."""
    names = dict(flatten(prior.layers))
    slots = _module_slots(network)
    return [slot for slot in slots if not any(_is_named(slot, name) for name in names)]


def _module_slots(network: FlatNetwork) -> list[Slot]:
    return [slot for slot in network.slots if slot.name != shared_noise.NAME]


def _is_named(slot: Slot, name: str) -> bool:
    return f"{slot.name}.".startswith(f"{name}.")
