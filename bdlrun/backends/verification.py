"""The one check of a faster form of a function: compiled, replayed as a graph, or in a kernel.

The faster form is used only if every one of its results agrees with the plain function's. The
plain function's own gradient has already been checked against the user's module.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from bdlrun.backends.log_likelihood import LogLikelihood
from bdlrun.core.devices import ROUNDING, uncounted
from bdlrun.core.wording import first_line

log = logging.getLogger(__name__)

Tensors = Sequence[Tensor]


class Tolerance(NamedTuple):
    # A fraction of the change that the function makes to a state, or of any other result's size.
    relative: float
    # This is added for a result without a value for each parameter. Such a result, like an energy
    # error, may be a small difference of large sums.
    absolute: float


# A compiler or a kernel sums in another order. The keys are the precisions of the network's passes.
REORDERED = {
    "float32": Tolerance(0.01, 0.1),
    "tf32": Tolerance(0.1, 0.1),
    "bfloat16": Tolerance(0.5, 0.1),
}
# A CUDA graph repeats the very same operations.
REPLAYED = Tolerance(1e-4, 1e-6)
# An ill-conditioned function may be off by this many times its response to a rounding error.
_TIMES_THE_RESPONSE = 3


class Verified(NamedTuple):
    function: Callable[..., Tensors]
    # The rows that the plain function sent through the network, which the faster form cannot count.
    rows: int


# For each key, such as the shapes of the arguments, the faster form or None.
Verdicts = dict[tuple[Any, ...], Verified | None]


@uncounted()
def verify(
    problem: LogLikelihood,
    name: str,
    plain: Callable[..., Tensors],
    build: Callable[[], Callable[..., Tensors] | None],
    example: Tensors,
    carried: int,
    tolerance: Tolerance,
) -> Verified | None:
    """Builds a faster form of `plain`, and returns it if the two agree on the `example`.

    Args:
        problem: If the faster form fails, its network notes the reason, and the run reports it.
        name: What that note calls the faster form. One that has failed is not tried again.
        plain: A function of tensors, of which the first is theta. It may overwrite them.
        build: Makes the faster form, or returns None if there is none for this function.
        example: The arguments to compare the two on.
        carried: How many of the first results are new values of the first arguments.
        tolerance: How far the results may differ.
    """
    if name in problem.network.declined:
        return None
    with problem.counting_apart() as count:
        expected = plain(*clones(example))
    with problem.counting_apart():
        try:
            if (fast := build()) is None:
                return None
            errors = _distances(fast(*clones(example)), expected)
        except Exception as error:  # tracers, compilers and graphs share no class of errors
            log.debug("%s failed.", name, exc_info=True)
            problem.network.declined[name] = (
                f"it raised {type(error).__name__}: {first_line(error)}"
            )
            return None
        allowed = _allowed_errors(expected, example[:carried], tolerance, problem.size)
        if not _are_within(errors, allowed):
            # At an optimum, for example, the signs of Adam's first steps are rounding errors.
            for sign in (1, -1):
                theta, *others = clones(example)
                nudged = plain(theta * (1 + sign * ROUNDING["float32"]), *others)
                for place, response in enumerate(_distances(nudged, expected)):
                    allowed[place] += _TIMES_THE_RESPONSE * response
    if not _are_within(errors, allowed):
        problem.network.declined[name] = "its results differ"
        return None
    return Verified(fast, count.rows)


def _allowed_errors(
    expected: Tensors, before: Tensors, tolerance: Tolerance, parameters: int
) -> list[float]:
    """A state is judged by its change, since a small wrong step would hide in its size."""
    allowed = []
    for place, result in enumerate(expected):
        size = _norm(result, result)
        change = _norm(result - before[place], result) if place < len(before) else size
        absolute = 0 if result.shape[-1:] == (parameters,) else tolerance.absolute
        allowed.append(tolerance.relative * change + ROUNDING["float32"] * size + absolute)
    return allowed


def _distances(found: Tensors, expected: Tensors) -> list[float]:
    return [_norm(ours - plain, plain) for ours, plain in zip(found, expected, strict=True)]


def _norm(values: Tensor, expected: Tensor) -> float:
    """Where the plain function overflows, there is nothing to agree with, so that is left out."""
    return values.where(expected.isfinite(), 0).cpu().double().norm().item()


def _are_within(errors: list[float], allowed: list[float]) -> bool:
    return all(error <= limit for error, limit in zip(errors, allowed, strict=True))


def clones(tensors: Tensors) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]
