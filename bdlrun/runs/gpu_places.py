"""Spreading a sweep's jobs over a machine's GPUs."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from bdlrun.core.devices import usable_gpus
from bdlrun.errors import UsageError


@contextmanager
def least_used_gpu(device: str, sweep_folder: Path) -> Iterator[str]:
    """Hold the first free place, filling all GPUs before any gets a second."""
    gpus = usable_gpus()
    if not gpus or device not in ("auto", "cuda"):
        raise UsageError(
            f"spread_gpus=true needs device=auto or cuda, and a GPU; torch sees {len(gpus)}. "
            "Leave spread_gpus out."
        )
    with ExitStack() as held:
        for place in itertools.count():
            try:
                held.enter_context(FileLock(sweep_folder / f".gpu-place-{place}", timeout=0))
            except Timeout:
                continue
            yield f"cuda:{gpus[place % len(gpus)]}"
            return
