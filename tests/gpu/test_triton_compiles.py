"""Compiling the kernel for absent GPUs. The compiler refuses code that the interpreter takes."""

import re
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget

from bdlrun.backends.kernels.gpu.sweep import LAUNCH_OPTIONS, sweep_chains
from tests.gpu.sweeps import CASES, LARGE_CASES, triton_engine

# What a program may use on the smaller GPUs of these generations.
SHARED_BYTES = 99 * 1024


def compile_for(capability, case, monkeypatch):
    """By way of an ordinary launch, so that the arguments are specialised as they would be."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"absent sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    rule = case.rule()
    engine = triton_engine(rule)
    arguments = engine.tables, engine.chain_arrays(*case.trial(rule)), engine.constants
    return sweep_chains.warmup(*arguments, grid=(case.chains,), **LAUNCH_OPTIONS)


@pytest.mark.parametrize(
    ("capability", "name"),
    [
        (80, "paper"),
        (90, "paper"),
        (80, "widest"),
        (90, "regression"),
        (80, "one_of_everything"),
        (90, "linear"),
    ],
)
def test_compiles_without_reduced_precision(capability, name, monkeypatch):
    kernel = compile_for(capability, (CASES | LARGE_CASES)[name], monkeypatch)
    ptx = kernel.asm["ptx"]
    assert kernel.asm["cubin"]
    assert f".target sm_{capability}" in ptx
    assert kernel.metadata.shared <= SHARED_BYTES
    assert not re.search(r"\.tf32|mma\.|\.b?f16", ptx)
    # Such loads would not see what the program's other threads have written.
    assert not re.search(r"ld\.global\S*\.nc|cp\.async", ptx)
