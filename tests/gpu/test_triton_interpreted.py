"""The Triton kernel, run on CPU tensors by Triton's interpreter."""

import numpy as np
import pytest

pytest.importorskip("triton")

from tests.gpu.interpreter import compare, run_gibbs
from tests.gpu.sweeps import CASES, Case


@pytest.mark.parametrize("name", CASES)
def test_sweep_is_the_torch_engines_and_uses_memory_soundly(interpreted, name):
    assert interpreted(compare, CASES[name]) == (None, set())


@pytest.mark.parametrize(
    "function", ["run_layers", "open_node", "score_block", "close_node", "score"]
)
def test_a_missing_barrier_is_noticed(interpreted, function):
    # Only in a linear model does the next pass overwrite what `score` has just read.
    case = Case(hidden=(), blocking="all") if function == "score" else Case(chains=1)
    assert interpreted(compare, case, [function]) == (None, {"race"})


@pytest.fixture(scope="module")
def torch_draws(interpreted):
    return interpreted(run_gibbs, "torch")[1]


def test_the_check_leaves_the_chains_as_they_would_be(interpreted, torch_draws):
    plan, draws = interpreted(run_gibbs, "auto")
    assert plan.execution.startswith("triton engine")
    assert not plan.warnings
    assert not np.array_equal(draws[:, 0], draws[:, 1])
    np.testing.assert_allclose(draws, torch_draws, atol=1e-5)


@pytest.mark.parametrize(
    ("defect", "engine", "reason"),
    [
        ("activation", "auto", "failed its check"),
        ("stale_cache", "auto", "failed its check"),
        ("no_prior", "compiled", "failed its check"),
        ("uncompilable", "auto", "could not be compiled or run"),
    ],
)
def test_a_wrong_kernel_gives_way_to_torch(interpreted, torch_draws, defect, engine, reason):
    plan, draws = interpreted(run_gibbs, engine, defect)
    assert plan.execution.startswith("torch engine")
    assert reason in plan.warnings[0]
    np.testing.assert_array_equal(draws, torch_draws)
