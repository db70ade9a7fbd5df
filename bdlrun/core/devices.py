"""The hardware that computes: choosing a device, and its arithmetic, threads, clock and memory."""

import os
import re
import sys
import time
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

# The relative size of a rounding error at each value of the setting `precision`. A lower precision
# applies only to the network's passes in a gradient. Everything that is kept stays float32.
ROUNDING = {"float32": 1e-6, "tf32": 2.0**-11, "bfloat16": 2.0**-8}
# Only the CUDA allocator has an error class for running out of memory. The others say it in words.
_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",  # the CPU
    "_ALLOC_FAILED",  # cuBLAS and cuDNN
    "Invalid buffer size",  # MPS
)
_NOT_DETERMINISTIC = re.compile("not have a deterministic|non-deterministic|not deterministic")


# Choosing a device


def resolve_device(name: str | torch.device) -> torch.device:
    """`auto` takes a GPU if there is one. Any other name gives that device or an error."""
    name = re.sub(r"^(cpu|mps):0$", r"\1", str(name))  # a tensor's device may print this way
    if name == "auto":
        name = "cuda" if usable_gpus() else "mps" if torch.backends.mps.is_available() else "cpu"
    # The index is parsed here, because torch wraps a large one round: its cuda:256 is cuda:0.
    if cuda := re.fullmatch(r"cuda(?::(\d+))?", name):
        return _cuda_device(name, int(cuda[1]) if cuda[1] else min(usable_gpus(), default=0))
    if name not in ("cpu", "mps"):
        raise UsageError(f"device={name} is not a device. Use auto, cpu, cuda, cuda:N or mps.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise UsageError("device=mps is not there: it needs Apple silicon. Use device=cpu.")
    return torch.device(name)


def _cuda_device(name: str, index: int) -> torch.device:
    gpus = usable_gpus()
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


def usable_gpus() -> list[int]:
    # `device_count` alone would include GPUs whose driver is too old for this torch.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [gpu for gpu in range(count) if _has_kernels(*torch.cuda.get_device_capability(gpu))]


def _has_kernels(major: int, minor: int) -> bool:
    """Machine code (`sm_80`) serves the rest of its generation, and PTX serves every later GPU."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # A build for AMD's GPUs names neither kind.
    return not builds or any(
        (int(build_major), int(build_minor)) <= (major, minor)
        and (kind == "compute" or int(build_major) == major)
        for kind, build_major, build_minor in builds
    )


def sent_to(device: torch.device, values: Tensor) -> Tensor:
    """Copies without waiting, except to MPS, which would read the host's memory once it is free."""
    return values.to(device, non_blocking=device.type == "cuda")


# Arithmetic


def precise(values: Tensor) -> Tensor:
    """The values in float64, which sums of log-densities need. Apple's GPUs have only float32."""
    return values.float() if values.device.type == "mps" else values.double()


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Computes in plain float32 with gradients on, and then restores the caller's settings."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(float32_precision())
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device_type, enabled=False))

        # vmap warns when it loops over one operation, which still beats looping over all of them.
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "There is a performance drop because")

        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)

        # Attention's fast path runs only without gradients, and treats padding differently.
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        yield


