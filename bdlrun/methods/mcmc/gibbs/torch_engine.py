"""The sweep as the paper states it, for any model on any device."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from bdlrun.core.devices import precise
from bdlrun.core.network.flat import Stage
from bdlrun.methods.mcmc.gibbs.engine import Sweep, SweepRule


class TorchEngine:
    """All chains move as one batch, and no decision is read back by the host."""

    name = "torch"
    has_own_threads = False
    sweeps_per_step = 1

    def __init__(self, rule: SweepRule, warnings: tuple[str, ...] = ()) -> None:
        """`warnings` say why a faster engine is not used."""
        self.rule, self.problem, self.warnings = rule, rule.problem, warnings
        blocks, device = rule.blocks, rule.problem.device
        self._order = torch.from_numpy(blocks.order).to(device)
        self._block_of_parameter = torch.from_numpy(blocks.block_of_parameter).to(device)
        self.stages = self.problem.network.stages
        sizes = [sum(slot.shape.numel() for slot in stage.slots.values()) for stage in self.stages]
        sizes[-1] = self.problem.size  # the last also takes any that no stage uses
        first_parameters = blocks.order[blocks.bounds[:-1]]
        self.stage_of_block = np.searchsorted(np.cumsum(sizes), first_parameters, side="right")

    def sweep(
        self, theta: Tensor, proposal: Tensor, log_uniforms: Tensor, rows: Tensor | None
    ) -> Sweep:
        problem, rule = self.problem, self.rule
        inputs = problem.inputs[None] if rows is None else problem.inputs[rows]
        targets = problem.targets if rows is None else problem.targets[rows]
        working = theta.clone()
        log_probs = self.row_log_probs(working, inputs, targets, 0)  # scored afresh on each batch
        stage, left_in = 0, torch.zeros_like(log_uniforms[:, 0])
        decisions, log_ratios = [], []
        # No block changes before its own visit.
        prior_log_ratios = problem.prior.log_ratio(precise(proposal), precise(theta))

        for b, (start, stop) in enumerate(pairwise(rule.blocks.bounds.tolist())):
            # What lies before the block's layer is final for this sweep: compute it once.
            inputs = self._through(self.stages[stage : self.stage_of_block[b]], working, inputs)
            stage = self.stage_of_block[b]

            block = self._order[start:stop]
            current, proposed = working[:, block], proposal[:, block]
            working[:, block] = proposed
            proposed_log_probs = self.row_log_probs(working, inputs, targets, stage)
            log_ratio = (
                rule.likelihood_scale * precise(proposed_log_probs - log_probs).sum(1)
                + prior_log_ratios[:, block].sum(1)
                + left_in
            )
            accepted = log_ratio.isfinite() & (log_uniforms[:, b] < log_ratio)
            if rule.keep_rejected:
                log_probs, left_in = proposed_log_probs, torch.where(accepted, 0, log_ratio)
            else:
                working[:, block] = torch.where(accepted[:, None], proposed, current)
                log_probs = torch.where(accepted[:, None], proposed_log_probs, log_probs)
            decisions.append(accepted)
            log_ratios.append(log_ratio)

        accepted = torch.stack(decisions, 1)
        theta = torch.where(accepted[:, self._block_of_parameter], proposal, theta)
        return Sweep(theta, accepted, torch.stack(log_ratios, 1), precise(log_probs).sum(1))

    def row_log_probs(self, theta: Tensor, inputs: Tensor, targets: Tensor, stage: int) -> Tensor:
        """Each row's log-likelihood, `[chains, rows]`, from the inputs of one stage on."""
        outputs = self._through(self.stages[stage:], theta, inputs)
        return self.problem.likelihood.log_prob(outputs, targets)

    def _through(self, stages: list[Stage], theta: Tensor, inputs: Tensor) -> Tensor:
        if not stages:
            return inputs
        network = self.problem.network
        together = len(theta) if network.batches_well else 1
        results = []
        for first in range(0, len(theta), together):
            chains = slice(first, first + together)
            pieces = []
            own = inputs if len(inputs) == 1 else inputs[chains]
            for values in own.split(network.rows_at_once(together), dim=1):
                for stage in stages:
                    values = network.run(stage, theta[chains], values)
                pieces.append(values)
            results.append(pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1))
        return results[0] if len(results) == 1 else torch.cat(results)
