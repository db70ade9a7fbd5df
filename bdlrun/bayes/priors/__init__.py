"""Priors. Each formula stands in its class, and otherwise only in kernels that ask for it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bdlrun.bayes import shared_noise
from bdlrun.bayes.network import FlatNetwork, Slot
from bdlrun.bayes.priors.base import Prior
from bdlrun.bayes.priors.gaussian import GaussianPrior
from bdlrun.bayes.priors.with_noise import WithNoise
from bdlrun.errors import UsageError
from bdlrun.settings import PriorSettings
from bdlrun.settings.checks import flatten
from bdlrun.settings.conf_folder import named_class
from bdlrun.support.wording import listed

__all__ = ["GaussianPrior", "Prior", "build_prior"]


def build_prior(settings: PriorSettings, network: FlatNetwork, given: Any = None) -> Prior:
    """`given` is a distribution that was given in Python."""
    slots = [slot for slot in network.slots if slot.name != shared_noise.NAME]
    size, fresh_layer = slots[-1].span.stop, f"{getattr(network.module, 'fresh_layer', '')}."
    mean = torch.zeros(size)
    for slot in slots if settings.mean == "weights" else ():
        mean[slot.span] = 0 if slot.name.startswith(fresh_layer) else network.given[slot.span]
    prior = named_class("prior", settings.kind).of(settings, mean.to(network.device), given)
    if settings.layers or settings.scaling != "none":
        variances = _variances(settings, prior.variance, slots, network.module)
        prior = replace(prior, spread=(variances / prior.variance).sqrt().to(network.device))
    if size == network.size:
        return prior
    centre = torch.full((network.size - size,), shared_noise.PRIOR_MEAN, device=network.device)
    return WithNoise.of(prior, GaussianPrior(shared_noise.PRIOR_VARIANCE, centre))


def _variances(
    settings: PriorSettings, usual: float, slots: list[Slot], module: nn.Module
) -> Tensor:
    variances = torch.full((slots[-1].span.stop,), usual)
    for slot in slots if settings.scaling == "fan_in" else ():
        # An embedding takes one input at a time, and a bias has none to be divided by.
        if not isinstance(module.get_submodule(slot.owner), nn.Embedding):
            variances[slot.span] /= slot.shape[1:].numel()
    # The longer of two names is the more particular, and wins.
    for name, variance in sorted(flatten(settings.layers), key=lambda pair: len(pair[0])):
        named = [slot for slot in slots if f"{slot.name}.".startswith(f"{name}.")]
        if not named:
            layers = list(dict.fromkeys(slot.owner or slot.name for slot in slots))
            raise UsageError(
                f"prior.layers.{name} names nothing that is inferred. The layers are "
                f"{listed(layers, 30)}. Name one, as in +prior.layers.{layers[-1]}={variance}."
            )
        for slot in named:
            variances[slot.span] = variance
    return variances
