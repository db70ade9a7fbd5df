"""A module as a function of one flat vector of weights. This is bdlrun's one forward pass."""

import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bdlrun.core.devices import ROUNDING, uncounted
from bdlrun.core.network import isolation, named_inputs
from bdlrun.core.network.adoption import is_altered
from bdlrun.core.network.copying import copied
from bdlrun.core.network.cost import row_cost
from bdlrun.core.network.element_layout import ByElement, ElementLayout
from bdlrun.core.network.frozen_body import (
    CACHING,
    Cut,
    cached_features,
    cut_between_layers,
    cut_in_the_graph,
)
from bdlrun.core.network.held_values import HeldValues
from bdlrun.core.network.linearised import by_two_backward_passes, first_order
from bdlrun.core.network.own_pass import Computation, difference, own_pass, with_gradient
from bdlrun.core.network.shared_noise import NAME, PRIOR_MEAN, SharedNoise
from bdlrun.core.network.slots import Slot, slots_of
from bdlrun.core.network.stages import (
    Stage,
    are_traced,
    in_turn,
    inputs_can_be_kept,
    without_idle_graph,
)
from bdlrun.core.network.streamed_inputs import Inputs, StreamedInputs
from bdlrun.core.network.weights import assign, flattened, inferred, initial_weights, trial_weights
from bdlrun.core.randomness import derive
from bdlrun.core.streams import Stream

# One pass holds about this many activations. A CPU is fastest when they stay in its cache.
_VALUES_AT_ONCE = {"cpu": 4_000_000}
_VALUES_AT_ONCE_ON_A_GPU = 256_000_000
# This many members share a pass, unless the rows are so few that more fit.
_MEMBERS_AT_ONCE = 64
# With more parameters than this, one member keeps a CPU busy, and batching only adds copies.
_CPU_BATCHING_LIMIT = 100_000
# A pass with fewer activations than this runs the whole module in one `vmap`, which is faster.
_FEWEST_VALUES_FOR_STAGES = 1_000_000
# `outputs_in_groups` hands over about this many outputs at a time.
_OUTPUTS_AT_ONCE = 2_000_000
# Above this many activations, a backward pass computes them again, and none are kept for it.
_VALUES_KEPT_FOR_BACKWARD = 100_000_000
# Rows that are streamed are read in batches of at most this many values.
_VALUES_IN_A_READ = 4_000_000
# A faster route is checked on this many rows.
CHECKED_ROWS = 16
# A check uses fewer rows if their activations would be more than this.
_VALUES_IN_A_CHECK = 1_000_000


