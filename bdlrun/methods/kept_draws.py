"""Keeping an evenly thinned part of a method's draws, of bounded size."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.network.streamed_inputs import subset_of
from bdlrun.errors import NonFiniteError, UsageError
from bdlrun.methods.base import Draws, Method
from bdlrun.metrics.diagnostics import chain_diagnostics

_TRACE_LENGTH, _TRACED_ROWS, _LIKELIHOOD_ROWS, _OUTPUTS_AT_ONCE = 1024, 32, 2000, 2_000_000


@dataclass
class Thinning:
    """Each chain keeps its draws number `stride - 1`, `2 * stride - 1` and so on."""

    stride: int
    # Below one draw for each chain, only the first chains keep any.
    chains: int

    @classmethod
    def fitting(
        cls, max_bytes: int, parameters: int, chains: int, draws: int, multiple_of: int = 1
    ) -> Self:
        room = max_bytes // (4 * parameters)
        stride = min(draws, draws // (room // chains + 1) + 1)
        stride = min(-(-stride // multiple_of), max(1, draws // multiple_of)) * multiple_of
        return cls(stride, min(chains, room))

    def kept(self, draws: Draws) -> Draws | None:
        labels = enumerate(zip(draws.chains, draws.indices, strict=True))
        kept = [i for i, (c, index) in labels if c < self.chains and (index + 1) % self.stride == 0]
        return draws.take(kept) if kept else None


class KeptDraws:
    """In memory, chain after chain."""

    def __init__(self, method: Method[Any], max_bytes: int) -> None:
        self._problem, plan, tensors = method.problem, method.plan, 2 if method.is_linearised else 1
        size = self._problem.size
        self._thinning = Thinning.fitting(
            int(max_bytes), tensors * size, plan.chains, plan.draws_per_chain
        )
        if self._thinning.chains < 1:
            raise UsageError(
                f"max_bytes={max_bytes} holds no draw. Give at least {4 * tensors * size}."
            )
        shape = self._thinning.chains, plan.draws_per_chain // self._thinning.stride
        self._theta = torch.empty(*shape, size)
        self._centres = torch.empty(*shape, size) if method.is_linearised else None
        self._is_filled = torch.zeros(shape, dtype=torch.bool)

    def add(self, draws: Draws) -> None:
        if not draws.theta.isfinite().all():
            raise NonFiniteError("A draw is not finite. Standardise the data, or narrow the prior.")
        if kept := self._thinning.kept(draws):
            places = kept.chains, [index // self._thinning.stride for index in kept.indices]
            self._theta[places], self._is_filled[places] = kept.theta.detach().cpu(), True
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

    @torch.no_grad()
    def chain_diagnostics(self) -> dict[str, float]:
        """R-hat and ESS of the log-likelihood, and of the predictions for some training rows."""
        problem, length = self._problem, int(self._is_filled.sum(1).min())
        if not length:
            return {}
        traced = self._theta[:, : length : -(-length // _TRACE_LENGTH)]
        rows = np.linspace(0, problem.rows - 1, min(problem.rows, _LIKELIHOOD_ROWS), dtype=int)
        inputs, targets = subset_of(problem.inputs, rows.tolist()), problem.targets[rows.tolist()]
        at_once = max(1, _OUTPUTS_AT_ONCE // (len(rows) * problem.likelihood.outputs))
        fits, predictions = [], []
        for theta in (some for chain in traced for some in chain.split(at_once)):
            outputs = problem.network.outputs(theta.to(problem.device), inputs)
            fits.append(problem.likelihood.log_prob(outputs, targets).mean(1).cpu())
            each: Any = problem.likelihood.distribution(
                outputs[:, :: -(-len(rows) // _TRACED_ROWS)]
            )
            is_class = problem.likelihood.of_one_target.task == "classification"
            values = getattr(each, "base_dist", each).probs if is_class else each.mean
            predictions.append(values.flatten(1).cpu())
        by_chain = [torch.cat(each).unflatten(0, traced.shape[:2]) for each in (fits, predictions)]
        return chain_diagnostics(by_chain[0].numpy(), by_chain[1].permute(2, 0, 1).numpy())
