"""The network linearised in its parameters: f(x, centre) + J(x) (theta - centre)."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.func import jvp
from torch.nn.attention import SDPBackend, sdpa_kernel

if TYPE_CHECKING:
    from bdlrun.bayes.network import FlatNetwork


def linearised_outputs(
    network: "FlatNetwork", theta: Tensor, inputs: Tensor, centres: Tensor
) -> Tensor:
    _ = network.batches_well and network.stages  # checked now, and not under the derivative
    with warnings.catch_warnings(), plain_kernels():
        # Torch's forward mode loads its rules by TorchScript.
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        found = jvp(lambda at: network.outputs(at, inputs), (centres,), (theta - centres,))
    return found[0] + found[1]


def obstacle_to_linearising(network: "FlatNetwork") -> str | None:
    centres = network.trial_draws()[:1]
    try:
        linearised_outputs(network, 1.1 * centres, network.example[:2], centres)
    except (RuntimeError, NotImplementedError) as error:
        return f"torch has no forward derivative for it ({str(error).partition(chr(10))[0][:120]})"
    return None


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
