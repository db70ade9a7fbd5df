"""Choosing an engine, and saying in advance when a sweep will be slow."""

import time
from importlib.util import find_spec

import numpy as np
import torch

from bdlrun.backends.kernels.gpu.layout import WIDEST_TILE, Shape
from bdlrun.backends.recognition import recognise
from bdlrun.core.devices import wait_for
from bdlrun.core.kernel_layout import BERNOULLI, POISSON, Mlp
from bdlrun.core.wording import duration
from bdlrun.errors import UsageError
from bdlrun.methods.mcmc.gibbs.engine import Engine, SweepRule
from bdlrun.methods.mcmc.gibbs.torch_engine import TorchEngine
from bdlrun.methods.mcmc.gibbs.triton_check import Trial, disagreement

_SLOW_SWEEP_SECONDS = 10.0
_ROWS_TO_TIME = 256
# Blocks of whole layers are a few matrix products. Torch spreads large ones over the whole GPU,
# where the kernel has one multiprocessor for a chain.
_MULTIPLICATIONS_FOR_WHOLE_GPU = 100_000_000


def choose_engine(rule: SweepRule, name: str, chains: int) -> Engine:
    problem = rule.problem
    if problem.is_streamed and rule.batch_size == problem.rows:
        problem.require_fixed_rows()
        raise UsageError(
            "A sweep of Gibbs holds its rows in memory, and these are too many. Set "
            "method.batch_size, or use method=mclmc."
        )
    has_kernel = not (name == "torch" or problem.is_streamed or problem.likelihood.shared_noises)
    mlp = recognise(problem.network, problem.likelihood) if has_kernel else None
    mlp = mlp if mlp and mlp.targets == 1 else None
    if mlp is not None and problem.device.type == "cpu":
        from bdlrun.methods.mcmc.gibbs.compiled_engine import CompiledEngine

        return CompiledEngine(rule, mlp, chains)
    if mlp is not None and problem.device.type == "cuda":
        return choose_on_cuda(rule, mlp, name, chains)
    if name == "compiled":
        raise UsageError(
            "method.engine=compiled needs a plain MLP on the CPU or on a CUDA device, with one "
            "target, a built-in likelihood, no shared noise and its rows in memory. Use "
            "method.engine=auto."
        )
    return TorchEngine(rule)


def choose_on_cuda(rule: SweepRule, mlp: Mlp, name: str, chains: int) -> Engine:
    """The Triton engine if it suits the problem and has just passed its check, else torch's."""
    shape, obstacle = Shape.of(mlp, len(rule.blocks), rule.batch_size, rule.keep_rejected), None
    if not shape.fits:
        obstacle = f"layers of at most {WIDEST_TILE} units after the first hidden one"
    elif mlp.df or mlp.likelihood in (BERNOULLI, POISSON):
        obstacle = "a categorical or Gaussian likelihood"
    elif find_spec("triton") is None:
        obstacle = "the triton package"
    if obstacle and name == "compiled":
        raise UsageError(
            f"On a GPU, method.engine=compiled needs {obstacle}. Use method.engine=auto."
        )
    if obstacle:
        return _fall_back(rule, f"needs {obstacle}")
    is_large = rule.batch_size * rule.problem.size > _MULTIPLICATIONS_FOR_WHOLE_GPU
    if name == "auto" and shape.layers_per_block and is_large:
        return TorchEngine(rule)
    return _checked_triton_engine(rule, mlp, chains)


def _checked_triton_engine(rule: SweepRule, mlp: Mlp, chains: int) -> Engine:
    try:
        from bdlrun.methods.mcmc.gibbs.triton_engine import TritonEngine

        engine = TritonEngine(rule, mlp, chains)
        difference = disagreement(engine, rule, Trial.draw(rule))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its assembler and the C compiler share no error class
        last_line = str(error).strip().rpartition("\n")[2]
        return _fall_back(
            rule, f"could not be compiled or run ({error.__class__.__name__}: {last_line})"
        )
    if difference is not None:
        return _fall_back(rule, f"failed its check against the torch engine ({difference})")
    return engine


def _fall_back(rule: SweepRule, reason: str) -> TorchEngine:
    warning = (
        f"The Triton kernel {reason}, so Gibbs uses the slower torch engine. The results are as "
        "valid. Set method.engine=torch to choose it outright."
    )
    return TorchEngine(rule, (warning,))


def cost_warnings(engine: Engine, rule: SweepRule, chains: int, sweeps: int) -> tuple[str, ...]:
    """The progress bar cannot tell until a sweep has ended, and one sweep may take days."""
    if not isinstance(engine, TorchEngine):
        return ()
    seconds = _estimate_sweep_seconds(engine, rule, chains)
    if seconds < _SLOW_SWEEP_SECONDS:
        return engine.warnings
    return (
        *engine.warnings,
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
    values, seconds = problem.inputs[:rows][None], []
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
