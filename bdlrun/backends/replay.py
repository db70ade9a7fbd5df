"""Replaying a step as a CUDA graph: one launch in place of one for each of its operations."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.compute.clock import uncounted

NAME = "A CUDA graph"
_WARM_UP_STEPS = 3


class Replay:
    """Repeats `state = step(*state, *inputs)`, for a pure function of tensors.

    All that varies between calls must be among those tensors, whose shapes stay the same. The step
    may not read a value back or draw random numbers. If its graph fails, it runs as it is.
    """

    devices: tuple[str, ...] = ("cuda",)

    def __init__(
        self, problem: LogLikelihood, step: Callable[..., Sequence[Tensor]], wanted: bool = True
    ) -> None:
        self._problem, self._step = problem, step
        self.is_on = wanted and problem.device.type in self.devices and not problem.is_streamed
        self._replay: Callable[[], None] | None = None
        self._buffers: list[Tensor] = []
        self._rows_in_a_step = 0

    def __call__(
        self, state: Sequence[Tensor], inputs: Sequence[Tensor], times: int = 1
    ) -> Sequence[Tensor]:
        if self.is_on and self._replay is None:
            self._prepare(state, inputs)
        if self._replay is None:
            for _ in range(times):
                state = self._step(*state, *inputs)
            return state
        torch._foreach_copy_(self._buffers, [*state, *inputs])
        for _ in range(times):
            self._replay()
        self._problem.rows_seen += times * self._rows_in_a_step
        return [each.clone() for each in self._buffers[: len(state)]]

    @uncounted()
    def _prepare(self, state: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        problem, seen = self._problem, self._problem.rows_seen
        once = self._step(*state, *inputs)
        self._rows_in_a_step = problem.rows_seen - seen
        twice, reason = self._step(*once, *inputs), None
        buffers = [each.clone() for each in (*state, *inputs)]

        def step_in_place() -> None:  # a graph always works on the same memory
            torch._foreach_copy_(buffers[: len(state)], list(self._step(*buffers)))

        try:
            replay = record(step_in_place, problem.device)
            torch._foreach_copy_(buffers, [*state, *inputs])
            replay()
            replay()
            pairs = zip(buffers, twice, strict=False)
            if not all(torch.allclose(*pair, 1e-4, 1e-6, equal_nan=True) for pair in pairs):
                reason = "its results differ from those of the plain steps"
        except RuntimeError as error:  # such as for a module that reads a value back
            reason = f"it raised {str(error).strip().partition(chr(10))[0][:200]}"
        problem.rows_seen = seen
        if reason:
            problem.network.declined[NAME], self.is_on = reason, False
        else:
            self._replay, self._buffers = replay, buffers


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
