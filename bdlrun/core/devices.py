"""Choosing a device, and the arithmetic that is used on it."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bdlrun.errors import BdlrunError, UsageError

T = TypeVar("T")

# Only the CUDA allocator has an error class for running out of memory.
_OUT_OF_MEMORY_SIGNS = (
    "out of memory",
    "can't allocate memory",  # the CPU
    "_ALLOC_FAILED",  # cuBLAS and cuDNN
    "Invalid buffer size",  # MPS
)


def resolve_device(name: str | torch.device) -> torch.device:
    """`auto` takes a GPU if there is one. Any other name is that device or an error."""
    name = re.sub(r"^(cpu|mps):0$", r"\1", str(name))  # as a tensor's device may print
    if name == "auto":
        name = "cuda" if usable_gpus() else "mps" if torch.backends.mps.is_available() else "cpu"
    # Parsed here, because torch wraps a large index round: its cuda:256 is cuda:0.
    if cuda := re.fullmatch(r"cuda(?::(\d+))?", name):
        gpus = usable_gpus()
        index = int(cuda[1]) if cuda[1] else min(gpus, default=0)
        if index in gpus:
            # cuBLAS repeats its results only with a fixed workspace, which it reads when it starts.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            # cuDNN's quick rule picks Fourier transforms for small kernels, up to six times slower.
            os.environ.setdefault("TORCH_CUDNN_USE_HEURISTIC_MODE_B", "1")
            return torch.device("cuda", index)
        if torch.cuda.is_available() and index < torch.cuda.device_count():
            capability = ".".join(map(str, torch.cuda.get_device_capability(index)))
            raise UsageError(
                f"device={name} has the compute capability {capability}, for which this torch has "
                "no kernels. Install a build of torch that has, or use device=cpu."
            )
        if gpus:
            names = " or ".join(f"cuda:{gpu}" for gpu in gpus)
            raise UsageError(f"device={name} is not there. Use {names}.")
        raise UsageError(
            f"device={name} is not there: torch finds no usable GPU. Check the driver and "
            "CUDA_VISIBLE_DEVICES, or use device=cpu."
        )
    if name not in ("cpu", "mps"):
        raise UsageError(f"device={name} is not a device. Use auto, cpu, cuda, cuda:N or mps.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise UsageError("device=mps is not there: it needs Apple silicon. Use device=cpu.")
    return torch.device(name)


def usable_gpus() -> list[int]:
    # The count alone includes GPUs whose driver is too old for this torch.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [gpu for gpu in range(count) if _has_kernels(*torch.cuda.get_device_capability(gpu))]


def _has_kernels(major: int, minor: int) -> bool:
    """Machine code (`sm_80`) serves the rest of its generation, and PTX every later GPU."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # A build for AMD's GPUs names neither.
    return not built or any(
        (int(a), int(b)) <= (major, minor) and (kind == "compute" or int(a) == major)
        for kind, a, b in built
    )


def precise(values: Tensor) -> Tensor:
    """The values in float64, which sums of log-densities need. Apple's GPUs have only float32."""
    return values.float() if values.device.type == "mps" else values.double()


def sent_to(device: torch.device, values: Tensor) -> Tensor:
    """Without waiting, where that is safe: MPS would read the host's memory after it is freed."""
    return values.to(device, non_blocking=device.type == "cuda")


def wait_for(device: torch.device) -> None:
    """Let queued work finish, so that a clock read next includes it."""
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)


def side_by_side(device: torch.device, tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Each on a CUDA stream of its own, so that kernels too small to fill the GPU overlap."""
    main, results = torch.cuda.current_stream(device), []
    streams = [_stream(device, number) for number in range(len(tasks))]
    try:
        for stream, task in zip(streams, tasks, strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                results.append(task())
    finally:
        for stream in streams:
            main.wait_stream(stream)
    return results


@cache
def _stream(device: torch.device, number: int) -> torch.cuda.Stream:
    """Kept, since each stream has its own pool of memory."""
    return torch.cuda.Stream(device)


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Plain float32 with gradients, whatever the caller has set. Their settings return after."""
    dtype, has_fast_attention = torch.get_default_dtype(), torch.backends.mha.get_fastpath_enabled()
    with ExitStack() as held:
        for context in (torch.inference_mode(False), torch.enable_grad(), float32_precision()):
            held.enter_context(context)
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            held.enter_context(torch.autocast(kind, enabled=False))
        held.enter_context(warnings.catch_warnings())
        # vmap then loops over that one operation, which is still no slower than looping over all.
        warnings.filterwarnings("ignore", "There is a performance drop because")
        held.callback(torch.set_default_dtype, dtype)
        held.callback(torch.backends.mha.set_fastpath_enabled, has_fast_attention)
        torch.set_default_dtype(torch.float32)
        # It is taken only without gradients, and treats padding otherwise than training does.
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextmanager
def float32_precision(tf32_on_cuda: bool = False) -> Iterator[None]:
    """Full precision unless asked otherwise, and repeatable convolutions."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    switches = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    before = [switch.fp32_precision for switch in switches]
    cudnn_before = cudnn.deterministic, cudnn.benchmark
    # Torch has older switches too, which torch.compile reads. Reading one raises an error while
    # it disagrees with the newer, as it does for a caller who has set only those.
    matmul_before, cudnn_tf32_before = "highest", True
    with suppress(RuntimeError):
        matmul_before = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn_tf32_before = cudnn.allow_tf32

    def set_all(matmul: str, cudnn_tf32: bool, precisions: list[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        cudnn.allow_tf32 = cudnn_tf32
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision

    on_cuda = "tf32" if tf32_on_cuda else "ieee"
    set_all("high" if tf32_on_cuda else "highest", tf32_on_cuda, [on_cuda] * 3 + ["ieee"] * 3)
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        set_all(matmul_before, cudnn_tf32_before, before)
        cudnn.deterministic, cudnn.benchmark = cudnn_before


@contextmanager
def repeatable(device: torch.device) -> Iterator[list[str]]:
    """Torch's repeatable algorithms, on a GPU. Yields a list of the operations that have none."""
    lacking: list[str] = []
    if device.type == "cpu":
        yield lacking
        return

    def note(message: Any, *details: Any) -> None:
        if not re.search(
            "not have a deterministic|non-deterministic|not deterministic", str(message)
        ):
            show(message, *details)
        elif (operation := str(message).partition(" does not")[0][:80]) not in lacking:
            lacking.append(operation)

    settings: Any = torch.utils.deterministic
    was_on, fills = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    only_warned, show = torch.is_deterministic_algorithms_warn_only_enabled(), warnings.showwarning
    torch.use_deterministic_algorithms(True, warn_only=True)
    settings.fill_uninitialized_memory = False  # nothing here reads before it has written
    try:
        # The fused kernels of attention repeat their results only where a lack is an error.
        with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):
            warnings.filterwarnings("always", ".*deterministic")
            warnings.showwarning = note  # type: ignore[assignment]
            yield lacking
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        settings.fill_uninitialized_memory = fills


@contextmanager
def thread_limit(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def sharing_cores(with_own_threads: bool) -> AbstractContextManager[None]:
    """For a loop of kernels and small updates, between which torch's threads would spin."""
    return thread_limit(1) if with_own_threads else nullcontext()


@contextmanager
def explained_memory_errors(method: object) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not is_typed and not any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS):
            raise
        keys = [f"method.{k}" for k in ("group_size", "batch_size", "chains") if hasattr(method, k)]
        remedy = " or ".join([*keys, "dataset.train_size"])
        raise BdlrunError(f"The device ran out of memory. Lower {remedy}.") from error