class FlatNetwork(nn.Module):
    """Computes a module's outputs for a batch of flat weight vectors, `theta[members, size]`.

    Sampling, scoring and prediction all go through this class. The module's own `forward` is the
    truth, and each faster way to compute it is used only after it has agreed with that.

    Attributes:
        module: The module. Its parameters that require a gradient are inferred, and the others are
            constants.
        inferred: Those parameters, and then any shared noise, in the order of theta.
        slots: Their places in theta.
        held: The values that stand in for some of theta's, such as a padding row.
        body: The frozen layers that feed the inferred part, if they could be cut off. `features`
            runs them, and all other methods take those features as their inputs.
        whole: All that follows the body, as one stage.
        takes_channels_last: Whether it gives the same outputs for pictures in that layout.
        declined: For each faster route that was tried and is not used, the reason.
        rows_computed: How many rows have passed through `outputs`, summed over the members.
        example: The features of a few rows, on which routes are checked.
        layout: If it is set, a row's outputs are `[*elements, outputs]` in place of `[outputs]`.
    """

    example: Tensor
    layout: ElementLayout | None = None

    def __init__(
        self,
        module: nn.Module,
        example: Tensor,
        kept: Collection[str] = (),
        noises: int = 0,
        held: HeldValues | None = None,
        layout: ElementLayout | None = None,
    ) -> None:
        """Takes over the module.

        Args:
            module: A copy of the user's module, which has been adopted.
            example: A batch of inputs, on the device where the network will run.
            kept: The names of the parameters that start from their given values.
            noises: How many shared noise scales are appended to theta and to the outputs.
            held: The weights that the module keeps fixed inside inferred tensors.
            layout: The order of the module's outputs, if it has some for each element of a row.
        """
        super().__init__()
        self.given = flattened(tensor.cpu() for tensor in inferred(module).values())
        self.kept = kept
        self.module = module.to(example.device).eval()
        if example.is_cuda:
            _let_cudnn_differentiate(module)
        parameters = inferred(module)
        self.inferred = nn.ParameterList(parameters.values())
        self.slots = slots_of(parameters)
        self.held = (held or HeldValues()).to(example.device)
        self.size = len(self.given)
        self.declined: dict[str, str] = {}
        self.rows_computed = 0
        self._has_attention = bool(isolation.attention_layers(module))
        self._most_rows = sys.maxsize
        self.takes_channels_last = self._channels_last = False

        self.body: nn.Module | None = None
        self._set_head(_unwrapped(module), example)
        self._takes_any_weights = True
        try:
            with torch.no_grad():
                self.own_outputs(self.trial_draws(), self.example[:2])
        except ValueError:  # such as a distribution's check that its scale is positive
            self._takes_any_weights = False
        assign(self.inferred, self.given)
        if len(parameters) < len(list(module.parameters())):
            self._cut_off_body()
        if layout:
            self.layout = layout
            self._append(ByElement(layout))
        if noises:
            self._add_noise(SharedNoise(noises).to(example.device))
        with torch.no_grad():
            self._outputs_of_a_row = self.head(self.example[:2])[0].numel()
        # A module may reach a weight in a way that `functional_call` does not replace.
        self.swaps_weights = self.agrees("functional_call", self._one_by_one([self.whole]))
        is_convolutional = any(len(slot.shape) == 4 for slot in self.slots)
        if self.swaps_weights and is_convolutional and self.example.ndim == 4:
            self._try_channels_last()

    @property
    def device(self) -> torch.device:
        return self.inferred[0].device

    def initial(self, rng: np.random.Generator) -> Tensor:
        return initial_weights(self.module, self.slots, self.given, self.kept, rng)

    # Setting the network up.

    def _set_head(self, head: nn.Module, example: Tensor) -> None:
        self.head = head
        self.whole = self._stage(head)
        self.input_shape = tuple(example.shape[1:])
        self.row_cost = row_cost(head, example[:2], self.size)
        rows = np.clip(_VALUES_IN_A_CHECK // self.row_cost.values, 3, CHECKED_ROWS)
        self.register_buffer("example", example[:rows].detach().clone(), persistent=False)

    def _stage(self, module: nn.Module) -> Stage:
        slots_by_id = dict(zip(map(id, self.inferred), self.slots, strict=True))
        return Stage(module, slots_by_id, self._channels_last, self.held)

    def _try_channels_last(self) -> None:
        """A CPU pools and convolves faster in this layout, on which a module's `view` may fail."""
        name, self._channels_last = "Channels last", True
        self.takes_channels_last = self.agrees(name, self._one_by_one([self._stage(self.head)]))
        self._channels_last = self.takes_channels_last and self.device.type == "cpu"
        self.declined.pop(name, None)
        self.whole = self._stage(self.head)

    def _add_noise(self, noise: SharedNoise) -> None:
        start, self.size = self.size, self.size + len(noise.log_std)
        self.slots.append(Slot(NAME, noise.log_std.shape, slice(start, self.size)))
        self.inferred.append(noise.log_std)
        self.given = torch.cat([self.given, torch.full(noise.log_std.shape, PRIOR_MEAN)])
        self._append(noise)

    def _append(self, layer: nn.Module) -> None:
        head: Any = self.head
        layers = list(head) if type(head) is nn.Sequential and not is_altered(head) else [head]
        self._set_head(nn.Sequential(*layers, layer), self.example)

    def _cut_off_body(self) -> None:
        found: list[Any] = []

        def through_cut(propose: Callable[[nn.Module, Tensor], Cut], theta: Tensor) -> Tensor:
            body, head = propose(self.head, self.example)
            with torch.no_grad():
                found[:] = body, head, body(self.example).detach()
                # The features of a row may depend neither on the weights nor on the other rows.
                assign(self.inferred, theta[0])
                features = torch.cat([body(rows) for rows in self.example.tensor_split([1])])
            return own_pass(head, self.inferred, self.held(theta), features)

        for propose in (cut_between_layers, cut_in_the_graph):
            if self.agrees(CACHING, partial(through_cut, propose)):
                self._rows_in_body = self.rows_at_once(1)
                self.body, head, features = found
                self._set_head(head, features)
                return

    # Checking faster routes against the module's own pass.

    def own_outputs(self, theta: Tensor, rows: Any) -> Tensor:
        """Gives `[members, rows, outputs]` by the module's own pass, which is the truth."""
        return own_pass(self.head, self.inferred, self.held(theta), rows)

    def trial_draws(self) -> Tensor:
        """Gives the weights of three members, from small to large, on which routes are checked."""
        rng = derive(0, "check")
        shapes = [slot.shape for slot in self.slots]
        draws = torch.stack([trial_weights(shapes, scale, rng) for scale in (0.5, 1, 3)])
        return (draws if self._takes_any_weights else self.given * (1 + draws / 20)).to(self.device)

    def agrees(self, name: str, outputs: Callable[[Tensor], Tensor]) -> bool:
        """Tells whether a route from theta to the outputs for `example` may be used."""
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
        """Tells whether the route agrees with the truth, and if not, notes why in `declined`."""
        if self.device.type == "meta":  # it has no values to compare
            return True
        sizes = [slot.shape.numel() for slot in self.slots]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            reason = difference(route, truth, theta, sizes, rounding)
        assign(self.inferred, self.given)
        self.declined.pop(name, None)
        if reason:
            self.declined[name] = reason
        return reason is None

    def _one_by_one(self, stages: Sequence[Stage]) -> Callable[[Tensor], Tensor]:
        return lambda theta: torch.cat([in_turn(stages, t, self.example) for t in theta.split(1)])

    def _all_at_once(self, stages: Sequence[Stage]) -> Callable[[Tensor], Tensor]:
        """Averages the outputs for shared rows and for each member's own, to check both at once."""

        def outputs(theta: Tensor) -> Tensor:
            values = torch.stack([self.example] * len(theta))
            for stage in stages:
                values = stage(theta, values)
            return (in_turn(stages, theta, self.example) + values) / 2

        return outputs

    @cached_property
    def can_batch(self) -> bool:
        """Whether `vmap` can compute several members at once."""
        return self.swaps_weights and self.agrees("vmap", self._all_at_once([self.whole]))

    @cached_property
    def batches_well(self) -> bool:
        """Whether several members are faster at once than one after another."""
        is_convolutional = any(len(slot.shape) > 2 for slot in self.slots)
        if self.device.type == "cpu" and (is_convolutional or self.size > _CPU_BATCHING_LIMIT):
            return False
        return self.can_batch

    @cached_property
    def stages(self) -> list[Stage]:
        """The children of an `nn.Sequential`, if running them in turn is the same; or the whole."""
        head, name = self.head, "Running the layers in turn"
        if not isinstance(head, nn.Sequential) or not self.swaps_weights:
            return [self.whole]
        stages = [self._stage(child) for child in head._modules.values() if child is not None]
        if is_altered(head) or type(head).forward is not nn.Sequential.forward:
            self.declined[name] = "the module has hooks or a forward of its own"
        elif [slot for stage in stages for slot in stage.slots.values()] != self.slots:
            self.declined[name] = "they share weights"
        else:
            route = self._all_at_once if self.batches_well else self._one_by_one
            if self.agrees(name, route(stages)) and inputs_can_be_kept(stages, self.example):
                return stages
        return [self.whole]

    @cached_property
    def takes_transforms(self) -> bool:
        """Whether `torch.func` can differentiate it, which a module with a gradient inside bars."""
        if not self.swaps_weights:
            return False
        centres = self.trial_draws()[:1]
        outputs = partial(self.whole.on_shared_rows, rows=self.example[:2])
        try:
            first_order(outputs, centres, 1.1 * centres)
        except RuntimeError:
            return False
        return True

    # The forward pass.

    def features(
        self,
        inputs: np.ndarray | Stream,
        scaled: Callable[[np.ndarray], np.ndarray],
        is_drawn_anew: bool = False,
    ) -> Inputs:
        """Gives what `run` and `outputs` take for these rows, once they are `scaled`.

        A frozen body's features are computed once, unless the rows are drawn anew for each batch.
        """

        @torch.no_grad()
        def convert(rows: np.ndarray) -> Tensor:
            values = torch.from_numpy(scaled(rows))
            like = self.inferred[0]
            return self.through_body(values.to(like if values.is_floating_point() else like.device))

        if isinstance(inputs, Stream):
            values = max(math.prod(inputs.shape[1:]), math.prod(self.input_shape))
            self._most_rows = max(1, _VALUES_IN_A_READ // values)
        if self.body is not None and not is_drawn_anew:
            cached = cached_features(inputs, convert, self.example[0], self._rows_in_body)
            if cached is not None:
                return cached
            reason = "their features would not fit in the folder for temporary files"
            self.declined[CACHING] = reason
            inputs = Stream.of(inputs)
        if isinstance(inputs, Stream):
            return StreamedInputs(inputs, convert, self.device)
        return convert(inputs)

    def through_body(self, rows: Any) -> Any:
        """Gives the features of a tensor of rows, or of several inputs. It is differentiable."""
        if (body := self.body) is None:
            return rows
        with (
            isolation.isolated(self._has_attention),
            isolation.restoring_attributes(body.modules()),
        ):
            if torch.compiler.is_exporting():
                return body(rows)
            parts = [body(part) for part in named_inputs.split(rows, self._rows_in_body)]
            return without_idle_graph(torch.cat(parts), rows)

    def outputs(self, theta: Tensor, inputs: Any, centres: Tensor | None = None) -> Tensor:
        """Gives `[members, rows, outputs]`, computed in pieces that fit in memory.

        Args:
            theta: `[members, size]`.
            inputs: The `features` of rows that all members share.
            centres: With these, each member computes the network linearised at its own centre.
        """
        groups = [outputs for _, outputs in self.outputs_in_groups(theta, inputs, centres)]
        return groups[0] if len(groups) == 1 else torch.cat(groups)

    def outputs_in_groups(
        self, theta: Tensor, inputs: Any, centres: Tensor | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yields the `outputs` of a few members at a time, with those members' places in theta."""
        if torch.compiler.is_exporting() and self.can_batch:
            # The exported graph is one piece, so that it takes any number of rows.
            yield slice(None), self._piece(theta, inputs, centres)
            return
        rows = named_inputs.row_count(inputs)
        self.rows_computed += len(theta) * rows
        piece: Callable[..., Tensor] = self._piece
        is_large = len(theta) * rows * self.row_cost.values > _VALUES_KEPT_FOR_BACKWARD
        if is_large and self._can_recompute(inputs, centres):
            piece = partial(checkpoint, self._piece, use_reentrant=False)

        for group in _slices(len(theta), _OUTPUTS_AT_ONCE // max(1, rows * self._outputs_of_a_row)):
            outputs = []
            for members, their_centres in self._batches(theta[group], centres, group, rows):
                together = len(members) if self.batches_well else 1
                chunks = named_inputs.split(inputs, self.rows_at_once(together))
                pieces = [piece(members, chunk, their_centres) for chunk in chunks]
                outputs.append(torch.cat(pieces, 1))
            yield group, outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def run(self, stage: Stage, theta: Tensor, inputs: Tensor) -> Tensor:
        """Runs one stage for all members at once. `inputs` is `[members or 1, rows, ...]`."""
        return stage(theta, inputs) if self.swaps_weights else self.own_outputs(theta, inputs[0])

    def rows_at_once(self, members: int) -> int:
        """Gives the number of rows in one pass of so many members."""
        budget = self._budget()
        activations = max(1, self.row_cost.values - math.prod(self.input_shape))
        # A pass of very few rows is slow for each, so it may go some way over the budget.
        fewest = min(32, 8 * budget // activations + 1)
        return min(self._most_rows, max(fewest, budget // (members * activations)))

    def _budget(self) -> int:
        return _VALUES_AT_ONCE.get(self.device.type, _VALUES_AT_ONCE_ON_A_GPU)

    def _batches(
        self, theta: Tensor, centres: Tensor | None, group: slice, rows: int
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yields the members of a group that are computed together, with their centres."""
        sizes: Any = 1
        if centres is not None and not self.takes_transforms:
            sizes = centres[group].unique_consecutive(return_counts=True, dim=0)[1].tolist()
        elif self.batches_well:
            sizes = max(_MEMBERS_AT_ONCE, self._budget() // max(1, rows * self.row_cost.values))
        if centres is None:
            return ((members, None) for members in theta.split(sizes))
        return zip(theta.split(sizes), centres[group].split(sizes), strict=True)

    def _piece(self, theta: Tensor, rows: Any, centres: Tensor | None) -> Tensor:
        """Gives the outputs of one batch of members for one chunk of rows."""
        with isolation.isolated(self._has_attention):
            if centres is not None and not self.takes_transforms:
                at_centre = self.copy_with(centres[0])
                offsets = self.held(theta) - self.held(centres)
                return by_two_backward_passes(at_centre.head, at_centre.inferred, offsets, rows)
            if not self.swaps_weights:
                if theta.requires_grad or not are_traced(rows):
                    return self.own_outputs(theta, rows)
                # The weights must stay in place until the gradient in the rows has been taken.
                return self.copy_with(theta[0]).requires_grad_(False).head(rows)[None]
            stages = self.stages if self._gains_from_stages(theta, rows) else [self.whole]
            outputs = partial(in_turn, stages, rows=rows)
            return outputs(theta) if centres is None else first_order(outputs, centres, theta)

    def _gains_from_stages(self, theta: Tensor, rows: Any) -> bool:
        """In turn, the first layer is one wide product, but each later one costs a `vmap`."""
        if torch.compiler.is_exporting() or len(theta) == 1 or not self.batches_well:
            return False
        # That product leaves the members interleaved, which slows a CPU in all later layers.
        if self.device.type == "cpu" and 2 * math.prod(self.input_shape) < self.row_cost.values:
            return False
        values = len(theta) * named_inputs.row_count(rows) * self.row_cost.values
        return values >= _FEWEST_VALUES_FOR_STAGES

    def _can_recompute(self, inputs: Any, centres: Tensor | None) -> bool:
        """Tells whether a gradient in the inputs is wanted, by a route that can be repeated."""
        is_functional = self.swaps_weights if centres is None else self.takes_transforms
        return (
            is_functional
            and named_inputs.require_grad(inputs)
            and not named_inputs.are_transformed(inputs)
        )

    # Handing weights and copies over.

    def with_weights(self, theta: Tensor) -> nn.Module:
        """Gives the head itself, with one member's values in `inferred` until its next use."""
        assign(self.inferred, self.held(theta))
        return self.head

    def copy_with(self, theta: Tensor) -> "FlatNetwork":
        """Gives a copy that holds these weights, in their precision and on their device."""
        with isolation.ONE_PASS_AT_A_TIME:
            network = copied(self, theta.dtype).to(theta.device)
        assign(network.inferred.requires_grad_(), self.held(theta))
        return network

    def for_prediction(self, is_linearised: bool, dtype: torch.dtype) -> "FlatNetwork":
        """Gives a copy without trainable weights, whose routes have all been checked.

        It can then be moved and converted, and be called in any gradient mode.
        """
        # Reading each of these makes its check, and keeps the answer.
        _ = self.can_batch, self.batches_well and self.stages
        _ = is_linearised and self.takes_transforms
        network = copied(self, dtype).to(self.device).requires_grad_(False)
        network._most_rows = sys.maxsize
        network.example.zero_()  # a pickled posterior must not give training rows away
        return network


def _slices(length: int, size: int) -> list[slice]:
    size = max(1, size)
    return [slice(start, start + size) for start in range(0, length, size)]


def _let_cudnn_differentiate(module: nn.Module) -> None:
    """cuDNN differentiates a recurrent layer only in training mode, so it loses its dropout."""
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase) and type(layer).forward.__module__.startswith("torch."):
            layer.training = True
            layer.dropout = 0.0


def _unwrapped(module: nn.Module) -> nn.Module:
    """`functional_call` refuses a DataParallel, which does nothing on the run's one device."""
    if not isinstance(module, nn.DataParallel):
        return module
    is_plain = type(module).forward is nn.DataParallel.forward and not is_altered(module)
    return _unwrapped(module.module) if is_plain else nn.Sequential(module)
