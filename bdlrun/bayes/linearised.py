"""The network linearised in its parameters: f(x, centre) + J(x) (theta - centre)."""

import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.func import jvp
from torch.nn.attention import SDPBackend, sdpa_kernel

if TYPE_CHECKING:
    from bdlrun.bayes.network import FlatNetwork, Slot


def linearised_outputs(
    network: "FlatNetwork", theta: Tensor, inputs: Tensor, centres: Tensor
) -> Tensor:
    route = _by_forward_mode if network.takes_transforms else _by_two_backward_passes
    with plain_kernels():
        return route(network, theta, inputs, centres)


def takes_transforms(network: "FlatNetwork") -> bool:
    """Those of `torch.func` refuse a module that differentiates, or has an autograd function."""
    centres = network.trial_draws()[:1]
    try:
        with plain_kernels():
            _by_forward_mode(network, 1.1 * centres, network.example[:2], centres)
    except RuntimeError:
        return False
    return True


def obstacle_to_linearising(network: "FlatNetwork") -> str | None:
    centres = network.trial_draws()[:1]
    try:
        linearised_outputs(network, 1.1 * centres, network.example[:2], centres)
    except RuntimeError as error:
        reason = textwrap.shorten(str(error), 200).rstrip(".")
        return f"torch has neither a forward nor a second derivative for it ({reason})"
    return None


def _by_forward_mode(
    network: "FlatNetwork", theta: Tensor, inputs: Tensor, centres: Tensor
) -> Tensor:
    _ = network.batches_well and network.stages  # checked now, and not under the derivative
    with warnings.catch_warnings():
        # Torch's forward mode loads its rules by TorchScript.
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        found = jvp(lambda at: network.outputs(at, inputs), (centres,), (theta - centres,))
    return found[0] + found[1]


@torch.enable_grad()
def _by_two_backward_passes(
    network: "FlatNetwork", theta: Tensor, inputs: Tensor, centres: Tensor
) -> Tensor:
    """J'u is linear in u, so the gradient of v'J'u in u is Jv."""

    def around(centre: Tensor, draws: Tensor, rows: Tensor) -> Tensor:
        outputs = network.with_weights(centre)(rows)
        u = torch.zeros_like(outputs, requires_grad=True)
        pulled = torch.cat([each.flatten() for each in _slopes(network, (u * outputs).sum(), True)])
        moves = [torch.autograd.grad(pulled @ v, u, retain_graph=True)[0] for v in draws - centre]
        return outputs.detach() + torch.stack(moves)

    network.rows_computed += len(theta) * len(inputs)
    distinct, counts = centres.unique_consecutive(return_counts=True, dim=0)
    chunks = inputs.split(network.rows_at_once(1))
    groups = zip(distinct, theta.split(counts.tolist()), strict=True)
    return torch.cat([torch.cat([around(*group, rows) for rows in chunks], 1) for group in groups])


@torch.enable_grad()
def jacobian_by_backward_passes(
    network: "FlatNetwork", theta: Tensor, slots: list["Slot"], row: Tensor
) -> tuple[list[Tensor], Tensor]:
    """What `jacrev` gives for one row: `[outputs, *shape]` for each slot, and the outputs."""
    outputs = network.with_weights(theta)(row[None])[0]
    by_slot = zip(*(_slopes(network, output) for output in outputs), strict=True)
    found = {slot.name: each for slot, each in zip(network.slots, by_slot, strict=True)}
    return [torch.stack(found[slot.name]) for slot in slots], outputs.detach()


def _slopes(network: "FlatNetwork", value: Tensor, keeps_graph: bool = False) -> list[Tensor]:
    found = torch.autograd.grad(
        value,
        network.parameters,
        retain_graph=True,
        create_graph=keeps_graph,
        materialize_grads=True,
    )
    return [each.to_dense() for each in found]


@contextmanager
def plain_kernels() -> Iterator[None]:
    """The libraries' fused recurrent and attention kernels have no forward derivative."""
    libraries: Any = torch.backends.mkldnn, torch.backends.cudnn
    before = [library.enabled for library in libraries]
    try:
        for library in libraries:
            library.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for library, was in zip(libraries, before, strict=True):
            library.enabled = was
