"""One network for each draw of the weights, as a module that is differentiable in its inputs."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap, functional_call, vmap
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.checkpoint import checkpoint

from bdlrun.core.network.copying import copied
from bdlrun.core.network.flat import FlatNetwork
from bdlrun.core.network.linearised import by_two_backward_passes, first_order
from bdlrun.core.network.weights import assign

_VALUES_AT_ONCE = 8_000_000
# Above so many in all, a backward pass computes the activations again, and none are kept for it.
_VALUES_KEPT_FOR_BACKWARD = 100_000_000


def dtype_of(module: nn.Module) -> torch.dtype:
    """Draws are made in float32, but those for a module in float64 are handed over in that."""
    is_double = any(tensor.dtype == torch.float64 for tensor in module.parameters())
    return torch.float64 if is_double else torch.float32


class DrawnNetworks(nn.Module):
    """With `centres`, each draw computes the network linearised at its own one."""

    theta: Tensor
    centres: Tensor | None

    def __init__(
        self,
        network: FlatNetwork,
        theta: Tensor,
        centres: Tensor | None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        # Copied together, so that they still share their tensors. A frozen body runs only once.
        parts = {
            "whole": network.module,
            "body": network.body or nn.Identity(),
            "head": network.whole.module,
            "inferred": nn.ParameterList(network.parameters),
        }
        self.parts: Any = copied(nn.ModuleDict(parts), dtype).requires_grad_(False)
        self.register_buffer("theta", theta)
        self.register_buffer("centres", centres)
        self.slots, self._head_slots = network.slots, network.whole.slots
        self._values_of_a_row = network.row_cost.values
        self._can_batch, self._batches_well = network.can_batch, network.batches_well
        self._is_functional = network.swaps_weights if centres is None else network.takes_transforms
        self.to(network.device, dtype)

    def forward(self, x: Any) -> Tensor:
        """`[draws, rows, outputs]`."""
        if torch.compiler.is_exporting() and self._can_batch:  # as one graph, for any batch size
            return self._outputs(slice(None), self.parts["body"](x))
        return torch.cat([*self.in_groups(x)])

    def in_groups(self, x: Any) -> Iterator[Tensor]:
        """The same for a few draws at a time, so that their activations fit in memory."""
        features, draws = self.parts["body"](x), len(self.theta)
        tensors, structure = tree_flatten(features)  # several, for named inputs
        values = len(tensors[0]) * self._values_of_a_row
        size = max(1, _VALUES_AT_ONCE // max(1, values)) if self._batches_well else 1
        at_once = max(1, _VALUES_AT_ONCE // self._values_of_a_row)
        pieces = zip(*(each.split(at_once) for each in tensors), strict=True)
        chunks = [tree_unflatten(list(piece), structure) for piece in pieces]
        recomputes = _require_grad(features) and draws * values > _VALUES_KEPT_FOR_BACKWARD
        # Under `torch.func`, whose tensors are wrapped, nothing can be computed again.
        recomputes &= self._is_functional and all(debug_unwrap(each) is each for each in tensors)
        for first in range(0, draws, size):
            group = slice(first, first + size)
            if recomputes:
                parts = [checkpoint(self._outputs, group, x, use_reentrant=False) for x in chunks]
            else:
                parts = [self._outputs(group, x) for x in chunks]
            yield torch.cat(parts, 1)

    def with_weights(self, theta: Tensor) -> Any:
        """A copy of the parts that holds these weights."""
        parts: Any = copied(self.parts, theta.dtype).to(theta.device)
        assign(list(parts["inferred"]), theta)
        parts["inferred"].requires_grad_()
        return parts

    def take(self, positions: list[int]) -> "DrawnNetworks":
        some = copy.copy(self)
        some._buffers = {
            name: None if draws is None else draws[positions]
            for name, draws in self._buffers.items()
        }
        some._modules = {"parts": copied(self.parts, self.theta.dtype).to(self.theta.device)}
        return some

    def _outputs(self, group: slice, x: Any) -> Tensor:
        theta, centres = self.theta[group], None if self.centres is None else self.centres[group]
        if not self._is_functional:
            return torch.cat([self._by_a_copy(i, x) for i in range(len(self.theta))[group]])
        if centres is None:
            return self._by_functional_call(theta, x)
        return first_order(lambda at: self._by_functional_call(at, x), centres, theta)

    def _by_functional_call(self, theta: Tensor, x: Any) -> Tensor:
        def network(own: Tensor) -> Tensor:
            tensors = {name: own[s.span].view(s.shape) for name, s in self._head_slots.items()}
            return functional_call(self.parts["head"], tensors, (x,), tie_weights=False)

        return vmap(network)(theta) if len(theta) > 1 else network(theta[0])[None]

    def _by_a_copy(self, draw: int, x: Any) -> Tensor:
        """For a module that reaches its weights in a way that `torch.func` cannot follow."""
        theta = self.theta[draw]
        if self.centres is None:
            return self.with_weights(theta)["head"].requires_grad_(False)(x)[None]
        parts = self.with_weights(centre := self.centres[draw])
        offsets = (theta - centre)[None]
        outputs = by_two_backward_passes(parts["head"], list(parts["inferred"]), offsets, x)
        return outputs if _require_grad(x) and torch.is_grad_enabled() else outputs.detach()


def _require_grad(inputs: Any) -> bool:
    return any(each.requires_grad for each in tree_leaves(inputs))
