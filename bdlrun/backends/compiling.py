"""Tracing a function of tensors, with any gradient in it, and compiling that as one graph."""

import logging
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.backends.verification import REORDERED, Tensors, Verdicts, Verified, clones, verify
from bdlrun.core import effort

NAME = "Torch's compiler"
# The seconds that compiling saves on each call, by the kind of device.
_SAVING_PER_CALL = {"cpu": 1e-3, "cuda": 2e-4}
# The seconds that it saves on each multiplication of the forward pass.
_SAVING_PER_MULTIPLICATION = {"cpu": 4e-12, "cuda": 2e-13}
# A function that is called with more shapes than this would spend its savings on compiling.
_MOST_SHAPES = 8
_CPU_OPTIONS = {
    "cpp_wrapper": True,
    # Torch's own tanh would take longer than a small layer's product.
    "cpp.use_decompose_tanh": True,
    "cpp.enable_floating_point_contract_flag": "fast",
}
# After it has freed a block of so many bytes, malloc keeps smaller ones for reuse.
_LARGEST_BLOCK_KEPT = 30_000_000

# While one compiled function is traced, this lists the others that it calls.
_inner_calls: ContextVar[list["Compiled"] | None] = ContextVar("inner_calls", default=None)


def compiling_pays(problem: LogLikelihood, calls: int, rows: int) -> bool:
    """Whether so many gradients, on so many rows in all, repay the time to compile them.

    It counts operations and reads no clock, so that a resumed run decides alike.
    """
    device = problem.device.type
    if device not in _SAVING_PER_CALL:
        return False
    # The attribute is set by models whose time goes to library calls, which gain nothing.
    if device == "cpu" and getattr(problem.network.module, "eager_on_cpu", False):
        return False
    multiplications = rows * problem.network.row_cost.multiplications
    saved = calls * _SAVING_PER_CALL[device] + multiplications * _SAVING_PER_MULTIPLICATION[device]
    return saved >= effort.current().compile_seconds


def has_a_compiler() -> bool:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++", "cl"]
    return any(shutil.which(name) for name in names)


class Compiled:
    """A function of tensors that is compiled, and verified, at its first call with each shape.

    All that varies between calls must be among the arguments, which the function may overwrite.
    Its first `carried` results are the new values of its first arguments.

    If it calls another `Compiled` once, that one becomes part of its graph. If it makes several
    such calls, as for each chunk of many rows, the inner function is compiled and this one is not.
    """

    def __init__(
        self, problem: LogLikelihood, function: Callable[..., Tensors], carried: int = 0
    ) -> None:
        self._problem, self._function, self._carried = problem, function, carried
        self._by_shapes: Verdicts = {}

    def __call__(self, *tensors: Tensor) -> Tensors:
        if (calls := _inner_calls.get()) is not None:
            calls.append(self)
            return self._function(*tensors)
        # A compiled graph checks neither the shapes nor the types of its arguments.
        shapes = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
        if shapes not in self._by_shapes and len(self._by_shapes) < _MOST_SHAPES:
            self._by_shapes[shapes] = self._compile([tensor.contiguous() for tensor in tensors])
        compiled = self._by_shapes.get(shapes)
        if compiled is None:
            return self._function(*tensors)
        self._problem.count_rows(compiled.rows)
        return compiled.function(*tensors)

    def _compile(self, example: Tensors) -> Verified | None:
        def build() -> Callable[..., Tensors] | None:
            if len(inner_calls) > 1:  # `verify` has called the plain function once by now
                return None
            with warnings.catch_warnings(action="ignore"):
                return compile_graph(self._function, clones(example))

        problem, tolerance = self._problem, REORDERED[self._problem.precision]
        with _inlining() as inner_calls:
            return verify(problem, NAME, self._function, build, example, self._carried, tolerance)


def compile_graph(function: Callable[..., Tensors], example: Tensors) -> Callable[..., Tensors]:
    """Calls Inductor directly, since the guards of `torch.compile` would add a tenth to a step.

    Torch keeps the compiled code between runs.
    """
    import torch._inductor as inductor  # slow to import
    from torch.fx.experimental.proxy_tensor import make_fx

    # This logger would warn on every machine without a GPU that it has none.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    # Fake tensors have no values, so a module that reads one fails instead of having it fixed.
    traced = make_fx(
        lambda *tensors: tuple(function(*tensors)),
        tracing_mode="fake",
        _allow_non_fake_inputs=True,
    )(*example)
    constants = _lift_constants(traced)
    options = _CPU_OPTIONS if example[0].is_cpu else {}
    graph: Any = inductor.compile(traced, [*constants, *example], options)
    # Freeing one large block keeps each step from asking the system for new pages.
    torch.empty(_LARGEST_BLOCK_KEPT, dtype=torch.uint8, device="cpu")
    return lambda *tensors: graph(*constants, *[tensor.contiguous() for tensor in tensors])


def _lift_constants(traced: torch.fx.GraphModule) -> list[Tensor]:
    """Turns the data and the prior into arguments, so that other values reuse the same code."""
    graph, constants = traced.graph, list[Tensor]()
    with graph.inserting_before(next(iter(graph.nodes))):
        for node in graph.find_nodes(op="get_attr"):
            argument = graph.placeholder(f"constant_{len(constants)}")
            node.replace_all_uses_with(argument, propagate_meta=True)
            constants.append(getattr(traced, str(node.target)).detach())
            graph.erase_node(node)
    graph.set_codegen(torch.fx.graph.CodeGen())  # which takes a flat list of arguments
    traced.recompile()
    return constants


@contextmanager
def _inlining() -> Iterator[list[Compiled]]:
    calls: list[Compiled] = []
    token = _inner_calls.set(calls)
    try:
        yield calls
    finally:
        _inner_calls.reset(token)
