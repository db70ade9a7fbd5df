"""Repeating a method's step by the fastest route: a kernel, a CUDA graph, compiled, or in Python.

A method writes its step once, as a plain function of named tuples of tensors:

    state, record = step(gradients, state, inputs, constants, **options)

`inputs` differ from step to step, such as a batch and its noise, and `constants` do not. `record`
says what happened in the step. Each faster route is verified against that function before it is
used, so an edit to a step takes effect even where a kernel would have replaced it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bdlrun.backends import replay
from bdlrun.backends.gradients import PosteriorGradients
from bdlrun.backends.verification import REORDERED, REPLAYED, Tensors, Verified, clones, verify

# With two steps, the check also sees whether the state is carried from one step to the next.
_VERIFIED_STEPS = 2


class Scan:
    """A loop over one kind of step, which counts its passes and never waits for the device.

    Args:
        gradients: What the step takes its gradients from.
        step: The plain function. The state's first field is theta, and it may overwrite the state.
        kernel: The name of the method of `StepKernels` that computes the same, if there is one.
        record: The named tuple that the step returns beside the state, if it returns one.
        traceable: Whether the step may be compiled or replayed. Such a step must not read a value
            back, draw random numbers, or keep anything in Python between calls.
        options: Plain numbers, which the step and the kernel get by name.
    """

    def __init__(
        self,
        gradients: PosteriorGradients,
        step: Callable[..., tuple[Any, Any]],
        *,
        kernel: str | None = None,
        record: Any = None,
        traceable: bool = True,
        **options: float,
    ) -> None:
        self._gradients, self._problem = gradients, gradients.problem
        self._step, self._kernel, self._record, self._options = step, kernel, record, options
        self._traceable = traceable
        self._graphs: dict[tuple[Any, ...], Verified | None] = {}
        self._layout: _Layout | None = None

    def __call__(
        self, state: Any, inputs: Any, constants: Any, steps: int | None = None
    ) -> tuple[Any, Any]:
        """Returns the last state, and the records with a step in front.

        The `inputs` have a step in front too. Without any, `steps` gives the number. The state and
        the inputs may be overwritten. Only the last of the constants may be None.
        """
        steps = len(inputs[0]) if steps is None else steps
        if not steps:
            return state, None
        if self._layout is None:
            self._layout = _Layout(state, inputs, constants)
            self._one_step: Callable[..., Tensors] = self._plain_step
            if self._traceable:
                self._one_step = self._gradients.compiled_with(self._plain_step, len(state))
        tensors = [*state, *(inputs or ()), *(value for value in constants if value is not None)]
        results = self._run(self._layout, tensors, steps, getattr(constants, "axes", None) is None)
        records = self._record._make(results[len(state) :]) if self._record else None
        return state._make(results[: len(state)]), records

    def _run(self, layout: "_Layout", tensors: Tensors, steps: int, lacks_axes: bool) -> Tensors:
        kernels, route = self._gradients.kernels, None
        # The kernels work in the parameters' own coordinates, and not along measured axes.
        if kernels and self._kernel and lacks_axes:
            verdicts, name = kernels.route.verified_steps, f"The kernel for {self._kernel} steps"
            loop = partial(self._in_kernel, layout)
            verdict = self._verdict(verdicts, name, lambda _: loop, layout, tensors)
            # The verdict may be from another prior's kernels, so only its count is used.
            route = verdict and verdict._replace(function=loop)
        elif self._traceable and replay.is_possible(self._problem):
            record = partial(self._recorded_loop, layout)
            route = self._verdict(self._graphs, replay.NAME, record, layout, tensors)
        if route is None:
            return self._in_python(layout, *tensors, steps=steps)
        self._problem.count_rows(steps * route.rows // _VERIFIED_STEPS)
        return route.function(*tensors, steps=steps)

    def _verdict(
        self,
        verdicts: dict[tuple[Any, ...], Verified | None],
        name: str,
        build: Callable[[Tensors], Callable[..., Tensors]],
        layout: "_Layout",
        tensors: Tensors,
    ) -> Verified | None:
        """Verifies a faster loop at its first use with these shapes."""
        state, inputs, constants = layout.split(tensors)
        first_inputs = [by_step[0] for by_step in inputs]
        key = name, *(tensor.shape for tensor in (*state, *first_inputs, *constants))
        if key not in verdicts:
            repeated = [torch.stack([value] * _VERIFIED_STEPS) for value in first_inputs]
            verdicts[key] = verify(
                self._problem,
                name,
                partial(self._in_python, layout),
                lambda: build([*state, *first_inputs, *constants]),
                [*state, *repeated, *constants],
                len(state),
                REPLAYED if name == replay.NAME else REORDERED["float32"],
            )
        return verdicts[key]

    def _plain_step(self, *tensors: Tensor) -> Tensors:
        """One step as a function of plain tensors, which is what the compiler and a graph take."""
        assert self._layout is not None
        state, record = self._step(self._gradients, *self._layout.named(tensors), **self._options)
        return *state, *(record or ())

    def _in_python(
        self, layout: "_Layout", *tensors: Tensor, steps: int = _VERIFIED_STEPS
    ) -> Tensors:
        state, inputs, constants = layout.split(tensors)
        records = _Records(steps)
        for number, step_inputs in enumerate(_by_step(inputs, steps)):
            results = self._one_step(*state, *step_inputs, *constants)
            state = results[: len(state)]
            records.put(number, results[len(state) :])
        return [*state, *records.fields]

    def _in_kernel(
        self, layout: "_Layout", *tensors: Tensor, steps: int = _VERIFIED_STEPS
    ) -> Tensors:
        state, inputs, constants = layout.named(tensors)
        kernel = getattr(self._gradients.kernels, str(self._kernel))
        return [*state, *kernel(state, inputs, constants, steps, **self._options)]

    def _recorded_loop(self, layout: "_Layout", example: Tensors) -> Callable[..., Tensors]:
        """A graph always works on the same memory, so values are copied in and out of buffers."""
        buffers = clones(example)
        state_buffers, input_buffers, constant_buffers = layout.split(buffers)
        record_buffers = clones(self._one_step(*clones(example))[len(state_buffers) :])

        def step_in_place() -> None:
            _copy([*state_buffers, *record_buffers], self._one_step(*buffers))

        replay_step = replay.record(step_in_place, self._problem.device)

        def loop(*tensors: Tensor, steps: int = _VERIFIED_STEPS) -> Tensors:
            state, inputs, constants = layout.split(tensors)
            _copy([*state_buffers, *constant_buffers], [*state, *constants])
            records = _Records(steps)
            for number, step_inputs in enumerate(_by_step(inputs, steps)):
                _copy(input_buffers, step_inputs)
                replay_step()
                records.put(number, record_buffers)
            return [*clones(state_buffers), *records.fields]

        return loop


class _Layout:
    """Where the state, the inputs and the constants stand in a step's flat list of tensors."""

    def __init__(self, state: Any, inputs: Any, constants: Any) -> None:
        self._state, self._inputs, self._constants = type(state), type(inputs), type(constants)
        self._first_input = len(state)
        self._first_constant = len(state) + len(inputs or ())

    def split(self, tensors: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        return (
            tensors[: self._first_input],
            tensors[self._first_input : self._first_constant],
            tensors[self._first_constant :],
        )

    def named(self, tensors: Tensors) -> tuple[Any, Any, Any]:
        state, inputs, constants = self.split(tensors)
        # Where there are no inputs, their type is that of None, and calling it gives None.
        return self._state(*state), self._inputs(*inputs), self._constants(*constants)


class _Records:
    """Collects the record of each step, in tensors that have a step in front."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self.fields: list[Tensor] = []

    def put(self, number: int, record: Tensors) -> None:
        if number == 0:
            self.fields = [value.new_empty(self._steps, *value.shape) for value in record]
        for field, value in zip(self.fields, record, strict=True):
            field[number] = value


def _by_step(inputs: Tensors, steps: int) -> list[Tensors]:
    return list(zip(*inputs, strict=True)) if inputs else [()] * steps


def _copy(buffers: Tensors, values: Tensors) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer.copy_(value)
