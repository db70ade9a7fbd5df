"""The sweep for an MLP on the CPU: the torch engine's decisions, with far less arithmetic.

The cache is rebuilt from `theta` in every sweep, so rounding cannot build up along a chain.
"""

import numpy as np
import torch
from torch import Tensor

from bdlrun.backends.kernels.cpu.curves import NODES
from bdlrun.backends.kernels.cpu.forward import Features, PackedBytes, forward, gather_transposed
from bdlrun.backends.kernels.cpu.sweep import (
    ROWS_AT_ONCE,
    Cache,
    Decisions,
    decide,
    score_rows,
    visit_nodes,
)
from bdlrun.backends.kernels.simd.buffers import aligned_zeros, share_out
from bdlrun.backends.kernels.simd.lanes import LANES
from bdlrun.core.kernel_layout import Mlp
from bdlrun.methods.mcmc.gibbs.sweep import Engine, Sweep, SweepRule, kernel_sweeps_per_step
from bdlrun.problem import Problem

# A sweep with fewer rows times blocks than this is over before another thread has woken up.
_WORK_PER_THREAD = 50_000
# One spare cache line in each array keeps a tile's columns from sharing a set of the cache.
_SPARE_FLOATS = 16


class TrainingTable:
    """The training rows. Images stay bytes, so that each sweep moves a quarter of the memory."""

    def __init__(self, problem: Problem) -> None:
        source = problem.source
        self.targets = problem.likelihood.without_weights(problem.targets).float().numpy()
        self.row_weights = problem.row_weights.numpy()
        self.byte_scaling: tuple[np.ndarray, np.ndarray] | None = None
        if source.byte_scaling is None or problem.network.body is not None:
            self.rows = problem.table.numpy()
            return
        pixels = source.inputs[:].reshape(problem.rows, -1)
        if pixels.shape[1] % 4:  # four pixels are packed into each 32-bit word
            pixels = np.pad(pixels, ((0, 0), (0, -pixels.shape[1] % 4)))
        self.rows = np.require(pixels, requirements=["C", "A", "W"]).view("<u4")
        mean, std = (
            np.broadcast_to(values, source.inputs.shape[1:]).ravel()
            for values in source.byte_scaling
        )
        self.byte_scaling = (1 / std).astype(np.float32), (-mean / std).astype(np.float32)


class CompiledBatch:
    """One thread's memory: a batch of rows, and the network's values on it."""

    def __init__(self, table: TrainingTable, mlp: Mlp, size: int) -> None:
        self._table = table
        length = size + -size % ROWS_AT_ONCE + _SPARE_FLOATS
        units = mlp.first_unit[-1]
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


class CompiledEngine(Engine):
    name = "compiled"
    has_own_threads = True

    def __init__(self, rule: SweepRule, mlp: Mlp, chains: int) -> None:
        super().__init__(rule)
        self._mlp = mlp
        work = chains * rule.batch_size * len(rule.blocks)
        self.sweeps_per_step = kernel_sweeps_per_step(work)
        workers = min(chains, torch.get_num_threads(), 1 + work // _WORK_PER_THREAD)
        table = TrainingTable(rule.problem)
        self._batches = [CompiledBatch(table, mlp, rule.batch_size) for _ in range(workers)]
        self._first_block = rule.blocks.first_of_layer.tolist()
        self._node_cuts = [self._cuts_of(layer) for layer in range(len(rule.blocks.per_layer))]

    def _cuts_of(self, layer: int) -> np.ndarray | None:
        """Where each of the layer's nodes is cut, or None if its block spans several nodes."""
        first, stop = self._first_block[layer : layer + 2]
        bounds = self.rule.blocks.bounds[first : stop + 1]
        cuts, node_size = bounds - bounds[0], self._mlp.widths[layer] + 1
        return cuts[cuts <= node_size] if cuts[1] <= node_size else None

    def _sweep(
        self, theta: Tensor, proposal: Tensor, log_uniforms: Tensor, rows: Tensor | None
    ) -> Sweep:
        rule, blocks = self.rule, self.rule.blocks
        current, proposed, thresholds = theta.numpy(), proposal.numpy(), log_uniforms.numpy()
        # No block changes before its own visit, so the prior's part is known up front.
        prior_log_ratios = rule.problem.prior.log_ratio(proposal.double(), theta.double()).numpy()
        result = np.empty_like(current)
        log_ratios = np.zeros(log_uniforms.shape)
        accepted = np.zeros(log_uniforms.shape, bool)
        log_likelihoods = np.zeros(len(theta))

        @np.errstate(all="ignore")  # non-finite proposals are rejected and counted
        def sweep_chains(worker: int, chains: slice) -> None:
            batch = self._batches[worker]
            for chain in range(chains.start, chains.stop):
                decisions = Decisions(
                    likelihood_scale=float(rule.likelihood_scale),
                    keep_rejected=rule.keep_rejected,
                    log_uniform=thresholds[chain],
                    prior_log_ratio=np.bincount(blocks.block_of_parameter, prior_log_ratios[chain]),
                    log_ratio=log_ratios[chain],
                    accepted=accepted[chain],
                    left_in=np.zeros(1),
                )
                batch.load(None if rows is None else rows.numpy()[chain])
                self._sweep_chain(current[chain], proposed[chain], batch, decisions)
                has_moved = accepted[chain][blocks.block_of_parameter]
                result[chain] = np.where(has_moved, proposed[chain], current[chain])
                log_likelihoods[chain] = batch.cache.log_probs[: rule.batch_size].sum(dtype=float)

        share_out(len(theta), len(self._batches), sweep_chains)
        return Sweep(*map(torch.from_numpy, (result, accepted, log_ratios, log_likelihoods)))

    def _sweep_chain(
        self, theta: np.ndarray, proposal: np.ndarray, batch: CompiledBatch, decisions: Decisions
    ) -> None:
        mlp, cache, steps = self._mlp, batch.cache, proposal - theta
        working = theta.copy()
        self._refresh(working, batch, 0)
        for layer, cuts in enumerate(self._node_cuts):
            if cuts is None:
                self._visit_whole(layer, working, proposal, batch, decisions)
                continue
            units = mlp.first_unit
            inputs = cache.post[units[layer - 1] : units[layer]] if layer else batch.inputs
            first_block = self._first_block[layer]
            visit_nodes(mlp, working, steps, layer, inputs, cuts, first_block, cache, decisions)
            if layer + 1 < len(self._node_cuts):
                self._refresh(working, batch, layer + 1)

    def _visit_whole(
        self,
        layer: int,
        working: np.ndarray,
        proposal: np.ndarray,
        batch: CompiledBatch,
        decisions: Decisions,
    ) -> None:
        """Decides a block of one layer or more by a forward pass, on which nothing can be saved."""
        block, log_probs = self._first_block[layer], batch.cache.log_probs[: batch.cache.rows]
        parameters = slice(*self.rule.blocks.bounds[block : block + 2])
        before, log_probs_before = working[parameters].copy(), log_probs.copy()
        working[parameters] = proposal[parameters]
        self._refresh(working, batch, layer)
        if not decide(decisions, block, (log_probs - log_probs_before).sum(dtype=float)):
            working[parameters] = before
            self._refresh(working, batch, layer)

    def _refresh(self, theta: np.ndarray, batch: CompiledBatch, layer: int) -> None:
        """Recomputes the cache from this layer on."""
        cache = batch.cache
        forward(self._mlp, theta, batch.inputs, layer, cache.pre, cache.post, cache.rows)
        score_rows(self._mlp, cache)
