"""Running a module, or one of its layers, with the weights of several members at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from bdlrun.core.network.adoption import is_altered
from bdlrun.core.network.held_values import HeldValues
from bdlrun.core.network.isolation import restoring_attributes
from bdlrun.core.network.named_inputs import are_transformed, require_grad
from bdlrun.core.network.slots import Slot


class Stage:
    """A part of the network whose output is all that the later parts see.

    Attributes:
        module: That part.
        slots: The place in theta of each of its inferred tensors. A tied tensor is listed under
            each of its names, and a layer that is used twice is listed once.
    """

    def __init__(
        self,
        module: nn.Module,
        slots_by_id: Mapping[int, Slot],
        channels_last: bool,
        held: HeldValues,
    ) -> None:
        """`slots_by_id` has the whole network's slots in order, by the `id` of their tensors."""
        self.module = module
        self.slots = {
            name: slots_by_id[id(tensor)]
            for path, layer in module.named_modules()
            for name, tensor in layer.named_parameters(path, recurse=False, remove_duplicate=False)
            if id(tensor) in slots_by_id
        }
        self._layers = list(module.modules())
        self._channels_last = channels_last
        self._held = held if held.count else None

        all_slots = list(slots_by_id.values())
        names = {slot.name for slot in self.slots.values()}
        positions = [position for position, slot in enumerate(all_slots) if slot.name in names]
        # From its first slot to its last, with any that lie between.
        self._spanned = all_slots[positions[0] : positions[-1] + 1] if positions else []

    def on_shared_rows(self, theta: Tensor, rows: Any) -> Tensor:
        """Gives `[members, rows, ...]`, or `[1, rows, ...]` if the stage has no inferred weight."""
        weights = self._weights(theta)
        if len(theta) == 1 or not weights:
            of_one_member = {name: tensor.squeeze(0) for name, tensor in weights.items()}
            outputs = self._call(of_one_member, self._in_fast_layout(rows))
            return without_idle_graph(outputs[None], theta, rows)
        if self._is_plain_linear():
            # This is one wide product. vmap would make a narrow one for each member, far slower.
            weight, bias = (tensor.flatten(0, 1) for tensor in weights.values())
            units = nn.functional.linear(rows, weight, bias)
            return units.unflatten(-1, (len(theta), -1)).movedim(-2, 0)
        return vmap(self._call, in_dims=(0, None))(weights, rows)

    def __call__(self, theta: Tensor, inputs: Tensor) -> Tensor:
        """Takes `[members, rows, ...]`, or `[1, rows, ...]` for rows that all members share."""
        if len(inputs) == 1:
            return self.on_shared_rows(theta, inputs[0])
        return vmap(self._call)(self._weights(theta), inputs)

    def _call(self, weights: dict[str, Tensor], rows: Any) -> Tensor:
        with restoring_attributes(self._layers):
            if not weights:
                return self.module(rows)
            return functional_call(self.module, weights, (rows,), tie_weights=False)

    def _weights(self, theta: Tensor) -> dict[str, Tensor]:
        """Gives each of the module's inferred tensors, with the members as its first dimension."""
        if not (spanned := self._spanned):
            return {}
        if self._held is not None:
            theta = self._held(theta)
        # One split is one autograd node. A slice for each tensor would allocate a gradient of the
        # size of theta for each.
        values = theta[:, spanned[0].span.start : spanned[-1].span.stop]
        pieces = values.split([slot.shape.numel() for slot in spanned], dim=1)
        by_name = {slot.name: piece for slot, piece in zip(spanned, pieces, strict=True)}
        return {
            name: by_name[slot.name].view(len(theta), *slot.shape)
            for name, slot in self.slots.items()
        }

    def _is_plain_linear(self) -> bool:
        return (
            type(self.module) is nn.Linear
            and list(self.slots) == ["weight", "bias"]
            and not is_altered(self.module)
        )

    def _in_fast_layout(self, rows: Any) -> Any:
        if self._channels_last and isinstance(rows, Tensor) and rows.ndim == 4:
            return with_channels_last(rows)
        return rows


def with_channels_last(pictures: Tensor) -> Tensor:
    """Gives `[..., channels, height, width]` with each pixel's channels side by side in memory."""
    # Unlike torch's own conversion, this also marks pictures that have one channel.
    return torch.stack(pictures.unbind(-3), -1).movedim(-1, -3)


def are_traced(values: Any) -> bool:
    """Tells whether autograd, `torch.func` or `torch.export` is following these rows or weights."""
    return require_grad(values) or are_transformed(values) or torch.compiler.is_exporting()


def without_idle_graph(outputs: Tensor, *arguments: Any) -> Tensor:
    """Drops a graph that reaches no argument, as when a hook marks a value for a gradient."""
    is_idle = outputs.requires_grad and not any(map(are_traced, arguments))
    return outputs.detach() if is_idle else outputs


def in_turn(stages: Sequence[Stage], theta: Tensor, rows: Any) -> Tensor:
    """Passes rows that all members share through one stage after another."""
    values = stages[0].on_shared_rows(theta, rows)
    for stage in stages[1:]:
        values = stage(theta, values)
    return values


@torch.no_grad()
def inputs_can_be_kept(stages: Sequence[Stage], rows: Tensor) -> bool:
    """Tells whether each stage takes one tensor with a row per row, and leaves it as it was."""
    values = rows.clone()
    versions = []
    for stage in stages:
        if not isinstance(values, Tensor) or len(values) != len(rows):
            return False
        if stage.slots:
            versions.append((values, values._version))
        values = stage.module(values)
    return all(tensor._version == version for tensor, version in versions)
