"""Replaying a step as a CUDA graph: one launch in place of one for each of its operations."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bdlrun.bayes.problem import Problem
from bdlrun.support.clock import uncounted

NAME = "A CUDA graph"
_WARM_UP_STEPS = 3


class Replay:
    """Calls `step(*state, *inputs)`, which changes the state in place and nothing else.

    All that varies between calls must be among those tensors, whose shapes stay the same. The step
    may not read a value back or draw random numbers. If its graph fails, it runs as it is.
    """

    devices: tuple[str, ...] = ("cuda",)

    def __init__(self, problem: Problem, step: Callable[..., object], wanted: bool = True) -> None:
        self._problem, self._step = problem, step
        self.is_on = wanted and problem.device.type in self.devices
        self._replay: Callable[[], None] | None = None
        self._buffers: list[Tensor] = []
        self._rows_in_a_step = 0

    def __call__(self, state: Sequence[Tensor], inputs: Sequence[Tensor], times: int = 1) -> None:
        tensors = [*state, *inputs]
        if self.is_on and self._replay is None:
            self._prepare(tensors)
        if self._replay is None:
            for _ in range(times):
                self._step(*tensors)
            return
        torch._foreach_copy_(self._buffers, tensors)
        for _ in range(times):
            self._replay()
        torch._foreach_copy_(list(state), self._buffers[: len(state)])
        self._problem.rows_seen += times * self._rows_in_a_step

    @uncounted()
    def _prepare(self, tensors: list[Tensor]) -> None:
        problem, seen = self._problem, self._problem.rows_seen
        expected = [each.clone() for each in tensors]
        self._step(*expected)
        self._rows_in_a_step = problem.rows_seen - seen
        self._step(*expected)
        self._buffers, reason = [each.clone() for each in tensors], None
        try:
            replay = record(lambda: self._step(*self._buffers), problem.device)
            torch._foreach_copy_(self._buffers, tensors)
            replay()
            replay()
            pairs = zip(self._buffers, expected, strict=True)
            if not all(torch.allclose(*pair, 1e-4, 1e-6, equal_nan=True) for pair in pairs):
                reason = "its results differ from those of the plain steps"
        except RuntimeError as error:  # such as for a module that reads a value back
            reason = f"it raised {str(error).strip().partition(chr(10))[0][:200]}"
        problem.rows_seen = seen
        if reason:
            problem.network.declined[NAME], self.is_on, self._buffers = reason, False, []
        else:
            self._replay = replay


def record(work: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """As torch's notes on CUDA graphs ask, the work is first warmed up on a side stream."""
    with torch.cuda.device(device):
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_STEPS):
                work()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, stream=side):
            work()
    return graph.replay
