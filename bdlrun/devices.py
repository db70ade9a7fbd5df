"""Choosing a device, and the arithmetic that is used on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from bdlrun.errors import BdlrunError, UsageError
from bdlrun.settings import MethodSettings


def resolve_device(name: str) -> torch.device:
    """`auto` takes a GPU if there is one. Any other name is that device or an error."""
    gpus = torch.cuda.device_count() if name.startswith(("auto", "cuda")) else 0
    if name == "auto":
        name = "cuda" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        index = device.index or 0
        if index >= gpus:
            remedy = (
                f"Use one of cuda:0 to cuda:{gpus - 1}."
                if gpus
                else "Check the driver and CUDA_VISIBLE_DEVICES, or use device=cpu."
            )
            raise UsageError(f"device={name} is not there: torch sees {gpus} GPUs. {remedy}")
        return torch.device("cuda", index)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UsageError("device=mps is not there: it needs Apple silicon. Use device=cpu.")
    return device


def precise(values: Tensor) -> Tensor:
    """The values in float64, which sums of log-densities need. Apple's GPUs have only float32."""
    return values.float() if values.device.type == "mps" else values.double()


def wait_for(device: torch.device) -> None:
    """Let queued work finish, so that a clock read next includes it."""
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Full float32 (no TF32) and repeatable convolutions, whatever the caller has set."""
    backends = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    cudnn_before = backends.cudnn.deterministic, backends.cudnn.benchmark
    for switch in switches:
        switch.fp32_precision = "ieee"
    backends.cudnn.deterministic, backends.cudnn.benchmark = True, False
    try:
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
        backends.cudnn.deterministic, backends.cudnn.benchmark = cudnn_before


@contextmanager
def thread_limit(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def explained_memory_errors(method: MethodSettings) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA has an error class for this.
        signs = ("out of memory", "can't allocate memory")
        is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not is_typed and not any(sign in str(error) for sign in signs):
            raise
        keys = [f"method.{k}" for k in ("group_size", "batch_size", "chains") if hasattr(method, k)]
        remedy = " or ".join([*keys, "dataset.train_size"])
        raise BdlrunError(f"The device ran out of memory. Lower {remedy}.") from error
