"""One thread's memory for the compiled engine, and loading a batch into it."""

import numpy as np

from bdlrun.backends.kernels.cpu.curves import NODES
from bdlrun.backends.kernels.cpu.forward import Features, PackedBytes, gather_transposed
from bdlrun.backends.kernels.cpu.sweep import ROWS_AT_ONCE, Cache
from bdlrun.backends.kernels.simd.buffers import aligned_zeros
from bdlrun.backends.kernels.simd.lanes import LANES
from bdlrun.core.kernel_layout import Mlp
from bdlrun.problem import Problem


class TrainingTable:
    """The training rows. Images stay bytes, a quarter of the memory to move in each sweep."""

    def __init__(self, problem: Problem) -> None:
        source = problem.source
        self.targets = problem.likelihood.without_weights(problem.targets).float().numpy()
        self.row_weights = problem.row_weights.numpy()
        self.byte_scaling: tuple[np.ndarray, np.ndarray] | None = None
        if source.byte_scaling is None or problem.network.body is not None:
            self.rows = problem.table.numpy()
            return
        pixels = source.inputs[:].reshape(problem.rows, -1)
        if pixels.shape[1] % 4:
            pixels = np.pad(pixels, ((0, 0), (0, -pixels.shape[1] % 4)))
        self.rows = np.require(pixels, requirements=["C", "A", "W"]).view("<u4")
        mean, std = (
            np.broadcast_to(values, source.inputs.shape[1:]).ravel()
            for values in source.byte_scaling
        )
        self.byte_scaling = (1 / std).astype(np.float32), (-mean / std).astype(np.float32)


class CompiledBatch:
    def __init__(self, table: TrainingTable, mlp: Mlp, size: int) -> None:
        self._table = table
        # The odd cache line keeps one tile's columns from sharing a set of the cache.
        length, units = size + -size % ROWS_AT_ONCE + 16, mlp.first_unit[-1]
        self._columns = aligned_zeros(table.rows.shape[1], length, dtype=table.rows.dtype)
        scaling = table.byte_scaling
        self.inputs: Features = PackedBytes(self._columns, *scaling) if scaling else self._columns
        self.cache = Cache(
            rows=size,
            targets=aligned_zeros(length),
            row_weights=aligned_zeros(length),
            pre=aligned_zeros(units, length),
            post=aligned_zeros(units, length),
            log_probs=aligned_zeros(length),
            proposed_pre=aligned_zeros(length),
            moved=aligned_zeros(length, dtype=np.uint32),
            proposed_log_probs=aligned_zeros(length),
            tile=aligned_zeros(2, mlp.widths[1:].max(), LANES),
            curves=aligned_zeros(2, NODES, length),
        )
        self._holds_all_rows = False

    def load(self, rows: np.ndarray | None) -> None:
        if rows is None and self._holds_all_rows:
            return
        self._holds_all_rows = rows is None
        chosen = np.arange(self.cache.rows) if rows is None else rows
        # The kernels do not check bounds, and this lookup does.
        self.cache.targets[: self.cache.rows] = self._table.targets[chosen]
        self.cache.row_weights[: self.cache.rows] = self._table.row_weights[chosen]
        gather_transposed(self._table.rows, chosen, self._columns)
