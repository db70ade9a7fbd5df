"""The processes that torchrun starts. The first runs the command, and the others help it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from bdlrun.errors import BdlrunError

# The other processes must wait for as long as the first does anything but take gradients.
_PATIENCE = timedelta(days=30)
# A call that begins with this number announces a pickled message.
_MESSAGE = -1
_is_joined = False


def count() -> int:
    """The number of processes in this job. A group that a library's caller has made is ignored."""
    return distributed.get_world_size() if _is_joined else 1


@contextmanager
def joined() -> Iterator[int]:
    """Joins the job, and yields this process's rank. The others leave when the first has gone."""
    global _is_joined
    has_gpus = distributed.is_nccl_available() and torch.cuda.is_available()
    distributed.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo", timeout=_PATIENCE)
    _is_joined = True
    try:
        yield distributed.get_rank()
    finally:
        distributed.destroy_process_group()
        _is_joined = False


def own_gpu() -> str:
    return f"cuda:{os.environ['LOCAL_RANK']}"


def share_of(items: int) -> slice:
    rank, size = distributed.get_rank(), count()
    return slice(rank * items // size, (rank + 1) * items // size)


def send(message: Any) -> None:
    """Sends anything that pickles from the first process to the others."""
    call(_MESSAGE, 0, 0)
    with talking():
        distributed.broadcast_object_list([message], 0, device=torch.device("cpu"))


def call(*numbers: int) -> None:
    """Sends three whole numbers to the other processes, which is much quicker than `send`."""
    with talking():
        distributed.broadcast(torch.tensor(numbers, device="cpu"), 0)


def received() -> Iterator[Any]:
    """Yields each message, and each call as a list, until the first process leaves."""
    numbers, box = torch.zeros(3, dtype=torch.int64, device="cpu"), [None]
    while True:
        try:
            distributed.broadcast(numbers, 0)
        except RuntimeError:  # the connection is closed
            return
        if numbers[0] == _MESSAGE:
            with talking():
                distributed.broadcast_object_list(box, 0, device=torch.device("cpu"))
        yield box[0] if numbers[0] == _MESSAGE else numbers.tolist()


@contextmanager
def talking() -> Iterator[None]:
    """Reports a failure to reach another process as one message."""
    try:
        yield
    except RuntimeError as error:
        raise BdlrunError(
            "Another process of this job has stopped, or cannot be reached. The same command "
            "goes on from the last checkpoint."
        ) from error
