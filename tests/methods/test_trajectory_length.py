"""HMC with `leapfrog_steps=auto`."""

import numpy as np
import pytest

from bdlrun.cli.composition import compose_config
from bdlrun.experiment.assembly import assemble
from bdlrun.methods import HMC
from tests.problems import LinearRegression, all_draws
from tests.references.known_answers import badly_scaled


def tuned(problem, **keys):
    method = HMC(**{"iterations": 300, "warmup": 200} | keys).bind(problem, 0)
    draws, state = all_draws(method)
    return draws, method.report(state).metrics["leapfrog_steps"]


def test_it_keeps_the_posterior():
    known = LinearRegression.make()
    assert known.worst_error(tuned(known.problem, iterations=900)[0]) < 4.5


@pytest.mark.parametrize(
    ("keys", "fewest", "most"),
    [
        ({}, 3, 8),
        ({"adapt_mass": False}, 100, 1024),
        ({"adapt_mass": False, "max_leapfrog_steps": 40}, 35, 40),
    ],
    ids=["along the axes", "with no mass", "at the limit"],
)
def test_a_badly_scaled_posterior_gets_its_axes_or_long_trajectories(keys, fewest, most):
    problem = badly_scaled(0).assembled()[1].problem
    draws, steps = tuned(problem, **keys)
    assert fewest <= steps <= most
    if not keys:
        design = np.c_[problem.inputs.numpy(), np.ones(30)].astype(float)
        root = np.linalg.cholesky(design.T @ design / 0.5**2 + np.eye(5))
        whitened = draws.reshape(-1, 5) @ root
        np.testing.assert_allclose(np.cov(whitened.T), np.eye(5), atol=0.3)


def test_a_budget_fixes_the_length():
    assert HMC().with_budget(10_000).passes == pytest.approx(10_000, rel=0.02)
    assert not HMC().with_budget(10_000).is_tuned


def test_rows_that_are_sure_of_their_class_do_not_lengthen_it():
    problem = assemble(compose_config(["dataset=suite/logistic"])).problem
    assert tuned(problem, iterations=201)[1] < 100
