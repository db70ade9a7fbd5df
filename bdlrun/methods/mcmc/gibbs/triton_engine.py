"""The sweep for an MLP on a CUDA device: the torch engine's decisions, in one launch."""

import torch
from torch import Tensor

from bdlrun.backends.kernels.gpu.layout import Chain, Shape, Tables
from bdlrun.backends.kernels.gpu.sweep import LAUNCH_OPTIONS, as_constants, sweep_chains
from bdlrun.core.kernel_layout import Mlp
from bdlrun.methods.mcmc.gibbs.sweep import Engine, Sweep, SweepRule, kernel_sweeps_per_step

# The draws of one step hold at most this many values, since a GPU may run very many chains.
_DRAWN_VALUES_PER_STEP = 64_000_000


class TritonEngine(Engine):
    name = "triton"

    def __init__(self, rule: SweepRule, mlp: Mlp, chains: int) -> None:
        super().__init__(rule)
        problem, blocks = rule.problem, rule.blocks
        by_time = kernel_sweeps_per_step(rule.batch_size * len(blocks))  # chains run side by side
        by_memory = _DRAWN_VALUES_PER_STEP // (chains * problem.size)
        self.sweeps_per_step = max(1, min(by_time, by_memory))

        def on_device(values: object, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=problem.device)

        self.shape = Shape.of(mlp, len(blocks), rule.batch_size, rule.keep_rejected)
        self.constants, self._prior = as_constants(self.shape), problem.prior
        self.tables = Tables(
            inputs=problem.table,
            targets=problem.likelihood.without_weights(problem.targets).contiguous(),
            row_weights=problem.row_weights.contiguous(),
            widths=on_device(mlp.widths),
            first_parameter=on_device(mlp.first_parameter),
            first_unit=on_device(mlp.first_unit),
            first_block=on_device(blocks.first_of_layer),
            order=on_device(blocks.order),
            bounds=on_device(blocks.bounds),
            likelihood_scale=on_device([rule.likelihood_scale], torch.float64),
        )
        self._block_of_parameter = on_device(blocks.block_of_parameter)

    def _sweep(
        self, theta: Tensor, proposal: Tensor, log_uniforms: Tensor, rows: Tensor | None
    ) -> Sweep:
        chains = self.chain_arrays(theta, proposal, log_uniforms, rows)
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device_of(theta):
            sweep_chains[(len(theta),)](self.tables, chains, self.constants, **LAUNCH_OPTIONS)
        theta = torch.where(chains.accepted[:, self._block_of_parameter], proposal, theta)
        return Sweep(theta, chains.accepted, chains.log_ratios, chains.log_likelihood)

    def chain_arrays(
        self, theta: Tensor, proposal: Tensor, log_uniforms: Tensor, rows: Tensor | None
    ) -> Chain:
        """The kernel's arrays for one sweep. Nothing in them carries over from the last one."""
        shape, chains = self.shape, len(theta)
        if rows is None:
            rows = torch.arange(shape.rows, device=theta.device).expand(chains, -1)
        return Chain(
            theta=theta.contiguous(),
            proposal=proposal.contiguous(),
            prior_log_ratios=self._prior.log_ratio(proposal.double(), theta.double()).contiguous(),
            log_uniforms=log_uniforms.contiguous(),
            rows=rows.long().contiguous(),
            pre=theta.new_empty(chains, shape.units, shape.padded_rows),
            node=theta.new_empty(chains, 2, shape.padded_rows),
            log_probs=theta.new_empty(chains, 2, shape.padded_rows),
            accepted=theta.new_empty(chains, shape.blocks, dtype=torch.bool),
            log_ratios=theta.new_empty(chains, shape.blocks, dtype=torch.float64),
            log_likelihood=theta.new_empty(chains, dtype=torch.float64),
        )
