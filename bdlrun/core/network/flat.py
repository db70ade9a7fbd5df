"""A module seen as a function of one flat parameter vector."""

import math
import sys
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from bdlrun.core.clock import uncounted
from bdlrun.core.network.adoption import is_altered
from bdlrun.core.network.cost import row_cost
from bdlrun.core.network.features import CACHING, cached_features
from bdlrun.core.network.frozen_body import cut_between_layers, cut_in_the_graph
from bdlrun.core.network.initial_weights import initial_weights
from bdlrun.core.network.linearised import by_two_backward_passes, first_order
from bdlrun.core.network.own_pass import Computation, OwnPass, difference, with_gradient
from bdlrun.core.network.shared_noise import NAME, PRIOR_MEAN, SharedNoise
from bdlrun.core.network.slots import Slot, slots_of
from bdlrun.core.network.streamed_inputs import Inputs, StreamedInputs
from bdlrun.core.network.weights import assign, inferred, trial_weights
from bdlrun.core.precision import ROUNDING
from bdlrun.core.randomness import derive
from bdlrun.core.streams import Stream

# Values in flight in one forward pass. A CPU is fastest when they stay in its cache.
_VALUES_AT_ONCE = {"cpu": 4_000_000}
_VALUES_AT_ONCE_ON_A_GPU = 256_000_000
# Above this size, one member alone keeps a CPU busy and batching only adds copies.
_CPU_BATCHING_LIMIT = 100_000
_VALUES_IN_A_READ = 4_000_000
CHECKED_ROWS, _VALUES_IN_A_CHECK = 16, 1_000_000


@dataclass(frozen=True)
class Stage:
    """A part of the network whose output is all that the later parts see."""

    module: nn.Module
    slots: dict[str, Slot]


