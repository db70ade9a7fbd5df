"""The comparisons that a GPU is put to must forgive rounding, and nothing more."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.gpu import comparisons
from tests.gpu.comparisons import DRAW_TOLERANCES, PREDICTION_TOLERANCE, SHORT_RUNS, problem_on
from tests.problems import CPU


@pytest.fixture(scope="module")
def problem():
    return problem_on("mlp", CPU)


@pytest.mark.parametrize("method", ["sae", "sghmc", "hmc", "gibbs"])
def test_draws_may_differ_by_rounding_only(problem, method):
    rounded = replace(problem, inputs=problem.inputs * (1 + 2e-7))
    mislabelled = replace(problem, targets=problem.targets.roll(1))
    assert comparisons.draw_error(SHORT_RUNS[method], rounded, problem) < DRAW_TOLERANCES[method]
    assert (
        comparisons.draw_error(SHORT_RUNS[method], mislabelled, problem) > DRAW_TOLERANCES[method]
    )


def test_predictions_may_differ_by_rounding_only(problem):
    errors = [
        comparisons.prediction_error(replace(problem, inputs=problem.inputs * factor), problem)
        for factor in (1 + 2e-7, 1.01)
    ]
    assert errors[0] < PREDICTION_TOLERANCE < errors[1]


def test_the_moment_check_fails_on_a_wrong_prior():
    settings = comparisons.EXACT_SAMPLERS["hmc"]
    right, wrong = (comparisons.moment_error(settings, CPU, variance) for variance in (0.5, 1.0))
    assert right < comparisons.STANDARD_ERRORS < wrong


def test_the_script_says_when_there_is_no_gpu():
    script = Path(__file__).parents[2] / "scripts" / "gpu-check"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable}
    done = subprocess.run([script], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "no usable GPU" in done.stderr
    assert "Traceback" not in done.stderr
