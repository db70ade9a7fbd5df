"""The kernels for several targets and for whole epochs, against the plain steps."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from bdlrun import likelihoods, priors
from bdlrun.backends.autograd import Autograd
from bdlrun.backends.choice import choose_route
from bdlrun.backends.mlp import DenseGradients
from bdlrun.core.rows import Rows
from bdlrun.methods import AE, SGHMC, SGLD
from bdlrun.problem import Problem
from tests.backends.test_gradients import assert_same
from tests.problems import CPU, all_draws, make_problem, random_dataset

LIKELIHOODS = [
    (likelihoods.Gaussian(noise_std=0.3), 0),
    (likelihoods.Gaussian(noise_std=None), 0),
    (likelihoods.StudentT(noise_std="shared"), 0),
    (likelihoods.Poisson(), 0),
    (likelihoods.Bernoulli(), 2),
    (likelihoods.Categorical(), 4),
]


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("each", "classes"), LIKELIHOODS)
def test_several_targets(each, classes, is_weighted):
    rng, likelihood = np.random.default_rng(0), each.for_targets(classes, 3)
    targets = rng.integers(classes or 5, size=(300, 3)).astype(int if classes else float)
    rows = Rows(rng.standard_normal((300, 2), np.float32), targets)
    layers = torch.nn.Linear(2, 5), torch.nn.Tanh(), torch.nn.Linear(5, likelihood.model_outputs)
    prior = priors.Gaussian(variance=1.0)
    problem = Problem.build(rows, torch.nn.Sequential(*layers), prior, likelihood, CPU)
    problem = problem.weighted(torch.rand(300)) if is_weighted else problem
    kernel, plain = choose_route(problem, 300), Autograd(problem, 2)
    theta, batch = torch.randn(2, problem.size) / 2, torch.randint(300, (2, 70))
    assert isinstance(kernel, DenseGradients)
    assert_same(kernel.on_all_rows(theta), plain.on_all_rows(theta))
    arguments = theta, batch, problem.targets[batch]
    assert_same(kernel.on_batch(*arguments), plain.on_batch(*arguments))


_KEYS = {"map_epochs": 2, "burn_in": 2, "batch_size": 8, "search_lr": False, "arrival": "none"}


@pytest.mark.parametrize("prior", [priors.Gaussian(variance=0.5), priors.StudentT(variance=0.5)])
@pytest.mark.parametrize(
    "method",
    [
        AE(budget=6, epochs=3, batch_size=8, arrival="none"),
        SGLD(budget=36, temperature=0.5, **_KEYS),
        SGHMC(budget=16, lr=1e-2, **_KEYS),
    ],
    ids=lambda method: method.kind,
)
def test_whole_epochs_are_the_plain_steps(method, prior, monkeypatch):
    def run():
        problem = make_problem(random_dataset()).under(prior)
        return all_draws(replace(method).bind(problem, 0))[0], problem.rows_seen

    found, counted = run()
    monkeypatch.setattr(DenseGradients, "steps_under", lambda *_: None)
    expected, rows = run()
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert counted == rows


def test_the_update_of_a_subclass_is_not_replaced_by_the_kernels():
    @dataclass(kw_only=True)
    class Still(SGLD):
        def update(self, theta, momentum, g, xi, h):
            return theta, momentum

    draws = all_draws(Still(budget=36, **_KEYS).bind(make_problem(random_dataset()), 0))[0]
    assert not np.ptp(np.asarray(draws), axis=1).any()
