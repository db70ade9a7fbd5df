"""Keeping an evenly thinned part of a method's draws, of bounded size."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.base import Draws, Method

# Draws are kept in float32.
_BYTES_OF_A_WEIGHT = 4


@dataclass
class Thinning:
    """Each chain keeps its draws number `stride - 1`, `2 * stride - 1` and so on."""

    stride: int
    # If there is no room for one draw of each chain, only this many of the first chains keep any.
    chains: int

    @classmethod
    def fitting(
        cls, max_bytes: int, parameters: int, chains: int, draws: int, multiple_of: int = 1
    ) -> Self:
        """Gives the shortest stride with which chains of so many `draws` fit in `max_bytes`."""
        room = max_bytes // (_BYTES_OF_A_WEIGHT * parameters)
        stride = min(draws, draws // (room // chains + 1) + 1)
        stride = min(-(-stride // multiple_of), max(1, draws // multiple_of)) * multiple_of
        return cls(stride, min(chains, room))

    def kept(self, draws: Draws) -> Draws | None:
        positions = [
            position
            for position, (chain, index) in enumerate(zip(draws.chains, draws.indices, strict=True))
            if chain < self.chains and (index + 1) % self.stride == 0
        ]
        return draws.take(positions) if positions else None


class KeptDraws:
    """Collects a method's thinned draws in memory, chain after chain."""

    def __init__(self, method: Method[Any], max_bytes: int) -> None:
        plan, size = method.plan, method.problem.size
        # A draw of a linearised network also keeps its centre.
        weights = 2 * size if method.is_linearised else size
        self._thinning = Thinning.fitting(
            int(max_bytes), weights, plan.chains, plan.draws_per_chain
        )
        if self._thinning.chains < 1:
            least = _BYTES_OF_A_WEIGHT * weights
            raise UsageError(f"max_bytes={max_bytes} holds no draw. Give at least {least}.")
        shape = self._thinning.chains, plan.draws_per_chain // self._thinning.stride
        self._theta = torch.empty(*shape, size)
        self._centres = torch.empty(*shape, size) if method.is_linearised else None
        self._is_filled = torch.zeros(shape, dtype=torch.bool)

    def add(self, draws: Draws) -> None:
        if not draws.theta.isfinite().all():
            raise NonFiniteError("A draw is not finite. Standardise the data, or narrow the prior.")
        if kept := self._thinning.kept(draws):
            places = kept.chains, [index // self._thinning.stride for index in kept.indices]
            self._theta[places] = kept.theta.detach().cpu()
            self._is_filled[places] = True
            if self._centres is not None and kept.centres is not None:
                self._centres[places] = kept.centres.cpu()

    def all(self) -> Draws:
        if not self._is_filled.any():
            raise UsageError("The method ended before any draw was kept. Make it longer.")
        chains, indices = self._is_filled.nonzero().T.tolist()
        centres = None if self._centres is None else self._filled(self._centres)
        return Draws(self._filled(self._theta), chains, indices, centres)

    def _filled(self, values: Tensor) -> Tensor:
        """A method may end early, on its budget. If it does not, this copies nothing."""
        return values.flatten(0, 1) if self._is_filled.all() else values[self._is_filled]

    def side_by_side(self, most: int) -> Tensor:
        """Gives `[chains, draws, size]`, cut to the shortest chain and thinned to `most` draws."""
        length = int(self._is_filled.sum(1).min())
        return self._theta[:, : length : max(1, -(-length // most))]