class FlatNetwork:
    """Its parameters are those of the module that require a gradient. The others are constants.

    Where a frozen body feeds the inferred part, `features` runs the body, and all else takes those
    features as its inputs.
    """

    def __init__(
        self,
        module: nn.Module,
        example: Tensor,
        kept: Collection[str] = (),
        noises: int = 0,
    ) -> None:
        """`example` is a batch of inputs, on the device where the network will run.

        Parameters named in `kept` start from their given values. `noises` is how many shared noise
        scales are appended to theta and the outputs.
        """
        self.given = torch.cat(
            [each.detach().flatten().cpu() for each in inferred(module).values()]
        )
        self.module, self.device = module.to(example.device).eval(), example.device
        for layer in self.module.modules() if self.device.type == "cuda" else ():
            if isinstance(layer, nn.RNNBase) and type(layer).forward.__module__.startswith(
                "torch."
            ):
                layer.training, layer.dropout = True, 0.0  # or cuDNN would not differentiate it
        self._budget = _VALUES_AT_ONCE.get(self.device.type, _VALUES_AT_ONCE_ON_A_GPU)
        named = inferred(self.module)
        self.slots, self.parameters = slots_of(named), list(named.values())
        self.size, self.kept = len(self.given), kept
        # Why each faster route that was tried is not used.
        self.declined: dict[str, str] = {}
        # By `outputs`, summed over members.
        self.rows_computed = 0
        self.body: nn.Module | None = None
        # In one pass. Rows that are streamed take memory of their own.
        self._most_rows = sys.maxsize
        self._set_module(_unwrapped(self.module), example)
        self._takes_any_weights = True
        try:
            with torch.no_grad():
                self.own_outputs(self.trial_draws(), self.example[:2])
        except ValueError:  # such as a distribution's check that its scale is positive
            self._takes_any_weights = False
        if len(named) < len(list(self.module.parameters())):
            self._cut_off_body()
        if noises:
            self._add_noise(SharedNoise(noises).to(self.device))
        # Whether `functional_call` reaches all its weights. The check itself needs this set.
        self.swaps_weights = True
        self.swaps_weights = self.agrees("functional_call", self._one_by_one([self.whole]))

    def _add_noise(self, noise: SharedNoise) -> None:
        head, count = self.whole.module, len(noise.log_std)
        self.slots.append(Slot(NAME, noise.log_std.shape, slice(self.size, self.size + count)))
        self.parameters.append(noise.log_std)
        self.size, self.given = (
            self.size + count,
            torch.cat([self.given, torch.full((count,), PRIOR_MEAN)]),
        )
        is_plain = type(head) is nn.Sequential and not is_altered(head)
        self._set_module(nn.Sequential(*(head if is_plain else [head]), noise), self.example)  # type: ignore[misc]

    def _set_module(self, module: nn.Module, example: Tensor) -> None:
        self.whole, self.input_shape = self._stage(module), tuple(example.shape[1:])
        self.row_cost = row_cost(module, example[:2], self.size)
        self.example = example[
            : np.clip(_VALUES_IN_A_CHECK // self.row_cost.values, 3, CHECKED_ROWS)
        ]

    def _stage(self, module: nn.Module) -> Stage:
        """A tied tensor is listed under each of its names. A reused layer is listed once."""
        slots = {id(tensor): slot for tensor, slot in zip(self.parameters, self.slots, strict=True)}
        named = (
            pair
            for path, layer in module.named_modules()
            for pair in layer.named_parameters(path, recurse=False, remove_duplicate=False)
        )
        return Stage(module, {name: slots[id(p)] for name, p in named if id(p) in slots})

    def _cut_off_body(self) -> None:
        for propose in (cut_between_layers, cut_in_the_graph):
            found: list[Any] = []

            def through_cut(theta: Tensor, propose: Any = propose, found: Any = found) -> Tensor:
                body, head = propose(self.whole.module, self.example)
                with torch.no_grad():
                    found += body, head, body(self.example)
                    # The features of a row may not depend on the weights, nor on its neighbours.
                    assign(self.parameters, theta[0])
                    features = torch.cat([body(part) for part in self.example.tensor_split([1])])
                return self._own(head, theta, features)

            if self.agrees(CACHING, through_cut):
                body, head, features = found
                self._rows_in_body = self.rows_at_once(1)
                self.body = body
                self._set_module(head, features)
                return

    def features(
        self,
        inputs: np.ndarray | Stream,
        scaled: Callable[[np.ndarray], np.ndarray],
        is_drawn_anew: bool = False,
    ) -> Inputs:
        """What `run` and `outputs` take for these rows, once they are `scaled`."""

        @torch.no_grad()
        def convert(rows: np.ndarray) -> Tensor:
            values = torch.from_numpy(scaled(rows)).to(self.device)
            if self.body is None:
                return values
            return torch.cat([self.body(each) for each in values.split(self._rows_in_body)])

        if isinstance(inputs, Stream):
            values = max(math.prod(inputs.shape[1:]), math.prod(self.input_shape))
            self._most_rows = max(1, _VALUES_IN_A_READ // values)
        if self.body is not None and not is_drawn_anew:
            cached = cached_features(inputs, convert, self.example[0], self._rows_in_body)
            if cached is not None:
                return cached
            self.declined[CACHING] = (
                "their features would not fit in the folder for temporary files"
            )
            inputs = Stream.of(inputs)
        if isinstance(inputs, Stream):
            return StreamedInputs(inputs, convert, self.device)
        return convert(inputs)

    def trial_draws(self) -> Tensor:
        rng, shapes = derive(0, "check"), [slot.shape for slot in self.slots]
        draws = torch.stack([trial_weights(shapes, s, rng) for s in (0.5, 1, 3)])
        return (draws if self._takes_any_weights else self.given * (1 + draws / 20)).to(self.device)

    def own_outputs(self, theta: Tensor, rows: Tensor) -> Tensor:
        """By the module's own pass, which is the truth: `[members, rows, outputs]`."""
        return self._own(self.whole.module, theta, rows)

    def with_weights(self, theta: Tensor) -> nn.Module:
        """The module itself, with one member's values in its `parameters` until its next use."""
        assign(self.parameters, theta)
        return self.whole.module

    def _own(self, module: nn.Module, theta: Tensor, rows: Tensor) -> Tensor:
        return torch.stack([OwnPass.apply(each, rows, module, self.parameters) for each in theta])

    def agrees(self, name: str, outputs: Callable[[Tensor], Tensor]) -> bool:
        """Whether a way from theta to the outputs for `example` may be used."""
        truth = with_gradient(lambda theta: self.own_outputs(theta, self.example))
        return self.accepts(name, with_gradient(outputs), truth, self.trial_draws())

    @uncounted()
    def accepts(
        self,
        name: str,
        route: Computation,
        truth: Computation,
        theta: Tensor,
        rounding: float = ROUNDING["float32"],
    ) -> bool:
        if self.device.type == "meta":  # it has no values to compare
            return True
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            reason = difference(
                route, truth, theta, [slot.shape.numel() for slot in self.slots], rounding
            )
        assign(self.parameters, self.given)
        self.declined.pop(name, None)
        self.declined |= {name: reason} if reason else {}
        return reason is None

    @cached_property
    def stages(self) -> list[Stage]:
        """The children of an `nn.Sequential`, if running them in turn is the same; or the whole."""
        module = self.whole.module
        if not isinstance(module, nn.Sequential) or not self.swaps_weights:
            return [self.whole]
        stages = [self._stage(child) for child in module._modules.values() if child is not None]
        name, in_turn = (
            "Running the layers in turn",
            [s for each in stages for s in each.slots.values()],
        )
        if is_altered(module) or type(module).forward is not nn.Sequential.forward:
            self.declined[name] = "the module has hooks or a forward of its own"
        elif in_turn != self.slots:
            self.declined[name] = "they share weights"
        else:
            route = self._at_once if self.batches_well else self._one_by_one
            if self.agrees(name, route(stages)) and self._inputs_can_be_kept(stages):
                return stages
        return [self.whole]

    def _one_by_one(self, stages: list[Stage]) -> Callable[[Tensor], Tensor]:
        rows = self.example[None]
        return lambda theta: torch.cat([self._through(stages, t, rows) for t in theta.split(1)])

    def _at_once(self, stages: list[Stage]) -> Callable[[Tensor], Tensor]:
        """Averages the shared-input and per-member-input paths, so that one check covers both."""

        def outputs(theta: Tensor) -> Tensor:
            own = torch.stack([self.example] * len(theta))
            return (self._through(stages, theta, own[:1]) + self._through(stages, theta, own)) / 2

        return outputs

    @torch.no_grad()
    def _inputs_can_be_kept(self, stages: list[Stage]) -> bool:
        """Whether each stage takes one tensor with a row per row, and leaves it as it was."""
        values, protected = self.example.clone(), []
        for stage in stages:
            if not isinstance(values, Tensor) or len(values) != len(self.example):
                return False
            if stage.slots:
                protected.append((values, values._version))
            values = stage.module(values)
        return all(tensor._version == version for tensor, version in protected)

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
        return self.swaps_weights and self.agrees("vmap", self._at_once([self.whole]))

    @cached_property
    def takes_transforms(self) -> bool:
        """Those of `torch.func` refuse a module that differentiates or has an autograd function."""
        if not self.swaps_weights:
            return False
        centres = self.trial_draws()[:1]
        try:
            self.by_forward_mode(1.1 * centres, self.example[:2], centres)
        except RuntimeError:
            return False
        return True

    def by_forward_mode(self, theta: Tensor, inputs: Inputs, centres: Tensor) -> Tensor:
        """The outputs of the network linearised at `centres`."""
        _ = self.batches_well and self.stages  # checked now, and not under the derivative
        return first_order(lambda at: self.outputs(at, inputs), centres, theta)

    def run(self, stage: Stage, theta: Tensor, inputs: Tensor) -> Tensor:
        """One stage for all members at once. `inputs` is `[members or 1, rows, ...]`."""
        if not self.swaps_weights:
            return self.own_outputs(theta, inputs[0])
        if stage is self.whole:
            # One split is one autograd node. Each slice would allocate a full-size gradient.
            split = theta.split([slot.shape.numel() for slot in self.slots], dim=1)
            pieces = {slot.name: piece for slot, piece in zip(self.slots, split, strict=True)}
        else:
            pieces = {slot.name: theta[:, slot.span] for slot in stage.slots.values()}
        tensors = {
            name: pieces[slot.name].view(len(theta), *slot.shape)
            for name, slot in stage.slots.items()
        }

        def one_member(parameters: dict[str, Tensor], rows: Tensor) -> Tensor:
            return functional_call(stage.module, parameters, (rows,), tie_weights=False)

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
        budget = self._budget
        hidden = self.row_cost.values - math.prod(self.input_shape)
        fewest = min(32, 8 * budget // max(hidden, 1) + 1)
        return min(self._most_rows, max(fewest, budget // (members * max(hidden, 1))))

    def outputs(self, theta: Tensor, inputs: Inputs, centres: Tensor | None = None) -> Tensor:
        """`[members, rows, outputs]` for shared inputs, in pieces that fit in memory.

        With `centres`, they are those of the network linearised at these.
        """
        if centres is not None:
            return self._linearised(theta, inputs, centres)
        self.rows_computed += len(theta) * len(inputs)
        groups = []
        for group in theta.split(64 if self.batches_well else 1):
            stages = self.stages if len(group) > 1 else [self.whole]
            chunks = inputs.split(self.rows_at_once(len(group)))
            groups.append(torch.cat([self._through(stages, group, c[None]) for c in chunks], 1))
        return torch.cat(groups)

    def _linearised(self, theta: Tensor, inputs: Inputs, centres: Tensor) -> Tensor:
        if self.takes_transforms:
            return self.by_forward_mode(theta, inputs, centres)
        self.rows_computed += len(theta) * len(inputs)
        distinct, counts = centres.unique_consecutive(return_counts=True, dim=0)
        groups = []
        for centre, draws in zip(distinct, theta.split(counts.tolist()), strict=True):
            module, chunks = self.with_weights(centre), inputs.split(self.rows_at_once(1))
            parts = [
                by_two_backward_passes(module, self.parameters, draws - centre, rows)
                for rows in chunks
            ]
            groups.append(torch.cat(parts, 1).detach())
        return torch.cat(groups)

    def _through(self, stages: list[Stage], theta: Tensor, values: Tensor) -> Tensor:
        for stage in stages:
            values = self.run(stage, theta, values)
        return values

    def initial(self, rng: np.random.Generator) -> Tensor:
        return initial_weights(self.module, self.slots, self.given, self.kept, rng)


def _unwrapped(module: nn.Module) -> nn.Module:
    """`functional_call` refuses a DataParallel, which does nothing on the run's one device."""
    if not isinstance(module, nn.DataParallel):
        return module
    is_plain = type(module).forward is nn.DataParallel.forward and not is_altered(module)
    return _unwrapped(module.module) if is_plain else nn.Sequential(module)


def _is_plain_linear(stage: Stage) -> bool:
    layer = stage.module
    return (
        type(layer) is nn.Linear
        and list(stage.slots) == ["weight", "bias"]
        and not is_altered(layer)
    )
