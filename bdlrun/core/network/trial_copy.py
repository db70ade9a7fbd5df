"""A copy of a user's module on which its behaviour is checked, with any weights."""

import math
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor, nn

from bdlrun.core.network.copying import copied
from bdlrun.core.network.slots import Slot, slots_of
from bdlrun.core.network.weights import assign, flattened, inferred, trial_weights
from bdlrun.core.randomness import derive
from bdlrun.core.user_code import blamed_on

# A module with more parameters than this is checked in float32, to save time and memory.
_MOST_PARAMETERS_IN_FLOAT64 = 10_000_000
# Trial weights lie this far from the given ones, in units in which few of a layer's units saturate.
# The first leaves a deep network its signal, and the second reaches clamps and other branches.
_DISTANCES = (0.5, 3.0)
# A module that does not accept any weights gets the given ones, changed by about this fraction.
_SMALL_CHANGE = 0.05
# Random signs repeat after this many weights. It is a prime, so that no two rows get the same.
_SIGNS = 10_007


class TrialCopy:
    """The module as a function of a flat vector, in float64 where it allows that.

    Attributes:
        module: The copy, which the checks may spoil.
        rows: The few rows on which it is run.
        parameters: Its inferred tensors, by name.
        slots: Their places in the flat vector.
        given: The weights that it came with.
    """

    def __init__(self, module: nn.Module, rows: Tensor) -> None:
        self.module = _in_float64(module, rows) or copied(module)
        self.parameters = inferred(self.module)
        self.slots = slots_of(self.parameters)
        self.given = self.weights()
        self.rows = self.converted(rows)
        shapes = [slot.shape for slot in self.slots]
        self._noise = trial_weights(shapes, 1.0, derive(0, "trial copy")).to(self.given)

    def converted(self, rows: Tensor) -> Tensor:
        return rows.to(self.given) if rows.is_floating_point() else rows

    def weights(self) -> Tensor:
        """Gives the values that the inferred tensors hold now."""
        return flattened(self.parameters.values())

    def noise(self, number: int) -> Tensor:
        """Gives one of many random vectors, each with the size of a layer's usual weights."""
        # Drawing anew would take longer than a pass, so only the signs change.
        size = len(self._noise)
        signs = derive(0, "trial signs", number).choice([-1.0, 1.0], min(size, _SIGNS))
        repeated = torch.from_numpy(signs).to(self._noise).repeat(math.ceil(size / len(signs)))
        return repeated[:size].mul_(self._noise)

    @torch.no_grad()
    def outputs(self, theta: Tensor, rows: Tensor | None = None) -> Tensor:
        """Gives the outputs in float64. They are NaN if the module does not accept the weights."""
        assign(self.parameters.values(), theta)
        with suppress(Exception):  # such as a distribution's check that its scale is positive
            return self.module((self.rows if rows is None else rows).clone()).double()
        return torch.full((1, 1), torch.nan, dtype=torch.float64)

    def gradients(self, outputs: Tensor) -> dict[str, Tensor]:
        """Gives the gradient of the outputs' `uneven_sum`, for the tensors in their graph."""
        if not outputs.requires_grad:
            return {}
        tensors = list(self.parameters.values())
        with blamed_on("The model's backward pass"):
            found = torch.autograd.grad(uneven_sum(outputs), tensors, allow_unused=True)
        named = zip(self.parameters, found, strict=True)
        return {name: gradient.to_dense() for name, gradient in named if gradient is not None}

    def points(self, count: int, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields up to so many trial weights that the module accepts, each with its outputs.

        The weights are in place when they are yielded, and the outputs have a graph.
        """
        for number in range(count):
            noise = self.noise(number)
            moved = self.given.add(noise, alpha=_DISTANCES[number % len(_DISTANCES)])
            if (outputs := self.accepted(moved, rows)) is None:
                moved = self.near_given(noise)
                outputs = self.accepted(moved, rows)
            if outputs is not None:
                yield moved, outputs

    def near_given(self, noise: Tensor) -> Tensor:
        return self.given * (1 + _SMALL_CHANGE * noise)

    def slots_with(self, flags: Tensor) -> list[Slot]:
        """Gives the slots in which any of these flags, one for each weight, is set."""
        return [slot for slot in self.slots if flags[slot.span].any()]

    def accepted(self, theta: Tensor, rows: Tensor) -> Tensor | None:
        """Gives the outputs with their graph, or None if the module does not take these weights."""
        assign(self.parameters.values(), theta)
        with suppress(Exception):
            outputs = self.module(rows.clone())
            return outputs if outputs.isfinite().all() else None
        return None


def uneven_sum(outputs: Tensor) -> Tensor:
    """Adds the outputs up with factors of both signs, so that no symmetry cancels a fault."""
    factors = torch.arange(outputs.numel(), dtype=torch.float64).cos()
    return outputs.flatten().double() @ factors


@torch.no_grad()
def _in_float64(module: nn.Module, rows: Tensor) -> nn.Module | None:
    if sum(tensor.numel() for tensor in module.parameters()) > _MOST_PARAMETERS_IN_FLOAT64:
        return None
    with suppress(Exception):  # the module may cast to float32 itself
        double = copied(module, torch.float64)
        double(rows.double() if rows.is_floating_point() else rows.clone())
        return double
    return None
