"""Running tasks on a dataset in the worker processes of a DataLoader."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils import data

from bdlrun.core.loaders.batches import unchanged
from bdlrun.core.user_code import blamed_on
from bdlrun.errors import UsageError

T = TypeVar("T")

# These options of the user's DataLoader say how its workers read the rows.
_OPTIONS = (
    "num_workers",
    "prefetch_factor",
    "worker_init_fn",
    "multiprocessing_context",
    "timeout",
)


def worker_options(loader: Any) -> dict[str, Any]:
    """Gives those options, or none for a loader that reads in the main process."""
    return {name: getattr(loader, name) for name in _OPTIONS} if loader.num_workers else {}


@dataclass
class _Pool:
    """A DataLoader whose processes wait for more tasks until it is dropped."""

    loader: Any
    is_idle: bool = False


# The pools of each `Workers`, by its id. They are held here, since torch needs seconds to end the
# processes of a pool that the garbage collector finds in a cycle.
_POOLS: dict[int, list[_Pool]] = {}


class Workers:
    """Calls methods of a source of rows, which holds the user's `dataset`.

    If the user's loader has workers, even a single call goes to them. A dataset may open its file
    on first use, and workers that were forked after that would all share its position in the file.
    """

    def __init__(self, source: Any, options: dict[str, Any]) -> None:
        self._source, self.options = source, options
        self._pools = _POOLS.setdefault(id(self), [])
        weakref.finalize(self, _end_pools, id(self), os.getpid())

    def map(self, method: Callable[[Any, Any], T], arguments: Sequence[Any]) -> Iterator[T]:
        """Yields `method(source, argument)` for each in turn. Workers start on the later ones."""
        if not self.options or not arguments:
            yield from (method(self._source, argument) for argument in arguments)
            return
        pool = next((pool for pool in self._pools if pool.is_idle), None)
        if pool is None:
            self._pools.append(pool := _Pool(self._new_loader()))
        pool.is_idle = False
        pool.loader.sampler[:] = [(method, argument) for argument in arguments]
        try:
            with blamed_on("Reading the dataset in the loader's workers"):
                for result in pool.loader:
                    if isinstance(result, UsageError):
                        raise result
                    yield result
        except GeneratorExit:  # the caller needs no more, and the workers are still sound
            pass
        pool.is_idle = True

    def _new_loader(self) -> data.DataLoader[Any]:
        start = partial(_start_worker, self.options["worker_init_fn"])
        options: dict[str, Any] = self.options | {"worker_init_fn": start}
        return data.DataLoader(
            _Tasks(self._source),
            batch_size=None,
            sampler=[],
            collate_fn=unchanged,
            generator=torch.Generator(),  # otherwise it would draw from the global one
            persistent_workers=True,
            **options,
        )


def end_idle_workers() -> None:
    """Those of an earlier run would otherwise wait for the garbage collector, and add up."""
    for pools in list(_POOLS.values()):
        pools[:] = [pool for pool in pools if not pool.is_idle]


def _end_pools(key: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked process inherits the finalizer, but not the workers
        _POOLS.pop(key).clear()


@dataclass
class _Tasks(data.Dataset[Any]):
    """A dataset whose keys are tasks, and whose items are their results."""

    source: Any

    def __getitem__(self, task: tuple[Callable[[Any, Any], Any], Any]) -> Any:
        method, argument = task
        try:
            return method(self.source, argument)
        except UsageError as error:  # if raised, torch would bury its message in a traceback
            return error


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Makes `get_worker_info().dataset` the worker's copy of the user's dataset, as torch does."""
    info: Any = data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.source.dataset)  # the record is frozen
    if worker_init_fn:
        worker_init_fn(worker)
