"""The scores from which the `tables` benchmark's published figures come."""

import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

SCORES = runpy.run_path(str(Path(__file__).parents[2] / "scripts/benchmarks/tables_scores.py"))


def standard_normal_scores(targets, step, low=-math.inf, high=math.inf):
    predictive = SimpleNamespace(
        cdf=stats.norm.cdf,
        log_prob=stats.norm.logpdf,
        sample=lambda count: np.random.default_rng(0).normal(size=(len(targets), count)),
    )
    return SCORES["value_scores"](predictive, np.array(targets), (step, low, high), targets[0])


@pytest.mark.parametrize(
    ("targets", "step", "low"),
    [
        ([0, 0, 10, 25, 30], 5, 0),
        # bdlrun takes the smallest gap for the step, and no model is scored on a finer one.
        ([0, 0, 10, 25], 10, 0),
        ([-0.3, 0.1, 0.1, 0.3, 0.7], 0.2, -math.inf),
        (np.float32([26.1, 26.1, 99.9, 100]), 0.1, 0),
        ([0.1, 0.2, 0.3], 0, 0),
    ],
)
def test_the_step_and_the_bound_come_from_the_training_targets(targets, step, low):
    assert SCORES["recording"](np.array(targets, float)) == (step, low, math.inf)


def test_the_probabilities_of_all_recorded_values_sum_to_one():
    scores = standard_normal_scores(np.arange(0, 1.1, 0.25), 0.25, low=0, high=1)
    assert 0.25 * np.exp(-scores["nll"]).sum() == pytest.approx(1)


@pytest.mark.parametrize("step", [0, 1e-7, 1e-14])
def test_a_fine_step_gives_the_density_even_in_the_tails(step):
    targets = [-20.0, 0.3, 2.0, 20.0]
    scores = standard_normal_scores(targets, step)
    np.testing.assert_allclose(scores["nll"], -stats.norm.logpdf(targets), 1e-4)
    np.testing.assert_allclose(scores["coverage"], [0, 1, 0, 0], atol=1e-6)


def test_the_true_model_of_piled_counts_has_its_nominal_coverage_and_the_exact_crps():
    targets = np.random.default_rng(1).normal(size=3000).round().clip(0)
    scores = standard_normal_scores(targets, 1, low=0)
    assert scores["coverage"].mean() == pytest.approx(0.9, abs=0.01)
    counts = np.arange(10)
    exact = np.square(stats.norm.cdf(counts + 0.5) - (counts >= targets[:, None])).sum(1)
    assert scores["crps"].mean() == pytest.approx(exact.mean(), abs=0.003)
