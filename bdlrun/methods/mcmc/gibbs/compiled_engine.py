"""The sweep for an MLP on the CPU: the torch engine's decisions, with far less arithmetic.

The cache is rebuilt from `theta` in every sweep, so rounding cannot build up along a chain.
"""

import numpy as np
import torch
from torch import Tensor

from bdlrun.backends.kernels.cpu.forward import forward
from bdlrun.backends.kernels.cpu.sweep import Decisions, decide, score_rows, visit_nodes
from bdlrun.backends.kernels.simd.buffers import share_out
from bdlrun.core.kernel_layout import Mlp
from bdlrun.methods.mcmc.gibbs.compiled_batch import CompiledBatch, TrainingTable
from bdlrun.methods.mcmc.gibbs.engine import Sweep, SweepRule

# Rows times blocks. A smaller sweep is over before another thread has woken up.
_WORK_PER_THREAD = 50_000
_WORK_PER_STEP = 100_000_000


class CompiledEngine:
    name = "compiled"
    has_own_threads = True

    def __init__(self, rule: SweepRule, mlp: Mlp, chains: int) -> None:
        self.rule, self._mlp = rule, mlp
        work = chains * rule.batch_size * len(rule.blocks)
        self.sweeps_per_step = int(np.clip(_WORK_PER_STEP // work, 1, 20))
        workers = min(chains, torch.get_num_threads(), 1 + work // _WORK_PER_THREAD)
        table = TrainingTable(rule.problem)
        self._batches = [CompiledBatch(table, mlp, rule.batch_size) for _ in range(workers)]
        self._first_block = np.r_[0, rule.blocks.per_layer.cumsum()].tolist()
        self._node_cuts = [self._cuts_of(layer) for layer in range(len(rule.blocks.per_layer))]

    def _cuts_of(self, layer: int) -> np.ndarray | None:
        """Where each of the layer's nodes is cut, or None if its block spans several nodes."""
        bounds = self.rule.blocks.bounds[
            self._first_block[layer] : self._first_block[layer + 1] + 1
        ]
        cuts, node_size = bounds - bounds[0], self._mlp.widths[layer] + 1
        return cuts[cuts <= node_size] if cuts[1] <= node_size else None

    def sweep(
        self, theta: Tensor, proposal: Tensor, log_uniforms: Tensor, rows: Tensor | None
    ) -> Sweep:
        rule, blocks = self.rule, self.rule.blocks
        current, proposed, thresholds = theta.numpy(), proposal.numpy(), log_uniforms.numpy()
        # No block changes before its own visit, so the prior's part is known up front.
        gains = rule.problem.prior.log_ratio(proposal.double(), theta.double()).numpy()
        result = np.empty_like(current)
        log_ratios = np.zeros(log_uniforms.shape)
        accepted, log_likelihoods = np.zeros(log_ratios.shape, bool), np.zeros(len(theta))

        @np.errstate(all="ignore")  # non-finite proposals are rejected and counted
        def sweep_chains(worker: int, chains: slice) -> None:
            batch = self._batches[worker]
            for c in range(chains.start, chains.stop):
                decisions = Decisions(
                    likelihood_scale=float(rule.likelihood_scale),
                    keep_rejected=rule.keep_rejected,
                    log_uniform=thresholds[c],
                    prior_log_ratio=np.bincount(blocks.block_of_parameter, gains[c]),
                    log_ratio=log_ratios[c],
                    accepted=accepted[c],
                    left_in=np.zeros(1),
                )
                batch.load(None if rows is None else rows.numpy()[c])
                self._sweep_chain(current[c], proposed[c], batch, decisions)
                result[c] = np.where(
                    accepted[c][blocks.block_of_parameter], proposed[c], current[c]
                )
                log_likelihoods[c] = batch.cache.log_probs[: rule.batch_size].sum(dtype=float)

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
        """A block of one layer or more, which leaves nothing to save on a forward pass."""
        block, log_probs = self._first_block[layer], batch.cache.log_probs[: batch.cache.rows]
        parameters = slice(*self.rule.blocks.bounds[block : block + 2])
        before, log_probs_before = working[parameters].copy(), log_probs.copy()
        working[parameters] = proposal[parameters]
        self._refresh(working, batch, layer)
        if not decide(decisions, block, (log_probs - log_probs_before).sum(dtype=float)):
            working[parameters] = before
            self._refresh(working, batch, layer)

    def _refresh(self, theta: np.ndarray, batch: CompiledBatch, layer: int) -> None:
        cache = batch.cache
        forward(self._mlp, theta, batch.inputs, layer, cache.pre, cache.post, cache.rows)
        score_rows(self._mlp, cache)
