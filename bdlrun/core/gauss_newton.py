"""The Gauss-Newton curvature of the log-likelihood, as the rows of its square root."""

import textwrap
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.func import functional_call, grad, jacrev, vmap

from bdlrun.core.problem import Problem
from bdlrun.network import linearised, shared_noise
from bdlrun.network.flat import FlatNetwork
from bdlrun.network.slots import Slot
from bdlrun.network.weights import last_layer

_VALUES_AT_ONCE = 8_000_000


def obstacle_to_linearising(network: FlatNetwork) -> str | None:
    centres = network.trial_draws()[:1]
    try:
        network.outputs(1.1 * centres, network.example[:2], centres)
    except RuntimeError as error:
        reason = textwrap.shorten(str(error), 200).rstrip(".")
        return f"torch has neither a forward nor a second derivative for it ({reason})"
    return None


def last_layer_slots(problem: Problem) -> list[Slot]:
    network = problem.network
    own = {
        network.whole.slots[name].name
        for name in last_layer(network.whole.module, network.example[:2])
        if name in network.whole.slots
    }
    return [slot for slot in network.slots if slot.name in (*own, shared_noise.NAME)]


def root_rows(problem: Problem, theta: Tensor, slots: list[Slot]) -> Iterator[list[Tensor]]:
    """For some training rows at a time, a tensor `[rows x outputs, *shape]` for each slot.

    The curvature is the sum of their outer products. Where the log-likelihood is not concave in the
    outputs, as for a predicted noise, only its concave part counts. This is a pass for each output.
    """
    network, whole = problem.network, problem.network.whole
    values = {slot.name: theta[slot.span].view(slot.shape) for slot in network.slots}

    def outputs_of(chosen: list[Tensor], row: Tensor) -> tuple[Tensor, Tensor]:
        own = values | {slot.name: each for slot, each in zip(slots, chosen, strict=True)}
        tensors = {name: own[slot.name] for name, slot in whole.slots.items()}
        outputs = functional_call(whole.module, tensors, (row[None],), tie_weights=False)[0]
        return outputs, outputs

    chosen, jacobian = [values[slot.name] for slot in slots], jacrev(outputs_of, has_aux=True)
    size = problem.likelihood.outputs * max(sum(map(torch.numel, chosen)), network.row_cost.values)
    at_once = (
        max(1, _VALUES_AT_ONCE // size) if network.can_batch and network.takes_transforms else 1
    )
    for inputs, targets in zip(
        problem.inputs.split(at_once), problem.targets.split(at_once), strict=True
    ):
        if len(inputs) > 1:
            slopes, outputs = vmap(jacobian, (None, 0))(chosen, inputs)
        else:
            with linearised.plain_kernels():
                if network.takes_transforms:
                    slopes, outputs = jacobian(chosen, inputs[0])
                else:
                    slopes, outputs = _jacobian_by_backward_passes(network, theta, slots, inputs[0])
            slopes, outputs = [each[None] for each in slopes], outputs[None]
        root = _root_of_curvature(problem, outputs, targets)
        problem.rows_seen += outputs.numel()
        yield [
            (root @ each.flatten(2)).reshape(-1, *slot.shape)
            for each, slot in zip(slopes, slots, strict=True)
        ]


@torch.enable_grad()
def _jacobian_by_backward_passes(
    network: FlatNetwork, theta: Tensor, slots: list[Slot], row: Tensor
) -> tuple[list[Tensor], Tensor]:
    """What `jacrev` gives for one row: `[outputs, *shape]` for each slot, and the outputs."""
    outputs = network.with_weights(theta)(row[None])[0]
    by_slot = zip(*(linearised.slopes(each, network.parameters) for each in outputs), strict=True)
    found = {slot.name: each for slot, each in zip(network.slots, by_slot, strict=True)}
    return [torch.stack(found[slot.name]) for slot in slots], outputs.detach()


def _root_of_curvature(problem: Problem, outputs: Tensor, targets: Tensor) -> Tensor:
    slope = grad(lambda at: -problem.likelihood.log_prob(at, targets).sum())
    curvature = jacrev(lambda at: slope(at).sum(0))(outputs).transpose(0, 1)
    values, vectors = torch.linalg.eigh(curvature.cpu().double())
    return (values.clamp(min=0).sqrt()[..., None] * vectors.mT).to(outputs)
