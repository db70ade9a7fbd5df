"""Choosing an engine, and saying in advance when a sweep will be slow."""

import time

import numpy as np
import torch

from bdlrun.bayes.dense.layout import recognise
from bdlrun.devices import wait_for
from bdlrun.errors import UsageError
from bdlrun.methods.gibbs.engine import Engine, SweepRule
from bdlrun.methods.gibbs.torch_engine import TorchEngine
from bdlrun.wording import duration

_SLOW_SWEEP_SECONDS = 10.0
_ROWS_TO_TIME = 256


def choose_engine(rule: SweepRule, name: str, chains: int) -> Engine:
    problem = rule.problem
    mlp = recognise(problem.network, problem.likelihood)
    if name != "torch" and mlp is not None and problem.device.type == "cpu":
        from bdlrun.methods.gibbs.compiled_engine import CompiledEngine

        return CompiledEngine(rule, mlp, chains)
    if name == "compiled":
        raise UsageError(
            "method.engine=compiled needs a plain MLP on the CPU. "
            "Use method.engine=auto, or model=mlp device=cpu."
        )
    return TorchEngine(rule)


def cost_warnings(engine: Engine, rule: SweepRule, chains: int, sweeps: int) -> tuple[str, ...]:
    """The progress bar cannot tell until a sweep has ended, and one sweep may take days."""
    if not isinstance(engine, TorchEngine):
        return ()
    seconds = _estimate_sweep_seconds(engine, rule, chains)
    if seconds < _SLOW_SWEEP_SECONDS:
        return ()
    return (
        f"One sweep visits {len(rule.blocks):,} blocks and will take about {duration(seconds)}; "
        f"{sweeps:,} sweeps about {duration(seconds * sweeps)}. Gibbs is fast with model=mlp. For "
        "this model, use larger blocks (method.blocking=layers or nodes, method.block_size) or a "
        "smaller method.batch_size.",
    )


def _estimate_sweep_seconds(engine: TorchEngine, rule: SweepRule, chains: int) -> float:
    """Time each stage once. A block pays for its own stage and for all that follow."""
    problem, network = rule.problem, rule.problem.network
    rows = min(rule.batch_size, _ROWS_TO_TIME) if problem.device.type == "cpu" else rule.batch_size
    together = chains if network.batches_well else 1
    rows = min(rows, network.rows_at_once(together))
    theta = torch.zeros(together, problem.size, device=problem.device)
    values, seconds = problem.inputs[None, :rows], []
    for stage in engine.stages:
        network.run(stage, theta, values)  # the first call sets up
        wait_for(problem.device)
        started = time.perf_counter()
        values = network.run(stage, theta, values)
        wait_for(problem.device)
        seconds.append(time.perf_counter() - started)
    from_stage_on = np.cumsum(seconds[::-1])[::-1]
    repeats = rule.batch_size / rows * chains / together
    return float(from_stage_on[engine.stage_of_block].sum() * repeats)
