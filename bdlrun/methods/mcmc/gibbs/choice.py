"""Choosing the fastest engine that is right for a problem, and warning if that one is slow."""

import time
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bdlrun.backends.kernels.gpu.layout import WIDEST_TILE, Shape
from bdlrun.backends.recognition import recognise
from bdlrun.core.devices import exact_arithmetic, wait_for
from bdlrun.core.kernel_layout import BERNOULLI, NEGATIVE_BINOMIAL, POISSON, SHARED_NOISE, Mlp
from bdlrun.core.randomness import derive
from bdlrun.core.wording import duration
from bdlrun.errors import UsageError
from bdlrun.methods.mcmc.gibbs.sweep import Engine, SweepRule, TorchEngine

# A sweep that will take longer than this is announced before the run starts.
_SLOW_SWEEP_SECONDS = 10.0
# On a CPU, time grows in proportion to the rows, so timing this many is enough.
_ROWS_TO_TIME = 256
# Float32 rounding may change a row's log-likelihood by this fraction.
_ROW_TOLERANCE = 1e-5
# It may change a log-ratio, or the log-likelihood of a whole batch, by this fraction.
_RATIO_TOLERANCE = 1e-4
# Blocks of whole layers are a few matrix products. Torch spreads large ones over the whole GPU,
# where the kernel has one multiprocessor for a chain.
_MULTIPLICATIONS_FOR_WHOLE_GPU = 100_000_000


def choose_engine(rule: SweepRule, name: str, chains: int) -> Engine:
    """`name` is the setting `method.engine`."""
    problem = rule.problem
    if problem.is_streamed and rule.batch_size == problem.rows:
        problem.require_fixed_rows()
        raise UsageError(
            "A sweep of Gibbs holds its rows in memory, and these are too many. Set "
            "method.batch_size, or use method=mclmc."
        )
    mlp = None if name == "torch" else _mlp_for_kernels(rule)
    if mlp is not None and problem.device.type == "cpu":
        from bdlrun.methods.mcmc.gibbs.compiled_engine import CompiledEngine

        return CompiledEngine(rule, mlp, chains)
    if mlp is not None and problem.device.type == "cuda":
        return choose_on_cuda(rule, mlp, name, chains)
    if name == "compiled":
        raise UsageError(
            "method.engine=compiled needs a plain MLP on the CPU or on a CUDA device, with one "
            "target, a built-in likelihood, no known noise, censoring, exposure or factor, and its "
            "rows in memory. A mixture or a shared noise needs the CPU. Use method.engine=auto."
        )
    return TorchEngine(rule)


def _mlp_for_kernels(rule: SweepRule) -> Mlp | None:
    problem = rule.problem
    if problem.is_streamed or problem.factor:
        return None
    mlp = recognise(problem.network, problem.likelihood)
    if mlp is None or mlp.targets > 1 or mlp.has_fact or mlp.likelihood == NEGATIVE_BINOMIAL:
        return None
    needs_cpu = mlp.components or mlp.likelihood == SHARED_NOISE
    return None if needs_cpu and problem.device.type != "cpu" else mlp


def choose_on_cuda(rule: SweepRule, mlp: Mlp, name: str, chains: int) -> Engine:
    """The Triton engine if it suits the problem and has just passed its check, else torch's."""
    shape = Shape.of(mlp, len(rule.blocks), rule.batch_size, rule.keep_rejected)
    obstacle = None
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
        with rule.problem.counting_apart():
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


class Trial(NamedTuple):
    """The arguments of a sweep on which an engine is checked. The run's chains play no part."""

    theta: Tensor
    proposal: Tensor
    log_uniforms: Tensor
    rows: Tensor | None

    @classmethod
    def draw(cls, rule: SweepRule, chains: int = 2, step_std: float = 0.05) -> "Trial":
        """Starts near an initialisation, where no unit is saturated and every weight matters."""
        problem, rng = rule.problem, derive(0, "engine check")
        steps = step_std * rng.standard_normal((2, chains, problem.size), np.float32)
        offset, step = torch.from_numpy(steps).to(problem.device)
        starts = torch.stack([problem.network.initial(rng) for _ in range(chains)])
        theta = starts.to(problem.device) + offset
        log_uniforms = torch.from_numpy(-rng.standard_exponential((chains, len(rule.blocks))))
        rows = None
        if rule.batch_size < problem.rows:
            chosen = [rng.permutation(problem.rows)[: rule.batch_size] for _ in range(chains)]
            rows = torch.from_numpy(np.stack(chosen)).to(problem.device)
        return cls(theta, theta + step, log_uniforms.to(problem.device), rows)


@exact_arithmetic()
def disagreement(engine: Engine, rule: SweepRule, trial: Trial) -> str | None:
    """How the engine's sweep differs from the torch engine's by more than rounding, if it does."""
    expected = TorchEngine(rule).sweep(*trial)
    ratios, finite = expected.log_ratios, expected.log_ratios.isfinite()
    magnitude = expected.log_likelihood.abs().nan_to_num(0, posinf=0) + rule.batch_size
    # The rows' errors are independent, so their sum grows as the root of their number.
    rounding = _ROW_TOLERANCE * magnitude[:, None] / rule.batch_size**0.5
    tolerance = rule.likelihood_scale * rounding + _RATIO_TOLERANCE * ratios.abs()
    # Rounding could turn a near-tie, and all decisions after it, so such thresholds are moved away.
    margin = torch.where(expected.accepted, -2 * tolerance, 2 * tolerance)
    is_close = finite & ((trial.log_uniforms - ratios).abs() < margin.abs())
    thresholds = torch.where(is_close, ratios + margin, trial.log_uniforms)
    actual = engine.sweep(*trial._replace(log_uniforms=thresholds))

    is_near = (actual.log_ratios - ratios).abs() <= tolerance
    wrong = torch.where(finite, ~is_near, actual.log_ratios.isfinite())
    wrong |= actual.accepted != expected.accepted
    if wrong.any():
        return f"{int(wrong.sum())} of {wrong.numel()} proposals were scored or decided otherwise"
    if not torch.equal(actual.theta, expected.theta):
        return "the parameters after the sweep differ"
    error = (actual.log_likelihood - expected.log_likelihood).abs()
    if (expected.log_likelihood.isfinite() & ~(error <= _RATIO_TOLERANCE * magnitude)).any():
        return "the log-likelihood after the sweep differs"
    return None


def cost_warnings(engine: Engine, rule: SweepRule, chains: int, sweeps: int) -> tuple[str, ...]:
    """Warns of a slow sweep, which may take days, while the progress bar would show nothing."""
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
    """Times each stage once. A block pays for its own stage and for all that follow."""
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
