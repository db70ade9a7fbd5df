"""Tracing a function of tensors, with any gradient in it, and compiling that as one graph."""

import logging
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.core import effort
from bdlrun.core.clock import uncounted
from bdlrun.core.wording import first_line

log = logging.getLogger(__name__)

NAME = "Torch's compiler"
# What compiling saves for a call and for a forward multiplication, in seconds.
_SECONDS_SAVED = {"cpu": (1e-3, 4e-12), "cuda": (2e-4, 2e-13)}
_MOST_SHAPES = 8
# How far results may differ, as a share of the change that a call makes.
_TOLERANCES = {"float32": 0.01, "tf32": 0.1, "bfloat16": 0.5}
# Torch's own tanh would take longer than a small layer's product.
_ON_A_CPU = {
    "cpp_wrapper": True,
    "cpp.use_decompose_tanh": True,
    "cpp.enable_floating_point_contract_flag": "fast",
}
_LARGEST_BLOCK_KEPT = 30_000_000

Tensors = Sequence[Tensor]
_inner_calls: ContextVar[list["Compiled"] | None] = ContextVar("inner_calls", default=None)


def compiling_pays(problem: LogLikelihood, calls: int, rows: int) -> bool:
    """For so many gradients, on so many rows in all. By counting, so that a resumed run agrees."""
    if problem.device.type not in _SECONDS_SAVED:
        return False
    # The attribute is set by models whose time goes to library calls, which gain nothing.
    if problem.device.type == "cpu" and getattr(problem.network.module, "eager_on_cpu", False):
        return False
    for_a_call, for_a_product = _SECONDS_SAVED[problem.device.type]
    saved = calls * for_a_call + rows * problem.network.row_cost.multiplications * for_a_product
    return saved >= effort.current().compile_seconds


def has_a_compiler() -> bool:
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++", "cl"]
    return any(shutil.which(name) for name in names)


class Compiled:
    """Compiled for each shape at its first call, and checked against the plain function there.

    All that varies between calls must be among the arguments, which the function may overwrite.
    Another of these that it calls once becomes part of its graph. If it calls more, as for each
    chunk of many rows, those are compiled and it is not.
    """

    def __init__(self, problem: LogLikelihood, function: Callable[..., Tensors]) -> None:
        self._problem, self._function = problem, function
        self._by_shapes: dict[tuple[Any, ...], Callable[..., Tensors]] = {}

    def __call__(self, *tensors: Tensor) -> Tensors:
        if (calls := _inner_calls.get()) is not None:
            calls.append(self)
            return self._function(*tensors)
        shapes = tuple([(each.shape, each.dtype) for each in tensors])  # a graph checks neither
        if shapes not in self._by_shapes and len(self._by_shapes) < _MOST_SHAPES:
            self._by_shapes[shapes] = self._compiled([each.contiguous() for each in tensors])
        return self._by_shapes.get(shapes, self._function)(*tensors)

    @uncounted()
    def _compiled(self, example: Tensors) -> Callable[..., Tensors]:
        problem, seen = self._problem, self._problem.rows_seen
        if NAME in problem.network.declined:
            return self._function
        with _inlining() as calls:
            expected = self._function(*clones(example))
        rows, problem.rows_seen = problem.rows_seen - seen, seen
        if len(calls) > 1:
            return self._function
        try:
            with _inlining(), warnings.catch_warnings(action="ignore"):
                graph = compile_graph(self._function, clones(example))
            found = graph(*clones(example))
            reason = None if self._agree(found, expected, example) else "its results differ"
        except Exception as error:  # the tracer and the compiler have no common kind of error
            log.debug("Compiling failed.", exc_info=True)
            reason = f"it raised {type(error).__name__}: {first_line(error)}"
        finally:
            problem.rows_seen = seen
        if reason:
            problem.network.declined[NAME] = reason
            return self._function

        def counted(*tensors: Tensor) -> Tensors:
            problem.rows_seen += rows
            return graph(*tensors)

        return counted

    def _agree(self, found: Tensors, expected: Tensors, example: Tensors) -> bool:
        """A step's results come in the order of its arguments, so its change can be told."""
        tolerance = _TOLERANCES[self._problem.precision]
        for ours, theirs, before in zip(found, expected, example, strict=False):
            change = theirs - before if before.shape == theirs.shape else theirs
            error, change, size = (
                each.where(theirs.isfinite(), 0).norm() for each in (ours - theirs, change, theirs)
            )
            # What has no value for each parameter may be a small difference of large sums.
            slack = 0 if theirs.shape[-1:] == (self._problem.size,) else 0.1
            if not error <= tolerance * change + 1e-6 * size + slack:
                return False
        return True


def compile_graph(function: Callable[..., Tensors], example: Tensors) -> Callable[..., Tensors]:
    """Torch keeps the compiled code between runs. `torch.compile` would add a tenth to a step."""
    import torch._inductor as inductor  # slow to import
    from torch.fx.experimental.proxy_tensor import make_fx

    # It would tell every machine without a GPU that it has none.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    # Fake tensors have no values, so a module that reads one fails instead of having it fixed.
    traced = make_fx(
        lambda *tensors: tuple(function(*tensors)),
        tracing_mode="fake",
        _allow_non_fake_inputs=True,
    )(*example)
    constants = _lift_constants(traced)
    options = _ON_A_CPU if example[0].is_cpu else {}
    graph: Any = inductor.compile(traced, [*constants, *example], options)
    # Having freed a large block, malloc keeps smaller ones, and a step asks for no new pages.
    torch.empty(_LARGEST_BLOCK_KEPT, dtype=torch.uint8, device="cpu")
    return lambda *tensors: graph(*constants, *[each.contiguous() for each in tensors])


def _lift_constants(traced: torch.fx.GraphModule) -> list[Tensor]:
    """Makes the data and the prior the first arguments, so that other values find the same code."""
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


def clones(tensors: Tensors) -> list[Tensor]:
    return [each.clone() for each in tensors]