@contextmanager
def float32_precision(tf32_on_cuda: bool = False) -> Iterator[None]:
    """Gives products full precision unless TF32 is asked for, and makes convolutions repeatable."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    switches = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    precisions_before = [switch.fp32_precision for switch in switches]
    cudnn_before = cudnn.deterministic, cudnn.benchmark
    # Torch has older switches too, which torch.compile reads. Reading one raises an error while
    # it disagrees with the newer ones, as it does for a caller who has set only those.
    matmul_before, cudnn_tf32_before = "highest", True
    with suppress(RuntimeError):
        matmul_before = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn_tf32_before = cudnn.allow_tf32

    def set_switches(matmul: str, cudnn_tf32: bool, precisions: list[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        cudnn.allow_tf32 = cudnn_tf32
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision

    on_cuda = "tf32" if tf32_on_cuda else "ieee"
    set_switches("high" if tf32_on_cuda else "highest", tf32_on_cuda, [on_cuda] * 3 + ["ieee"] * 3)
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        set_switches(matmul_before, cudnn_tf32_before, precisions_before)
        cudnn.deterministic, cudnn.benchmark = cudnn_before


def in_bfloat16(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def lacks_hardware_for(precision: str, device: torch.device) -> str | None:
    """A warning about the speed, if the device has no instructions for this precision."""
    if device.type == "cuda":
        is_supported = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        cpu = torch.cpu.get_capabilities()
        has_instructions = any(cpu.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        is_supported = precision == "bfloat16" and (device.type == "mps" or has_instructions)
    if precision == "float32" or is_supported:
        return None
    effect = "changes nothing" if precision == "tf32" else "will most likely be slower"
    return f"This device has no {precision} instructions, so precision={precision} {effect}."


def subnormals_are_flushed() -> bool:
    return sys.float_info.min / 2 == 0


@contextmanager
def flushing_subnormals(flush: bool = True) -> Iterator[None]:
    """Makes this thread read float32 numbers below 1e-38 as 0.

    A long MAP fit drives the weights of unused units there, and a CPU computes with such numbers
    many times more slowly.
    """
    before = subnormals_are_flushed()
    torch.set_flush_denormal(flush)
    try:
        yield
    finally:
        torch.set_flush_denormal(before)


@contextmanager
def repeatable(device: torch.device) -> Iterator[list[str]]:
    """Uses torch's deterministic algorithms on a GPU, and lists the operations that have none."""
    operations: list[str] = []
    if device.type == "cpu":
        yield operations
        return
    show_warning = warnings.showwarning

    def list_or_show(message: Any, *details: Any) -> None:
        if not _NOT_DETERMINISTIC.search(str(message)):
            show_warning(message, *details)
        elif (operation := str(message).partition(" does not")[0][:80]) not in operations:
            operations.append(operation)

    settings: Any = torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled_memory = settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=True)
    settings.fill_uninitialized_memory = False  # bdlrun never reads what it has not written
    try:
        # Attention's fused kernels are deterministic only without `warn_only`, so they are off.
        with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):
            warnings.filterwarnings("always", ".*deterministic")
            warnings.showwarning = list_or_show  # type: ignore[assignment]
            yield operations
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        settings.fill_uninitialized_memory = filled_memory


# Threads and streams


@contextmanager
def thread_limit(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def sharing_cores(with_own_threads: bool) -> AbstractContextManager[None]:
    """Leaves the cores to kernels that have their own threads, beside which torch's would spin."""
    return thread_limit(1) if with_own_threads else nullcontext()


def side_by_side(device: torch.device, tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Runs each task on its own CUDA stream, so that kernels too small to fill the GPU overlap."""
    main_stream = torch.cuda.current_stream(device)
    streams = [_stream(device, number) for number in range(len(tasks))]
    results = []
    try:
        for stream, task in zip(streams, tasks, strict=True):
            stream.wait_stream(main_stream)
            with torch.cuda.stream(stream):
                results.append(task())
    finally:
        for stream in streams:
            main_stream.wait_stream(stream)
    return results


@cache
def _stream(device: torch.device, number: int) -> torch.cuda.Stream:
    """Streams are kept, since each has its own pool of memory."""
    return torch.cuda.Stream(device)


# The clock

_collectors: list[list[float]] = []


def wait_for(device: torch.device) -> None:
    """Lets queued work finish, so that the next reading of a clock includes it."""
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)


@contextmanager
def uncounted() -> Iterator[None]:
    """Marks time that is spent on compiling or checking, which is no part of a method's cost."""
    started = time.perf_counter()
    try:
        with collecting_uncounted([]):  # so that a block within a block counts once
            yield
    finally:
        if _collectors:
            _collectors[-1].append(time.perf_counter() - started)


@contextmanager
def collecting_uncounted(seconds: list[float]) -> Iterator[None]:
    """Appends to `seconds` the duration of each `uncounted` block inside this one."""
    _collectors.append(seconds)
    try:
        yield
    finally:
        _collectors.pop()


# Memory


@contextmanager
def explained_memory_errors(method: object) -> Iterator[None]:
    """Turns running out of memory into a message that names the method's keys to lower."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        has_error_class = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not has_error_class and not any(text in str(error) for text in _OUT_OF_MEMORY_MESSAGES):
            raise
        sizes = ("group_size", "batch_size", "chains")
        keys = [f"method.{name}" for name in sizes if hasattr(method, name)]
        remedy = " or ".join([*keys, "dataset.train_size"])
        raise BdlrunError(f"The device ran out of memory. Lower {remedy}.") from error
