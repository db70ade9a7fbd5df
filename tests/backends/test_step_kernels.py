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
from bdlrun.methods import AE, HMC, MAP, MCLMC, SGHMC, SGLD
from bdlrun.methods.mcmc import mclmc
from bdlrun.methods.sgmcmc import sgld
from bdlrun.problem import Problem
from tests.backends.test_gradients import assert_same
from tests.problems import CPU, RawRegression, all_draws, make_problem, random_dataset

LIKELIHOODS = [
    (likelihoods.Gaussian(noise_std=0.3), 0),
    (likelihoods.Gaussian(noise_std=None), 0),
    (likelihoods.StudentT(noise_std="shared"), 0),
    (likelihoods.Poisson(), 0),
    (likelihoods.NegativeBinomial(), 0),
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


@pytest.mark.parametrize("log_std", [-8.0, -6.5, -1.0, 2.0, 8.0])
@pytest.mark.parametrize("usual_rate", [0.3, 5000.0])
def test_negative_binomial_counts_over_an_exposure(log_std, usual_rate):
    rng = np.random.default_rng(0)
    exposures = rng.uniform(0.1, 3, 100)
    counts = rng.poisson(usual_rate * exposures * rng.gamma(2, 0.5, 100)).astype(float)
    rows = Rows(rng.standard_normal((100, 2), np.float32), counts, facts={"exposure": exposures})
    layers = torch.nn.Linear(2, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)
    likelihood = likelihoods.NegativeBinomial(usual_rate=usual_rate)
    prior = priors.Gaussian(variance=1.0)
    problem = Problem.build(rows, torch.nn.Sequential(*layers), prior, likelihood, CPU)
    kernel, plain = choose_route(problem, 100), Autograd(problem, 2)
    theta = torch.randn(2, problem.size) / 2
    theta[:, -1] = log_std
    assert isinstance(kernel, DenseGradients)
    assert_same(kernel.on_all_rows(theta), plain.on_all_rows(theta))


_KEYS = {"map_epochs": 2, "burn_in": 2, "batch_size": 8, "search_lr": False, "arrival": "none"}


@pytest.mark.parametrize("prior", [priors.Gaussian(variance=0.5), priors.StudentT(variance=0.5)])
@pytest.mark.parametrize(
    "method",
    [
        AE(budget=6, epochs=3, batch_size=8, arrival="none"),
        SGLD(budget=36, temperature=0.5, **_KEYS),
        SGHMC(budget=16, lr=1e-2, **_KEYS),
        HMC(iterations=3, warmup=0, leapfrog_steps=10, step_size=0.02),
        MCLMC(budget=16, chains=2, arrival="none"),
    ],
    ids=lambda method: method.kind,
)
def test_the_kernels_steps_are_the_plain_steps(method, prior, monkeypatch):
    def run():
        problem = make_problem(random_dataset()).under(prior)
        draws = all_draws(replace(method).bind(problem, 0))[0]
        assert not problem.network.declined
        return draws, problem.rows_seen

    found, counted = run()
    monkeypatch.setattr(DenseGradients, "steps_under", lambda *_: None)
    expected, rows = run()
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert counted == rows


@pytest.mark.parametrize("kernel", ["mclmc", "langevin"])
def test_a_kernel_steps_aside_when_the_plain_step_is_edited(kernel, monkeypatch):
    turn, move = mclmc.velocity_update, sgld.sgld_update
    monkeypatch.setattr(mclmc, "velocity_update", lambda u, g, epsilon: turn(u, g / 2, epsilon))
    monkeypatch.setattr(sgld, "sgld_update", lambda theta, g, *rest: move(theta, -g, *rest))
    method = MCLMC(budget=8, arrival="none") if kernel == "mclmc" else SGLD(budget=36, **_KEYS)
    problem = make_problem(random_dataset())
    found = all_draws(method.bind(problem, 0))[0]
    assert problem.network.declined == {f"The kernel for {kernel} steps": "its results differ"}
    monkeypatch.setattr(DenseGradients, "steps_under", lambda *_: None)
    np.testing.assert_allclose(found, all_draws(method.bind(problem, 0))[0], atol=1e-4)


def test_adams_kernel_is_kept_at_an_optimum_where_its_steps_go_by_rounding_errors():
    problem = RawRegression.make(40, 0.5, 1).problem
    method = MAP(epochs=2, batch_size=None, holdout=0, arrival="extra")
    for seed in range(10):
        optimum = torch.from_numpy(all_draws(method.bind(problem, seed))[0][0])
        all_draws(method.bind(replace(problem, starts=optimum), seed))
    assert not problem.network.declined


def test_the_update_of_a_subclass_is_not_replaced_by_the_kernels():
    @dataclass(kw_only=True)
    class Still(SGLD):
        def update(self, theta, momentum, g, xi, h):
            return theta, momentum

    draws = all_draws(Still(budget=36, **_KEYS).bind(make_problem(random_dataset()), 0))[0]
    assert not np.ptp(np.asarray(draws), axis=1).any()
