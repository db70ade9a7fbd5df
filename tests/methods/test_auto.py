"""`method=auto`: what it picks, and when it stops."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributions import Uniform

import bdlrun
from bdlrun import likelihoods, priors
from bdlrun.core import effort
from bdlrun.given_data import builder_for, read_rows
from bdlrun.methods import MCLMC, Auto
from bdlrun.methods.loop import Tally, first_state, run_steps
from bdlrun.methods.warm_start import WarmStart
from tests.library import linear
from tests.problems import all_draws

pytestmark = pytest.mark.filterwarnings("ignore::bdlrun.errors.InferenceWarning")
DATA = linear.X, linear.Y


def network():
    return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))


def notes_of(posterior):
    return dict(posterior.notes)


@pytest.mark.full_length
def test_it_gives_a_linear_models_posterior_and_stops_early():
    posterior = linear.sampled(DATA, Auto())
    linear.assert_exact(posterior)
    assert "MCLMC" in notes_of(posterior)["chosen_method"]
    assert "stable" in notes_of(posterior)
    assert posterior.diagnostics["passes"] < 40_000


@pytest.mark.full_length
def test_a_lower_tolerance_makes_it_go_on_until_the_time_is_up():
    usual, strict = (linear.sampled(DATA, Auto(tolerance=each)) for each in (0.03, 1e-5))
    assert strict.diagnostics["passes"] > 3 * usual.diagnostics["passes"]
    assert "methods.Auto(seconds=...)" in notes_of(strict)["not_stable"]


def test_where_full_gradients_are_too_expensive_one_layer_gets_laplace():
    posterior = linear.sampled(DATA, Auto(seconds=1e-4))
    assert "Laplace" in notes_of(posterior)["chosen_method"]
    linear.assert_exact(posterior)


def test_where_full_gradients_are_too_expensive_a_network_gets_minibatches():
    prior = priors.Gaussian(variance=1.0)
    posterior = linear.sampled(DATA, Auto(seconds=1e-4), network(), prior=prior)
    assert "SGHMC" in notes_of(posterior)["chosen_method"]
    assert (posterior.predictive(linear.X).mean - linear.Y).std() < 1.2 * linear.NOISE


def test_a_bounded_prior_gets_gibbs():
    posterior = linear.sampled(DATA, Auto(budget=600), prior=Uniform(-0.4, 0.4))
    assert "Gibbs" in notes_of(posterior)["chosen_method"]
    assert posterior.theta.abs().max() <= 0.4


def test_a_budget_is_kept():
    assert 900 < linear.sampled(DATA, Auto(budget=1000), network()).diagnostics["passes"] <= 1000


@pytest.mark.effort(auto_steps=2000)
def test_no_chain_stays_where_the_network_predicts_a_constant():
    """The target is the small difference of two inputs, and nearly free of noise."""
    common, y = torch.randn(2, 2000)
    x = torch.stack([common, common + 0.02 * y], 1)
    posterior = bdlrun.sample(
        network(), (x, y + 0.05 * torch.randn(2000)), prior=priors.Gaussian(variance=100.0)
    )
    assert posterior.theta[:, -1].exp().max() < 0.1


def test_a_shared_noise_that_starts_far_off_is_not_frozen_there():
    x = torch.randn(5000, 1)
    data, method = (
        (x, x[:, 0] + 0.002 * torch.randn(5000)),
        MCLMC(budget=20_000, chains=1, arrival="none"),
    )
    prior, likelihood = priors.Gaussian(variance=1.0), likelihoods.Gaussian(noise_std="shared")
    posterior = bdlrun.sample(nn.Linear(1, 1), data, method, prior, likelihood, start="fresh")
    assert posterior.theta[-1, -1].exp().item() == pytest.approx(0.002, rel=0.2)


def test_the_warm_start_does_not_collapse_a_shared_noise_when_parameters_outnumber_rows():
    wide = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))
    x = torch.randn(60, 8)
    data, prior = (x, x[:, 0] + 0.4 * torch.randn(60)), priors.Gaussian(variance=1.0)
    assert bdlrun.sample(wide, data, MCLMC(), prior, start="fresh").theta[:, -1].exp().mean() > 0.05


@pytest.mark.parametrize("least_fit", [0.5, -1000, None])
def test_a_chain_that_is_stuck_starts_again_from_the_best(least_fit):
    """Far out, tanh is flat, so the second chain cannot leave. Without a race it stays there."""
    x = torch.randn(200, 1)
    rows, _ = read_rows((x, x[:, 0].tanh() + 0.1 * torch.randn(200)))
    module = nn.Sequential(nn.Linear(1, 1), nn.Tanh())
    prior, likelihood = priors.Gaussian(variance=1e8), likelihoods.Gaussian(noise_std=0.1)
    problem = builder_for(module, rows, prior, likelihood, "fresh", None).draft
    starts = torch.tensor([[1.0, 0.0], [0.0, 1e4]])
    method = Auto(budget=600).bind(replace(problem, starts=starts, least_fit=least_fit), 0)
    last_biases = all_draws(method)[0][:, -1, 1]
    assert (abs(last_biases).max() < 0.2) == (least_fit is not None)


def test_the_passes_of_a_wide_start_count_within_the_budget():
    prior, likelihood = priors.Gaussian(variance=1.0), likelihoods.Gaussian(noise_std=0.5)
    problem = builder_for(network(), read_rows(DATA)[0], prior, likelihood, "fresh", None).draft
    method, tally = Auto(budget=600).bind(replace(problem, starts_wide=True), 0), Tally()
    passes = []
    run_steps(method, first_state(method, tally), tally, lambda *_: passes.append(tally.passes))
    assert passes[0] == method.plan.chains * effort.current().wide_steps
    assert 550 < passes[-1] <= 600


@pytest.mark.parametrize("change", [0.01, 1.0])
def test_a_short_warm_start_marks_the_scores_only_if_the_run_also_warns(monkeypatch, change):
    reported = WarmStart.reported

    def as_missed(self, state, *arguments):
        return reported(self, replace(state, missed=1), *arguments)

    monkeypatch.setattr(WarmStart, "reported", as_missed)
    monkeypatch.setattr("bdlrun.methods.auto.method.change_between_halves", lambda _: change)
    posterior = linear.sampled(DATA, Auto(budget=2000))
    has_settled = change < 0.25
    assert (posterior.diagnostics.get("arrived") == 0) != has_settled
    assert bool(posterior.warnings) != has_settled
    assert ("short_warm_start" in notes_of(posterior)) == has_settled
