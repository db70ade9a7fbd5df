"""State that a layer derives from its weights as it trains, such as spectral norm's vectors.

Eval mode freezes it, so every draw would be normalised as if it were the weights that were given.
The names of the classes here, and of their attributes, are part of stored digests.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from bdlrun.core.network.copying import copied
from bdlrun.core.network.weights import assign, trial_weights
from bdlrun.core.randomness import derive

# A power iteration converges within this many updates, unless its two largest values nearly tie.
_MOST_UPDATES = 500
# The state has converged once an update changes it by less than this, which is about rounding.
_TOLERANCE = 1e-6


def refresh_state(module: nn.Module, rows: Tensor) -> None:
    """Makes the module compute such state for whichever weights it holds."""
    for layer in module.modules():
        if type(layer) is _SpectralNorm:
            layer.__class__ = ExactSpectralNorm
        for hook in layer._forward_pre_hooks.values():
            if type(hook) is SpectralNorm:
                hook.__class__ = ExactSpectralNormHook
    # The vectors are no longer read, and their random values must not tell two modules apart.
    for _, *vectors in _spectral_norms(module):
        for vector in vectors:
            vector.zero_()
    for name in _layers_with_derived_state(module, rows):
        layer, settling = module.get_submodule(name), _Settling()
        layer.register_forward_pre_hook(settling.before, prepend=True, with_kwargs=True)
        layer.register_forward_hook(settling.after, always_call=True)


@torch.no_grad()
def fill_singular_vectors(module: nn.Module) -> nn.Module:
    """Computes the vectors of spectral norm, for a user's module that loads this one's state."""
    for matrix, left, right in _spectral_norms(module):
        lefts, _, rights = torch.linalg.svd(matrix, full_matrices=False)
        left.copy_(lefts[:, 0])
        right.copy_(rights[0])
    return module


@torch.no_grad()
def state_dict_with_state(module: nn.Module, rows: Tensor) -> dict[str, Tensor]:
    """Gives the state with which the user's own module computes the same. It spoils `module`."""
    fill_singular_vectors(module)
    for layer in module.modules():
        for key, hook in list(layer._forward_hooks.items()):
            if isinstance(getattr(hook, "__self__", None), _Settling):
                del layer._forward_hooks[key]
    module(rows)
    return module.state_dict()


class ExactSpectralNorm(_SpectralNorm):
    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return super().forward(weight)
        return weight / _largest_singular_value(self._reshape_weight_to_matrix(weight), self.eps)


class ExactSpectralNormHook(SpectralNorm):
    def compute_weight(self, module: nn.Module, do_power_iteration: bool) -> Tensor:
        weight = getattr(module, f"{self.name}_orig")
        return weight / _largest_singular_value(self.reshape_weight_to_matrix(weight), self.eps)


def _largest_singular_value(matrix: Tensor, least: float) -> Tensor:
    # Dividing by the largest entry keeps the Gram matrix from overflowing.
    size = matrix.detach().abs().amax().clamp(min=least)
    # A sampler may try weights that are not finite, and must get a rejection there, not an error.
    unit = (matrix / size).nan_to_num()
    gram = unit @ unit.T if len(unit) < unit.shape[1] else unit.T @ unit
    return size * torch.linalg.eigvalsh(gram.to(unit.dtype))[-1].clamp(min=1).sqrt()


def _spectral_norms(module: Any) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields each spectral norm's matrix, and the buffers for its first singular vectors."""
    for layer in module.modules():
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, ExactSpectralNormHook):
                weight, *vectors = (getattr(layer, f"{hook.name}_{s}") for s in ("orig", "u", "v"))
                yield hook.reshape_weight_to_matrix(weight), vectors[0], vectors[1]
        if isinstance(layer, nn.utils.parametrize.ParametrizationList):
            yield from _spectral_norms_in_turn(layer)


def _spectral_norms_in_turn(steps: Any) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    values = list(steps.parameters(recurse=False)) or list(steps.buffers(recurse=False))
    for step in steps if any(isinstance(step, ExactSpectralNorm) for step in steps) else ():
        if isinstance(step, ExactSpectralNorm) and values[0].ndim > 1:
            yield step._reshape_weight_to_matrix(values[0]), step._u, step._v
        values = [step(*values)]


class _Settling:
    """Hooks for any other such layer, which run it in training mode until its state converges."""

    def __init__(self) -> None:
        self._given: dict[str, Tensor] = {}
        self._is_updating = False

    def before(self, layer: nn.Module, arguments: Any, named: Any) -> None:
        if self._is_updating:
            return
        self._given = _float_buffers(layer)
        layer._buffers.update({name: tensor.clone() for name, tensor in self._given.items()})
        self._is_updating = layer.training = True
        try:
            with torch.no_grad():
                for _ in range(_MOST_UPDATES):
                    previous = _state_of(layer)
                    layer(*arguments, **named)
                    if torch.allclose(_state_of(layer), previous, _TOLERANCE, _TOLERANCE, True):
                        break
        finally:
            self._is_updating = layer.training = False

    def after(self, layer: nn.Module, *_: Any) -> None:
        """Restores the given state, so that no pass depends on the one before it."""
        if not self._is_updating:
            layer._buffers.update(self._given)
            self._given = {}


def _float_buffers(layer: nn.Module) -> dict[str, Tensor]:
    named = layer.named_buffers(recurse=False)
    return {name: tensor for name, tensor in named if tensor.is_floating_point()}


def _state_of(layer: nn.Module) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in _float_buffers(layer).values()])


@torch.no_grad()
def _layers_with_derived_state(module: nn.Module, rows: Tensor) -> list[str]:
    """Names the layers whose buffers follow the weights in training, and not the rows."""

    def trained_once(batch: Tensor, other_weights: bool = False) -> dict[str, Tensor]:
        trial = copied(module)
        if other_weights:
            tensors = [tensor for tensor in trial.parameters() if tensor.is_floating_point()]
            assign(tensors, trial_weights([t.shape for t in tensors], 1.0, derive(0, "trial")))
        for name in names:
            trial.get_submodule(name).training = True
        with torch.random.fork_rng(devices=[]):
            trial(batch.clone())
        return {name: _state_of(trial.get_submodule(name)) for name in names}

    names = [
        name
        for name, layer in module.named_modules()
        if not isinstance(layer, _NormBase)
        and any(tensor.any() for tensor in _float_buffers(layer).values())
    ]
    with suppress(Exception):  # a module need not run in training mode, or with all weights
        if names:
            usual, reweighted = trained_once(rows), trained_once(rows, other_weights=True)
            names = [name for name in names if not torch.equal(usual[name], reweighted[name])]
        if names:
            fewer = trained_once(rows[1:])
            return [name for name in names if torch.equal(usual[name], fewer[name])]
    return []
