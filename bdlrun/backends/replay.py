"""Replaying a step as a CUDA graph: one launch in place of one for each of its operations."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bdlrun.backends.compiling import Tensors, clones
from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.core.clock import uncounted
from bdlrun.core.wording import first_line

NAME = "A CUDA graph"
_WARM_UP_STEPS = 2


class _Recording(NamedTuple):
    replay: Callable[[], None]
    # A graph always works on the same memory. These are the step's arguments.
    buffers: list[Tensor]
    rows: int


class Replay:
    """Repeats `state = step(*state, *inputs)`. The step may overwrite the state.

    All that varies between calls must be among those tensors. The step may not read a value back
    or draw random numbers. If its graph fails, it runs as it is.
    """

    devices: tuple[str, ...] = ("cuda",)

    def __init__(
        self, problem: LogLikelihood, step: Callable[..., Tensors], wanted: bool = True
    ) -> None:
        self._problem, self._step = problem, step
        is_at_hand = not problem.is_streamed and problem.processes == 1
        self.is_on = wanted and problem.device.type in self.devices and is_at_hand
        self._by_shapes: dict[tuple[torch.Size, ...], _Recording] = {}

    def __call__(self, state: Tensors, inputs: Tensors, times: int = 1) -> Tensors:
        return self.scan(state, inputs, [()] * times)

    def scan(self, state: Tensors, inputs: Tensors, by_step: Sequence[Tensors]) -> Tensors:
        """A step for each entry of `by_step`, which holds that step's last arguments."""
        recording = self._recording(state, [*inputs, *by_step[0]]) if by_step else None
        if recording is None:
            for own in by_step:
                state = self._step(*state, *inputs, *own)
            return state
        shared = len(state) + len(inputs)
        _copy(recording.buffers[:shared], [*state, *inputs])
        for own in by_step:
            _copy(recording.buffers[shared:], own)
            recording.replay()
        self._problem.rows_seen += len(by_step) * recording.rows
        return clones(recording.buffers[: len(state)])

    def _recording(self, state: Tensors, inputs: Tensors) -> _Recording | None:
        if not self.is_on:
            return None
        shapes = tuple(each.shape for each in (*state, *inputs))
        if shapes not in self._by_shapes and (made := self._record(state, inputs)):
            self._by_shapes[shapes] = made
        return self._by_shapes.get(shapes)

    @uncounted()
    def _record(self, state: Tensors, inputs: Tensors) -> _Recording | None:
        problem, seen = self._problem, self._problem.rows_seen
        once = self._step(*clones(state), *inputs)
        rows = problem.rows_seen - seen
        twice, buffers = self._step(*once, *inputs), clones([*state, *inputs])

        def step_in_place() -> None:
            _copy(buffers[: len(state)], self._step(*buffers))

        try:
            replay = record(step_in_place, problem.device)
            _copy(buffers, [*state, *inputs])
            replay()
            replay()
            pairs = zip(buffers, twice, strict=False)
            if all(torch.allclose(*pair, 1e-4, 1e-6, equal_nan=True) for pair in pairs):
                return _Recording(replay, buffers, rows)
            reason = "its results differ from those of the plain steps"
        except RuntimeError as error:  # such as for a module that reads a value back
            reason = f"it raised {first_line(error)}"
        finally:
            problem.rows_seen = seen
        problem.network.declined[NAME], self.is_on = reason, False
        return None


def _copy(buffers: Tensors, values: Tensors) -> None:
    for buffer, each in zip(buffers, values, strict=True):
        buffer.copy_(each)


def record(work: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """As torch's notes on CUDA graphs ask, the work is first warmed up on a side stream.

    A wait for the host is an error already then, since a capture that fails leaves torch's
    generator and allocator half way through it.
    """
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    debug_mode = torch.cuda.get_sync_debug_mode()
    side.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.device(device), torch.cuda.stream(side), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
            try:
                for _ in range(_WARM_UP_STEPS):
                    work()
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
            with torch.cuda.graph(graph, stream=side):
                work()
    finally:
        torch.cuda.current_stream(device).wait_stream(side)
    return graph.replay
