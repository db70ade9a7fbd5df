"""A module seen as a function of one flat parameter vector."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

# Values in flight in one forward pass. A CPU is fastest when they stay in its cache.
_VALUES_AT_ONCE = {"cpu": 4_000_000}
_VALUES_AT_ONCE_ON_A_GPU = 256_000_000
# Above this size, one member alone keeps a CPU busy and batching only adds copies.
_CPU_BATCHING_LIMIT = 100_000


@dataclass(frozen=True)
class Slot:
    """Where one of the module's tensors lies in the flat vector."""

    name: str
    shape: torch.Size
    span: slice

    @property
    def owner(self) -> str:
        return self.name.rpartition(".")[0]


@dataclass(frozen=True)
class Stage:
    """A part of the network whose output is all that the later parts see."""

    module: nn.Module
    slots: dict[str, Slot]


@dataclass(frozen=True)
class RowCost:
    """Rough work and memory for one row through one network."""

    multiplications: int
    values: int


class FlatNetwork:
    def __init__(self, module: nn.Module, example: Tensor) -> None:
        """`example` is a batch of inputs, on the device where the network will run."""
        self.module = module.to(example.device).eval().requires_grad_(False)
        for layer in self.module.modules():
            if isinstance(layer, nn.RNNBase):
                layer.train()  # cuDNN differentiates these only in training mode
        self.input_shape = tuple(example.shape[1:])
        self._example, self.device = example[:2], example.device
        named = list(self.module.named_parameters())
        bounds = [0, *accumulate(tensor.numel() for _, tensor in named)]
        self.slots = [
            Slot(name, tensor.shape, slice(bounds[i], bounds[i + 1]))
            for i, (name, tensor) in enumerate(named)
        ]
        self.size = bounds[-1]
        self.whole = Stage(self.module, {slot.name: slot for slot in self.slots})

    @cached_property
    def stages(self) -> list[Stage]:
        """The children of a plain `nn.Sequential` that shares no parameters, else the whole."""
        module = self.module
        uses = len(list(module.named_parameters(remove_duplicate=False)))
        is_plain = type(module).forward is nn.Sequential.forward and uses == len(self.slots)
        if not is_plain or module._forward_hooks or module._forward_pre_hooks:
            return [self.whole]
        slots = self.whole.slots
        stages = [
            Stage(child, {key: slots[f"{name}.{key}"] for key, _ in child.named_parameters()})
            for name, child in module._modules.items()
            if child is not None
        ]
        covers_all = sum(len(stage.slots) for stage in stages) == uses
        return stages if covers_all and self._inputs_can_be_kept(stages) else [self.whole]

    def _inputs_can_be_kept(self, stages: list[Stage]) -> bool:
        """Whether each stage takes one tensor with a row per row, and leaves it as it was."""
        values, protected = self._example.clone(), []
        for stage in stages:
            if not isinstance(values, Tensor) or len(values) != len(self._example):
                return False
            if stage.slots:
                protected.append((values, values._version))
            values = stage.module(values)
        return all(tensor._version == version for tensor, version in protected)

    @cached_property
    def row_cost(self) -> RowCost:
        multiplications, values = 0, math.prod(self.input_shape)

        def count(module: nn.Module, _: Any, output: Any) -> None:
            nonlocal multiplications, values
            produced = output[0].numel() if isinstance(output, Tensor) else 0
            values += 0 if isinstance(module, nn.Flatten) else produced
            if not isinstance(module, nn.Embedding):
                for tensor in module.parameters(recurse=False):
                    positions = produced // len(torch.atleast_1d(tensor))
                    multiplications += tensor.numel() * max(1, positions)

        leaves = [m for m in self.module.modules() if next(m.children(), None) is None]
        hooks = [leaf.register_forward_hook(count) for leaf in leaves]
        try:
            self.module(self._example)
        finally:
            for hook in hooks:
                hook.remove()
        return RowCost(max(multiplications, self.size), values)

    @cached_property
    def is_convolutional(self) -> bool:
        return any(len(slot.shape) > 2 for slot in self.slots)

    @cached_property
    def batches_well(self) -> bool:
        """Whether several members are faster at once than one after another."""
        on_cpu = self.device.type == "cpu"
        if on_cpu and (self.is_convolutional or self.size > _CPU_BATCHING_LIMIT):
            return False
        return self.can_batch

    @cached_property
    def can_batch(self) -> bool:
        pair = torch.zeros(2, self.size, device=self.device)
        try:
            for inputs in (self._example[None], torch.stack([self._example] * 2)):
                self.run(self.whole, pair, inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # vmap has no rule for one of its operations
            return False
        return True

    def run(self, stage: Stage, theta: Tensor, inputs: Tensor) -> Tensor:
        """One stage for all members at once. `inputs` is `[members or 1, rows, ...]`."""
        if stage is self.whole:
            # One split is one node for autograd, where a slice apiece would fill a vector apiece.
            pieces = theta.split([slot.shape.numel() for slot in self.slots], dim=1)
        else:
            pieces = tuple(theta[:, slot.span] for slot in stage.slots.values())
        tensors = {
            name: piece.view(len(theta), *slot.shape)
            for (name, slot), piece in zip(stage.slots.items(), pieces, strict=True)
        }

        def one_member(parameters: dict[str, Tensor], rows: Tensor) -> Tensor:
            return functional_call(stage.module, parameters, (rows,))

        if len(theta) == 1:
            alone = {name: tensor.squeeze(0) for name, tensor in tensors.items()}
            return one_member(alone, self._fast_layout(inputs[0]))[None]
        if len(inputs) == 1:
            if not tensors:
                return stage.module(inputs[0])[None]
            if _is_plain_linear(stage):
                # One wide product. vmap would make a narrow one for each member, far slower.
                weight, bias = (tensor.flatten(0, 1) for tensor in tensors.values())
                units = nn.functional.linear(inputs[0], weight, bias)
                return units.unflatten(-1, (len(theta), -1)).movedim(-2, 0)
            return vmap(one_member, in_dims=(0, None))(tensors, inputs[0])
        return vmap(one_member)(tensors, inputs)

    def _fast_layout(self, inputs: Tensor) -> Tensor:
        # Asked for by the model, because `view` in another's forward would fail on it.
        if inputs.is_cpu and inputs.ndim == 4 and getattr(self.module, "channels_last", False):
            return inputs.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        return inputs

    def rows_at_once(self, members: int) -> int:
        budget = _VALUES_AT_ONCE.get(self.device.type, _VALUES_AT_ONCE_ON_A_GPU)
        hidden = self.row_cost.values - math.prod(self.input_shape)
        return max(32, budget // (members * max(hidden, 1)))

    def outputs(self, theta: Tensor, inputs: Tensor) -> Tensor:
        """`[members, rows, outputs]` for shared inputs, in pieces that fit in memory."""
        groups = []
        for group in theta.split(64 if self.batches_well else 1):
            chunks = inputs.split(self.rows_at_once(len(group)))
            groups.append(torch.cat([self._through_stages(group, rows) for rows in chunks], 1))
        return torch.cat(groups)

    def _through_stages(self, theta: Tensor, rows: Tensor) -> Tensor:
        values = rows[None]
        for stage in self.stages if len(theta) > 1 else [self.whole]:
            values = self.run(stage, theta, values)
        return values

    def initial(self, rng: np.random.Generator) -> Tensor:
        """An ordinary initialisation: truncated normal weights by fan-in, and zero biases."""
        gain = getattr(self.module, "init_gain", 1.0)
        pieces = []
        for slot in self.slots:
            if len(slot.shape) > 1:
                is_embedding = isinstance(self.module.get_submodule(slot.owner), nn.Embedding)
                std = 1.0 if is_embedding else gain / math.sqrt(slot.shape[1:].numel())
                pieces.append(torch.from_numpy(_truncated_normal(slot.shape.numel(), rng)) * std)
            elif slot.name.rpartition(".")[2].startswith("bias"):
                pieces.append(torch.zeros(slot.shape.numel(), device="cpu"))
            else:
                pieces.append(self.module.get_parameter(slot.name).flatten().cpu())
        return torch.cat(pieces)


def _is_plain_linear(stage: Stage) -> bool:
    layer = stage.module
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    return type(layer) is nn.Linear and list(stage.slots) == ["weight", "bias"] and not has_hooks


def _truncated_normal(size: int, rng: np.random.Generator) -> np.ndarray:
    values = rng.standard_normal(size, np.float32)
    while len(outside := np.flatnonzero(np.abs(values) > 2)):
        values[outside] = rng.standard_normal(len(outside), np.float32)
    return values
